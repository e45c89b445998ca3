# One pod needs the camera of device_plugin.rs, and the other can be made to overfill its emptyDir.
apiVersion: apps/v1
kind: Deployment
metadata: {name: camera}
spec:
  selector: {matchLabels: {app: camera}}
  template:
    metadata: {labels: {app: camera}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: camera
          image: localhost/busybox:lab
          command: [sh, -c, "echo $CAMERA >/tmp/index.html && exec httpd -f -p 8080 -h /tmp"]
          resources: {limits: {devices.test/camera: 1}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: spool}
spec:
  selector: {matchLabels: {app: spool}}
  template:
    metadata: {labels: {app: spool}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: spool
          image: localhost/busybox:lab
          command: [sh, -c, "echo empty >/spool/index.html && exec httpd -f -p 8080 -h /spool"]
          volumeMounts: [{name: spool, mountPath: /spool}]
      volumes: [{name: spool, emptyDir: {sizeLimit: 1Mi}}]
