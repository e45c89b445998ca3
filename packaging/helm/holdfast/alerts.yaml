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

      - alert: HoldfastAutonomyNotRequested
        expr: max by (node) (holdfast_node_autonomy_state{state=~"unrequested|invalid"})
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.node }} has an agent and no request for autonomy, so an outage evicts its pods.'
          description: Add a policy to the chart, or annotate the Node with a duration or with off.

      - alert: HoldfastNodeOffline
        expr: time() - min by (node) (holdfast_node_offline_since_timestamp_seconds) > 3600
        labels:
          severity: info
        annotations:
          summary: '{{ $labels.node }} has been offline for over an hour.'
          description: Check the site's power and link.

      - alert: HoldfastAutonomyEndsSoon
        expr: >-
          min by (node) (holdfast_node_autonomy_end_timestamp_seconds) - time()
          < max by (node) (holdfast_node_autonomy_duration_seconds) / 4
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.node }} has under a quarter of its autonomy left.'
          description: Mend the link, or annotate the Node with a longer duration.

      - alert: HoldfastNodeCouldNotReboot
        expr: max by (node) (holdfast_node_check_passing) == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.node }} could not reboot without the cloud.'
          description: Run `holdfast check` on the node.

      - alert: HoldfastNodeCertificateExpiresSoon
        expr: max by (node) (holdfast_node_certificate_expiry_timestamp_seconds) - time() < 14 * 86400
        labels:
          severity: warning
        annotations:
          summary: 'The certificate of {{ $labels.node }} has under 14 days left.'
          description: Bring the node online, so that it can renew it.
