apiVersion: v1
kind: Pod
metadata: {name: doomed}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: localhost/busybox:lab
      command: [sh, -c, "echo doomed >/tmp/index.html && exec httpd -f -p 8080 -h /tmp"]
