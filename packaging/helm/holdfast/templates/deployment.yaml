{{- if and .Values.nodeLifecycle (semverCompare "<1.33.0-0" .Capabilities.KubeVersion.Version) }}
{{- fail "nodeLifecycle needs Kubernetes 1.33: before that, nothing is evicted once kube-controller-manager's nodelifecycle controller is off. Switch that one on again, and set nodeLifecycle=false" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "holdfast.metadata" . | nindent 2 }}
  {{- with .Values.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "holdfast.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "holdfast.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- include "holdfast.podAnnotations" . | nindent 8 }}
    spec:
      {{- include "holdfast.podSpec" . | nindent 6 }}
      containers:
        - {{- include "holdfast.container" (list .) | nindent 10 }}
          ports:
            - name: health
              containerPort: 10272
            - name: webhook
              containerPort: 10273
          livenessProbe:
            httpGet:
              path: /healthz
              port: health
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /readyz
              port: health
            periodSeconds: 5
            timeoutSeconds: 5
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "holdfast.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "holdfast.selector" . | nindent 6 }}
