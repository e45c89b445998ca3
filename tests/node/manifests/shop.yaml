# A server behind a Service, and its client. Each has kubectl, and may read one ConfigMap.
apiVersion: v1
kind: ServiceAccount
metadata: {name: client}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: client}
data: {owner: client}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: client}
rules: [{apiGroups: [""], resources: [configmaps], resourceNames: [client], verbs: [get]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: client}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: client}
subjects: [{kind: ServiceAccount, name: client}]
---
apiVersion: v1
kind: Pod
metadata: {name: client, labels: {app: client}}
spec:
  serviceAccountName: client
  terminationGracePeriodSeconds: 1
  containers:
    - name: client
      image: localhost/kubectl:lab
      command: [sleep, "2147483647"]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: server}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: server}
data: {owner: server}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: server}
rules: [{apiGroups: [""], resources: [configmaps], resourceNames: [server], verbs: [get]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: server}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: server}
subjects: [{kind: ServiceAccount, name: server}]
---
apiVersion: v1
kind: Pod
metadata: {name: server, labels: {app: server}}
spec:
  serviceAccountName: server
  terminationGracePeriodSeconds: 1
  containers:
    - name: server
      image: localhost/kubectl:lab
      command: [sh, -c, "echo served >/tmp/index.html && exec httpd -f -p 8080 -h /tmp"]
---
apiVersion: v1
kind: Service
metadata: {name: server}
spec:
  clusterIP: 10.96.0.81
  selector: {app: server}
  ports: [{port: 80, targetPort: 8080}]
