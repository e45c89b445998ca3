# Prometheus alerts for holdfast agents. Each needs a person; what mends itself has none.
# A node that is cut off cannot be scraped, so these warn while there is still a link to fix it over.
groups:
  - name: holdfast
    rules:
      - alert: HoldfastNotReadyForOfflineReboot
        expr: holdfast_offline_reboot_ready == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} could not bring its pods back without the cloud.'
          description: Run `holdfast check` on the node. It names each obstacle and its fix.

      - alert: HoldfastStoreBehind
        expr: holdfast_store_behind == 1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} cannot write its store.'
          description: The disk is full, read-only or failing. `holdfast check` says which.

      - alert: HoldfastWriteBudgetSpent
        # The gauge flickers, since each write waits until the budget allows it.
        expr: max_over_time(holdfast_store_write_budget_spent[1h]) == 1
        for: 6h
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.instance }} reads more changes than its flash may take.'
          description: Find the resource in holdfast_uplink_body_bytes_total, or raise --write-budget.

      - alert: HoldfastCertificateExpiresSoon
        expr: holdfast_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: 'The {{ $labels.certificate }} certificate of {{ $labels.instance }} expires within 14 days.'
          description: It has not been renewed. Look for a pending CertificateSigningRequest.

      - alert: HoldfastCredentialsRejected
        expr: holdfast_link_credentials_rejected == 1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: 'The API server rejects the credentials of {{ $labels.instance }}.'
          description: The node runs as if it were offline. Run `holdfast status` on it.
