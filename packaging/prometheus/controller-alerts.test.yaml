# For `promtool test rules`. Each alert must fire once for node a, and not for b.
rule_files: [controller-alerts.yaml]
tests:
  - input_series:
      - {series: 'holdfast_node_pods_not_updated{node="a"}', values: 2x30}
      - {series: 'holdfast_node_pods_not_updated{node="b"}', values: _x18 1x3}
      - {series: 'holdfast_node_autonomy_condition{node="a",reason="AgentGone"}', values: 1x30}
      - {series: 'holdfast_node_autonomy_duration_seconds{node="a"}', values: 0x30}
      - {series: 'holdfast_node_autonomy_condition{node="b",reason="AgentGone"}', values: 1x30}
      - {series: 'holdfast_node_config_mistake{instance="1",node="a",file="/etc/x.yaml",line="3",key="typo"}', values: 1x30}
      - {series: 'holdfast_node_config_mistake{instance="2",node="a",file="/etc/x.yaml",line="3",key="typo"}', values: 1x30}
      - {series: 'holdfast_node_config_mistake{node="b",file="/etc/x.yaml",line="3",key="typo"}', values: 1x3}
    interval: 1m
    alert_rule_test:
      - alertname: HoldfastPodsNotUpdated
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: 'Pods on a cannot be updated, and do not follow its autonomy.'
              description: The Node's FailedPodUpdate event names a pod and the refusal.
      - alertname: HoldfastAgentGone
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: 'a asks for autonomy, but its kubelet reports without the agent.'
              description: Run `holdfast check` on the node, or withdraw the request.
      - alertname: HoldfastConfigMistake
        eval_time: 20m
        exp_alerts:
          - exp_labels: {node: a, severity: warning, file: /etc/x.yaml, line: '3', key: typo}
            exp_annotations:
              summary: 'a has a mistake in /etc/x.yaml, line 3, key typo.'
              description: Run `holdfast config check` on the node.
