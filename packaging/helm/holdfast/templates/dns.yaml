{{- if .Values.dns.enabled }}
{{- $name := include "holdfast.dnsService" . }}
{{- $service := lookup "v1" "Service" .Values.dns.namespace $name }}
{{- $kubectl := printf "kubectl -n %s" .Values.dns.namespace }}
{{- if eq (dig "spec" "internalTrafficPolicy" "" $service) "Local" }}
{{- fail (printf `Service %s keeps queries on the node, and would be left with no server there. Upgrade the agents, and then run: %s patch service %s -p '{"spec": {"internalTrafficPolicy": "Cluster"}}'` $name $kubectl $name) }}
{{- end }}
{{- if dig "metadata" "annotations" "openyurt.io/topologyKeys" "" $service }}
{{- fail (printf "Service %s keeps queries on the node, and would be left with no server there. Upgrade the agents, and then run: %s annotate service %s openyurt.io/topologyKeys-" $name $kubectl $name) }}
{{- end }}
{{- $metadata := include "holdfast.named" (list . "holdfast-dns") }}
{{- $namespace := quote .Values.dns.namespace -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ $namespace }}
  {{- $metadata | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- $metadata | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [services, namespaces]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: holdfast-dns
subjects:
  - kind: ServiceAccount
    name: holdfast-dns
    namespace: {{ $namespace }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  namespace: {{ $namespace }}
  {{- $metadata | nindent 2 }}
data:
  Corefile: |
    .:53 {
        errors
        health {
            lameduck 5s
        }
        ready
        kubernetes {{ .Values.dns.clusterDomain }} in-addr.arpa ip6.arpa {
            pods insecure
            fallthrough in-addr.arpa ip6.arpa
        }
        prometheus :9153
        forward . {{ join " " .Values.dns.upstream }}
        cache 30
        loop
        reload
        loadbalance
    }
  daemonset.json: {{ include "holdfast.dnsDaemonSet" . | fromYaml | toJson | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: {{ $namespace }}
  {{- $metadata | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [holdfast-dns]
    verbs: [get]
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [create]
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [holdfast-dns]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: {{ $namespace }}
  {{- $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: holdfast-dns
{{ include "holdfast.subjects" . }}
{{- end }}
