# It serves only while the host has its file. The other pod dials the agent, and would not start again.
apiVersion: v1
kind: Pod
metadata: {name: till}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: till
      image: localhost/busybox:lab
      command: [sh, -c, "cp /settings/page /tmp/index.html && exec httpd -f -p 8080 -h /tmp"]
      volumeMounts: [{name: settings, mountPath: /settings}]
    - {name: helper, image: localhost/busybox:lab}
  volumes: [{name: settings, hostPath: {path: /var/lib/till}}]
---
apiVersion: v1
kind: Pod
metadata: {name: once}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers: [{name: once, image: localhost/busybox:lab}]
