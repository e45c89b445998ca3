# Prometheus alerts for holdfast-controller's metrics, which cover nodes that cannot be scraped.
# Every replica serves the same series, hence each `max`.
groups:
  - name: holdfast-controller
    rules:
      - alert: HoldfastPodsNotUpdated
        expr: max by (node) (holdfast_node_pods_not_updated) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: 'Pods on {{ $labels.node }} cannot be updated, and do not follow its autonomy.'
          description: The Node's FailedPodUpdate event names a pod and the refusal.

      - alert: HoldfastAgentGone
        expr: >-
          max by (node) (holdfast_node_autonomy_condition{reason="AgentGone"})
          and on (node) holdfast_node_autonomy_duration_seconds
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.node }} asks for autonomy, but its kubelet reports without the agent.'
          description: Run `holdfast check` on the node, or withdraw the request.

      - alert: HoldfastConfigMistake
        expr: max by (node, file, line, key) (holdfast_node_config_mistake)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.node }} has a mistake in {{ $labels.file }}, line {{ $labels.line }}, key {{ $labels.key }}.'
          description: Run `holdfast config check` on the node.
