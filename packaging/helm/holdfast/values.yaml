image:
  # An image whose entrypoint is holdfast-controller.
  repository: holdfast-controller
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Be the cluster's node lifecycle controller. Switch off kube-controller-manager's. Needs Kubernetes 1.33.
nodeLifecycle: false
# Treat a node that reported `cache failed` before it fell silent as an ordinary one.
requireGrant: false
logLevel: info
# Further flags, such as --node-monitor-grace-period=40s.
extraArgs: []

replicas: 2
resources:
  requests:
    cpu: 20m
    memory: 64Mi
  limits:
    memory: 256Mi
priorityClassName: system-cluster-critical
nodeSelector: {}
tolerations:
  - key: node-role.kubernetes.io/control-plane
    operator: Exists
    effect: NoSchedule

agents:
  # What the agents' --pool-scope-resources names. Every node may then list and watch all of it.
  #   - {apiGroup: example.com, resources: [widgets]}
  poolScopeResources: []

# A CoreDNS on each node, behind the cluster's DNS Service. See docs/operate.md.
dns:
  enabled: false
  image: registry.k8s.io/coredns/coredns:v1.12.1
  # The namespace and the selector of the cluster's DNS Service.
  namespace: kube-system
  podLabels:
    k8s-app: kube-dns
  clusterDomain: cluster.local
  # Where other names go: a resolv.conf, or addresses with spaces between.
  upstream: /etc/resolv.conf
  nodeSelector:
    kubernetes.io/os: linux
  resources:
    requests:
      cpu: 20m
      memory: 40Mi
    limits:
      memory: 170Mi
