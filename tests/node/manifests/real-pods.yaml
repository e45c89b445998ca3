# Pods that depend on the box's address, and on where they are told that the API server is.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: gateway}
spec:
  selector: {matchLabels: {app: gateway}}
  template:
    metadata: {labels: {app: gateway}}
    spec:
      terminationGracePeriodSeconds: 1
      hostNetwork: true
      containers:
        - name: gateway
          image: localhost/busybox:lab
          command: [sh, -c, "echo $HOST_IP >/tmp/index.html && exec httpd -f -p 8090 -h /tmp"]
          env: [{name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}]
---
apiVersion: v1
kind: Service
metadata: {name: gateway}
spec:
  selector: {app: gateway}
  ports: [{port: 80, targetPort: 8090}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: endpoint}
data: {KUBERNETES_SERVICE_HOST: 10.77.0.1, KUBERNETES_SERVICE_PORT: "6443"}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: operator}
spec:
  selector: {matchLabels: {app: operator}}
  template:
    metadata: {labels: {app: operator}}
    spec:
      terminationGracePeriodSeconds: 1
      initContainers:
        - name: rights
          image: localhost/kubectl:lab
          args: [auth, can-i, get, /version]
          envFrom: [{configMapRef: {name: endpoint}}]
      containers:
        - name: operator
          image: localhost/busybox:lab
          command: [sh, -c, "echo allowed >/tmp/index.html && exec httpd -f -p 8080 -h /tmp"]
