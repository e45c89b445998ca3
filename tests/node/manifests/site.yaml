# A client on one node and a server on the next. The third has a pod that can move.
apiVersion: v1
kind: Pod
metadata: {name: client}
spec:
  nodeName: edge-1
  terminationGracePeriodSeconds: 1
  containers: [{name: client, image: "localhost/busybox:lab"}]
---
apiVersion: v1
kind: Pod
metadata: {name: server, labels: {app: server}}
spec:
  nodeName: edge-2
  terminationGracePeriodSeconds: 1
  containers:
    - name: server
      image: localhost/busybox:lab
      command: [sh, -c, "hostname -i >/tmp/index.html && exec httpd -f -p 8080 -h /tmp"]
---
apiVersion: v1
kind: Service
metadata: {name: server}
spec:
  selector: {app: server}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: v1
kind: Service
metadata: {name: server-itself}
spec:
  clusterIP: None
  selector: {app: server}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: mover}
spec:
  selector: {matchLabels: {app: mover}}
  template:
    metadata: {labels: {app: mover}}
    spec:
      terminationGracePeriodSeconds: 1
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference: {matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [edge-3]}]}
      containers: [{name: mover, image: "localhost/busybox:lab"}]
