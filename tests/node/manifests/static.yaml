apiVersion: v1
kind: Pod
metadata: {name: static}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: localhost/busybox:lab
      command: [sh, -c, "echo static >/tmp/index.html && exec httpd -f -p 8080 -h /tmp"]
