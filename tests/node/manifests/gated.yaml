# Ready once the node has /var/lib/gate/open.
apiVersion: v1
kind: Pod
metadata: {name: gated}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: localhost/busybox:lab
      readinessProbe: {exec: {command: [test, -e, /gate/open]}, periodSeconds: 1}
      volumeMounts: [{name: gate, mountPath: /gate}]
  volumes: [{name: gate, hostPath: {path: /var/lib/gate, type: DirectoryOrCreate}}]
