{{ include "holdfast.job" (list . "holdfast-uninstall" "pre-delete" "uninstall") }}
{{- /* Helm deletes what has left the chart, unless the object in the cluster says otherwise. */}}
{{- $dns := dig "metadata" "annotations" dict (lookup "apps/v1" "DaemonSet" .Values.dns.namespace "holdfast-dns") }}
{{- if and .Values.dns.enabled (hasKey $dns "meta.helm.sh/release-name") (not (hasKey $dns "helm.sh/resource-policy")) }}
{{- $command := list "take-over-dns" .Values.dns.namespace (include "holdfast.dnsService" .) }}
---
{{ include "holdfast.job" (concat (list . "holdfast-take-over-dns" "pre-upgrade") $command (keys .Values.dns.podLabels)) }}
{{- range $kind := list "Role" "RoleBinding" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  namespace: {{ $.Values.dns.namespace | quote }}
  {{- include "holdfast.named" (list $ "holdfast-take-over-dns") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- if eq $kind "Role" }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [holdfast-dns]
    verbs: [patch]
{{- else }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: holdfast-take-over-dns
{{ include "holdfast.subjects" $ }}
{{- end }}
{{- end }}
{{- end }}
