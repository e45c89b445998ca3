apiVersion: v1
kind: ConfigMap
metadata: {name: newcomer}
data: {index.html: newcomer}
---
apiVersion: v1
kind: Pod
metadata: {name: newcomer}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: localhost/busybox:lab
      command: [httpd, -f, -p, "8080", -h, /site]
      volumeMounts: [{name: site, mountPath: /site}]
  volumes: [{name: site, configMap: {name: newcomer}}]
