# A second Service for the shop's server, with a pod on another node too. The client may scrape kubelet.
apiVersion: v1
kind: Service
metadata: {name: spread}
spec:
  selector: {app: server}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: spread-cloud
  labels: {kubernetes.io/service-name: spread}
addressType: IPv4
endpoints: [{addresses: [10.244.9.8], nodeName: cloud-1}]
ports: [{name: "", port: 8080}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: scraper}
rules: [{apiGroups: [""], resources: [nodes/metrics], verbs: [get]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: scraper}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: scraper}
subjects: [{kind: ServiceAccount, name: client, namespace: default}]
