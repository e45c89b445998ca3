# Notes each start in the node's /var/lib/once/starts, and finishes once there is a /var/lib/once/finish.
apiVersion: v1
kind: Pod
metadata: {name: once}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
    - name: once
      image: localhost/busybox:lab
      command: [sh, -c, "echo started >>/once/starts; until [ -e /once/finish ]; do sleep 0.5; done"]
      volumeMounts: [{name: once, mountPath: /once}]
  volumes: [{name: once, hostPath: {path: /var/lib/once, type: DirectoryOrCreate}}]
