# A DNS server on the cloud's node, which answers every name alike, and a client at the edge that counts its failures.
apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system}
spec:
  clusterIP: 10.96.0.10
  selector: {k8s-app: kube-dns}
  ports:
    - {name: dns, port: 53, protocol: UDP}
    - {name: dns-tcp, port: 53}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: coredns, namespace: kube-system}
data:
  Corefile: |
    . {
        template IN A {
            answer "{{ .Name }} 5 IN A 192.0.2.1"
        }
    }
---
apiVersion: v1
kind: Pod
metadata: {name: coredns, namespace: kube-system, labels: {k8s-app: kube-dns}}
spec:
  nodeName: cloud-1
  containers:
    - name: cloud-dns
      image: localhost/coredns:lab
      args: [-conf, /etc/coredns/Corefile]
      volumeMounts: [{name: config, mountPath: /etc/coredns}]
  volumes: [{name: config, configMap: {name: coredns}}]
---
apiVersion: v1
kind: Pod
metadata: {name: client}
spec:
  nodeName: edge-1
  terminationGracePeriodSeconds: 1
  containers:
    - name: client
      image: localhost/busybox:lab
      command:
        - sh
        - -c
        - while usleep 200000; do timeout 4 nslookup -type=a kubernetes.default.svc.cluster.local | grep '^Address. [0-9.]*$' || echo failed; done >>/tmp/answers
