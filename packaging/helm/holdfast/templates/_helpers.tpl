{{/* Objects have fixed names: the controller finds its own by name, and a cluster has one release. */}}

{{- define "holdfast.selector" -}}
app.kubernetes.io/name: holdfast-controller
{{- end }}

{{- define "holdfast.labels" -}}
{{ include "holdfast.selector" . }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- with .Values.commonLabels }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "holdfast.clusterMetadata" -}}
name: holdfast-controller
labels:
  {{- include "holdfast.labels" . | nindent 2 }}
{{- end }}

{{- define "holdfast.metadata" -}}
namespace: {{ .Release.Namespace | quote }}
{{ include "holdfast.clusterMetadata" . }}
{{- end }}

{{- define "holdfast.subjects" -}}
subjects:
  - kind: ServiceAccount
    name: holdfast-controller
    namespace: {{ .Release.Namespace | quote }}
{{- end }}

{{/* For what is not the controller's. Takes a list: the root, and a name. */}}
{{- define "holdfast.named" -}}
{{- $root := first . -}}
name: {{ last . }}
labels:
  app.kubernetes.io/name: {{ last . }}
  app.kubernetes.io/instance: {{ $root.Release.Name | quote }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  {{- with $root.Values.commonLabels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* The name of the cluster's DNS Service. `helm template` can look nothing up. */}}
{{- define "holdfast.dnsService" -}}
{{- $name := "kube-dns" -}}
{{- range (lookup "v1" "Service" .Values.dns.namespace "").items -}}
  {{- $selects := eq (toJson (merge dict (.spec.selector | default dict) $.Values.dns.podLabels)) (toJson $.Values.dns.podLabels) -}}
  {{- if and .spec.selector $selects (ne (.spec.clusterIP | default "None") "None") -}}
    {{- $service := .metadata.name -}}
    {{- range .spec.ports }}{{ if eq (int .port) 53 }}{{ $name = $service }}{{ end }}{{ end -}}
  {{- end -}}
{{- end -}}
{{ .Values.dns.service | default $name }}
{{- end }}
