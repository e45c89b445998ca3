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
  - input_series:
      - {series: 'holdfast_node_autonomy_state{node="a",state="unrequested"}', values: 1x80}
      - {series: 'holdfast_node_autonomy_state{node="b",state="off"}', values: 1x80}
      - {series: 'holdfast_node_offline_since_timestamp_seconds{node="a"}', values: 0x80}
      - {series: 'holdfast_node_offline_since_timestamp_seconds{node="b"}', values: 3000x80}
      - {series: 'holdfast_node_autonomy_duration_seconds{node="a"}', values: 5000x80}
      - {series: 'holdfast_node_autonomy_duration_seconds{node="b"}', values: 5000x80}
      - {series: 'holdfast_node_autonomy_end_timestamp_seconds{node="a"}', values: 5000x80}
      - {series: 'holdfast_node_autonomy_end_timestamp_seconds{node="b"}', values: 8000x80}
      - {series: 'holdfast_node_check_passing{node="a"}', values: 0x80}
      - {series: 'holdfast_node_check_passing{node="b"}', values: 1x80}
      - {series: 'holdfast_node_certificate_expiry_timestamp_seconds{node="a"}', values: 1000000x80}
      - {series: 'holdfast_node_certificate_expiry_timestamp_seconds{node="b"}', values: 2000000x80}
    interval: 1m
    alert_rule_test:
      - alertname: HoldfastAutonomyNotRequested
        eval_time: 70m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: a has an agent and no request for autonomy, so an outage evicts its pods.
              description: Add a policy to the chart, or annotate the Node with a duration or with off.
      - alertname: HoldfastNodeOffline
        eval_time: 70m
        exp_alerts:
          - exp_labels: {node: a, severity: info}
            exp_annotations:
              summary: a has been offline for over an hour.
              description: Check the site's power and link.
      - alertname: HoldfastAutonomyEndsSoon
        eval_time: 70m
        exp_alerts:
          - exp_labels: {node: a, severity: critical}
            exp_annotations:
              summary: a has under a quarter of its autonomy left.
              description: Mend the link, or annotate the Node with a longer duration.
      - alertname: HoldfastNodeCouldNotReboot
        eval_time: 70m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: a could not reboot without the cloud.
              description: Run `holdfast check` on the node.
      - alertname: HoldfastNodeCertificateExpiresSoon
        eval_time: 70m
        exp_alerts:
          - exp_labels: {node: a, severity: warning}
            exp_annotations:
              summary: The certificate of a has under 14 days left.
              description: Bring the node online, so that it can renew it.
