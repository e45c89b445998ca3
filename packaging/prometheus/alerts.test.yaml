# For `promtool test rules`. Each alert must fire for node a, and not for b, whose fault is brief or far off.
rule_files: [alerts.yaml]
tests:
  - input_series:
      - {series: 'holdfast_offline_reboot_ready{instance="a"}', values: 0x30}
      - {series: 'holdfast_offline_reboot_ready{instance="b"}', values: 1x9 0x10 1x10}
    interval: 1m
    alert_rule_test:
      - alertname: HoldfastNotReadyForOfflineReboot
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: 'a could not bring its pods back without the cloud.'
              description: Run `holdfast check` on the node. It names each obstacle and its fix.
  - input_series:
      - {series: 'holdfast_store_behind{instance="a"}', values: 1x30}
      - {series: 'holdfast_store_behind{instance="b"}', values: 0x14 1x7 0x10}
    interval: 1m
    alert_rule_test:
      - alertname: HoldfastStoreBehind
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: 'a cannot write its store.'
              description: The disk is full, read-only or failing. `holdfast check` says which.
  - input_series:
      - {series: 'holdfast_store_write_budget_spent{instance="a"}', values: 1 0x48 1 0x48 1 0x48 1 0x48 1 0x48 1 0x48 1 0x48 1 0x48 1 0x48}
      - {series: 'holdfast_store_write_budget_spent{instance="b"}', values: 1x60 0x390}
    interval: 1m
    alert_rule_test:
      - alertname: HoldfastWriteBudgetSpent
        eval_time: 7h
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: 'a reads more changes than its flash may take.'
              description: Find the resource in holdfast_uplink_body_bytes_total, or raise --write-budget.
  - input_series:
      - {series: 'holdfast_certificate_expiry_timestamp_seconds{instance="a",certificate="client"}', values: 1123200x130}
      - {series: 'holdfast_certificate_expiry_timestamp_seconds{instance="b",certificate="client"}', values: 1296000x130}
    interval: 1m
    alert_rule_test:
      - alertname: HoldfastCertificateExpiresSoon
        eval_time: 2h
        exp_alerts:
          - exp_labels: {instance: a, severity: warning, certificate: client}
            exp_annotations:
              summary: 'The client certificate of a expires within 14 days.'
              description: It has not been renewed. Look for a pending CertificateSigningRequest.
  - input_series:
      - {series: 'holdfast_link_credentials_rejected{instance="a"}', values: 1x30}
      - {series: 'holdfast_link_credentials_rejected{instance="b"}', values: 0x14 1x7 0x10}
    interval: 1m
    alert_rule_test:
      - alertname: HoldfastCredentialsRejected
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: 'The API server rejects the credentials of a.'
              description: The node runs as if it were offline. Run `holdfast status` on it.
