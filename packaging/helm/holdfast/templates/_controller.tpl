{{/* What the controller's Deployment shares with the hooks that run the same program. */}}

{{/* A held replica would stay in the webhook's Service, and get no successor. */}}
{{- define "holdfast.podAnnotations" -}}
{{ merge (dict "holdfast/autonomy-duration" "off") .Values.podAnnotations | toYaml }}
{{- end }}

{{- define "holdfast.affinity" -}}
# On an edge node it would be cut off just when it is needed.
nodeAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    nodeSelectorTerms:
      - matchExpressions:
          - {key: openyurt.io/is-edge-worker, operator: NotIn, values: ["true"]}
  preferredDuringSchedulingIgnoredDuringExecution:
    - weight: 100
      preference:
        matchExpressions:
          - {key: node.autonomy.openyurt.io/status, operator: DoesNotExist}
          {{- /* At the first install no node has that label yet. In one term, this outweighs the scheduler's spreading. */}}
          {{- range .Values.policies }}
          {{- if ne (toString .duration) "off" }}
          {{- range $key, $value := omit .nodeSelector "kubernetes.io/os" }}
          - {key: {{ quote $key }}, operator: NotIn, values: [{{ quote $value }}]}
          {{- end }}
          {{- end }}
          {{- end }}
{{- end }}

{{- define "holdfast.podSpec" -}}
serviceAccountName: holdfast-controller
enableServiceLinks: false
{{- with .Values.priorityClassName }}
priorityClassName: {{ . }}
{{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.nodeSelector }}
nodeSelector:
  {{- toYaml . | nindent 2 }}
{{- end }}
tolerations:
  {{- with .Values.tolerations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  {{- if .Values.nodeLifecycle }}
  # Every node registers with this taint, and only this controller would remove it.
  - key: node.kubernetes.io/not-ready
    operator: Exists
    effect: NoSchedule
  {{- end }}
{{- $affinity := include "holdfast.affinity" . | fromYaml }}
{{- range $kind, $rules := .Values.affinity }}
{{- $_ := set $affinity $kind $rules }}
{{- end }}
affinity:
  {{- toYaml $affinity | nindent 2 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
{{- end }}

{{/* Takes a list: the root, and the words of a command. */}}
{{- define "holdfast.container" -}}
{{- $command := rest . -}}
{{- with first . -}}
name: controller
{{- if .Values.image.digest }}
image: "{{ .Values.image.repository }}@{{ .Values.image.digest }}"
{{- else }}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
{{- end }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
args:
  - --namespace={{ .Release.Namespace }}
  - --log-level={{ .Values.logLevel }}
  {{- range .Values.policies }}
  {{- $terms := list }}
  {{- range $key, $value := .nodeSelector }}
  {{- $terms = append $terms (printf "%s=%s" $key $value) }}
  {{- end }}
  - {{ printf "--policy=%s:%v" (join "," $terms) .duration | quote }}
  {{- end }}
  {{- if .Values.dns.enabled }}
  - --dns-namespace={{ .Values.dns.namespace }}
  {{- end }}
  {{- if .Values.nodeLifecycle }}
  - --node-lifecycle
  {{- end }}
  {{- /* `helm upgrade --reuse-values` from an older chart has no `sites`. */}}
  {{- with (.Values.sites).evictDeadAfter }}
  - --evict-dead-after={{ . }}
  {{- end }}
  {{- if .Values.requireGrant }}
  - --require-grant
  {{- end }}
  {{- range concat (.Values.extraArgs | default list) $command }}
  - {{ quote . }}
  {{- end }}
resources:
  {{- toYaml .Values.resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}
{{- end }}

{{/* Takes a list: the root, a name, a hook, and the words of a command. */}}
{{- define "holdfast.job" -}}
{{- $root := first . -}}
apiVersion: batch/v1
kind: Job
metadata:
  namespace: {{ $root.Release.Namespace | quote }}
  {{- include "holdfast.named" (slice . 0 2) | nindent 2 }}
  annotations:
    helm.sh/hook: {{ index . 2 }}
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        {{- merge (dict "app.kubernetes.io/name" (index . 1)) $root.Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- include "holdfast.podAnnotations" $root | nindent 8 }}
    spec:
      restartPolicy: Never
      {{- include "holdfast.podSpec" $root | nindent 6 }}
      containers:
        - {{- include "holdfast.container" (prepend (slice . 3) $root) | nindent 10 }}
{{- end }}
