apiVersion: v1
kind: Service
metadata:
  {{- include "holdfast.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "holdfast.selector" . | nindent 4 }}
  ports:
    - name: webhook
      port: 443
      targetPort: webhook
    - name: metrics
      port: 10272
      targetPort: health
---
# The controller fills in these two. They exist beforehand because RBAC cannot limit `create` to a
# name. Neither `data` nor `webhooks` may appear here, even empty, or an upgrade would reset them.
apiVersion: v1
kind: Secret
metadata:
  name: holdfast-controller-webhook
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  {{- include "holdfast.clusterMetadata" . | nindent 2 }}
