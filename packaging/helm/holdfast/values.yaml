image:
  # An image whose entrypoint is holdfast-controller.
  repository: holdfast-controller
  # The chart's appVersion if empty.
  tag: ""
  # Such as sha256:0123...; it outranks the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# How long nodes may be silent. The first match applies, and a Node's own annotation outranks it.
#   - {nodeSelector: {site: lab}, duration: "off"}
#   - {nodeSelector: {tier: edge}, duration: 72h}
policies: []

# Be the cluster's node lifecycle controller. Switch off kube-controller-manager's. Needs Kubernetes 1.33.
nodeLifecycle: false
# Treat a node that reported `cache failed` before it fell silent as an ordinary one.
requireGrant: false
sites:
  # Such as 10m: a silent node that a majority of its site has not heard for this long loses its autonomy.
  evictDeadAfter: ""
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
# A nodeAffinity here replaces the chart's own, which keeps away from edge nodes.
affinity: {}
tolerations:
  - key: node-role.kubernetes.io/control-plane
    operator: Exists
    effect: NoSchedule

# On every object.
commonLabels: {}
# On the Deployment.
annotations: {}
podLabels: {}
podAnnotations: {}

# For the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

agents:
  # What the agents' --pool-scope-resources names. Every node may then list and watch all of it.
  #   - {apiGroup: example.com, resources: [widgets]}
  poolScopeResources: []

# A CoreDNS on each node, behind the cluster's DNS Service. See docs/prepare.md.
dns:
  enabled: false
  image: registry.k8s.io/coredns/coredns:v1.12.1
  # The namespace and the selector of the cluster's DNS Service.
  namespace: kube-system
  podLabels:
    k8s-app: kube-dns
  # Its name. If empty, the one with that selector and port 53, else kube-dns.
  service: ""
  clusterDomain: cluster.local
  # Where other names go: a resolv.conf, or addresses, as a list or with spaces between.
  upstream: /etc/resolv.conf
  nodeSelector:
    kubernetes.io/os: linux
  resources:
    requests:
      cpu: 20m
      memory: 40Mi
    limits:
      memory: 170Mi
