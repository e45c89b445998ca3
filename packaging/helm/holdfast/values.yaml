image:
  # An image whose entrypoint is holdfast-controller.
  repository: holdfast-controller
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Be the cluster's node lifecycle controller. Switch off kube-controller-manager's.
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
