# Root, on the node's loopback: only its cgroup tells it from kubelet.
apiVersion: v1
kind: Pod
metadata: {name: host-network}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: on-host-network
      image: localhost/busybox:lab
  hostNetwork: true
