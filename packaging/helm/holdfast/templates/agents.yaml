{{- /* What an agent reads as its node, beyond what the Node authorizer allows. */ -}}
{{- $metadata := include "holdfast.named" (list . "holdfast-agent") -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- $metadata | nindent 2 }}
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [apps.openyurt.io]
    resources: [nodepools, nodebuckets]
    verbs: [list, watch]
  {{- range .Values.agents.poolScopeResources }}
  - apiGroups: [{{ .apiGroup | default "" | quote }}]
    resources: {{ required "each of agents.poolScopeResources needs resources" .resources | toJson }}
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: holdfast-agent
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: kube-system
  {{- $metadata | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [yurt-hub-cfg]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: kube-system
  {{- $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: holdfast-agent
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
