# Every rule sums over a cluster, so that a fault that all nodes see is one alert.
# Test with: promtool test rules alerts.test.yaml
groups:
  - name: leasegate
    rules:
      # The only page. One silent node is a dead machine, which other alerts cover; two, and a tenth of the fleet,
      # share a cause. It asks whether the gauge moves, so a node's wrong clock does not matter. A kubelet that
      # is relayed or direct renews where its proxy cannot see it.
      - alert: LeasegateLeasesStalled
        expr: |
          count by (cluster) (
            changes(leasegate_last_renewal_timestamp_seconds{job="leasegate"}[1m]) == 0
              unless on (cluster, instance) max_over_time(leasegate_route{job="leasegate", route=~"relayed|direct"}[1m]) == 1
          ) >= 2
            >= count by (cluster) (leasegate_last_renewal_timestamp_seconds{job="leasegate"}) / 10
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} nodes have stopped renewing their Leases"
          description: "Run `leasegate report --since 1h` on one of them."
          runbook_url: "docs/runbook.md#leasegateleasesstalled"

      # The proxies hide such a server from the nodes, so nothing else may tell. One replica that reaches it is enough.
      - alert: LeasegateServerFailed
        expr: |
          max by (cluster, server) (leasegate_coordinator_server_healthy) == 0
            unless on (cluster, server) leasegate_coordinator_server_drained == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The API server {{ $labels.server }} has failed"
          description: "Run `leasegate doctor`."
          runbook_url: "docs/runbook.md#leasegateserverfailed"

      - alert: LeasegateProxiesDown
        expr: |
          count by (cluster) (up{job="leasegate"} == 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} proxies cannot be scraped"
          description: "Neither the proxy nor its host's watchdog answers. Run `leasegate status` on one."
          runbook_url: "docs/runbook.md#leasegateproxiesdown"

      - alert: LeasegateUnprotected
        expr: |
          count by (cluster) (max by (cluster, instance) (leasegate_route{job="leasegate", route!="protected"}) == 1)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} kubelets are relayed or direct"
          description: "They are not protected. Run `leasegate status` on one."
          runbook_url: "docs/runbook.md#leasegateunprotected"

      - alert: LeasegateBypassed
        expr: |
          count by (cluster) (
            leasegate_client_bypassing{job="leasegate"} == 1
              unless on (cluster, instance) leasegate_route{job="leasegate", route!="protected"} == 1
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} kubelets do not use their proxy"
          description: "They are not protected. Run `leasegate status` on one."
          runbook_url: "docs/runbook.md#leasegatebypassed"

      # Remove this rule for a cluster with one API server, or with only a load balancer in sight.
      - alert: LeasegateNoSpareBackend
        expr: |
          count by (cluster) (
            sum by (cluster, instance) (leasegate_backend_state{job="leasegate", state=~"healthy|recovering"}) < 2
            or
            sum by (cluster, instance) (leasegate_start_time_seconds{job="leasegate"})
              unless sum by (cluster, instance) (leasegate_backend_state{job="leasegate", state=~"healthy|recovering"})
          )
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes have no second API server to turn to"
          description: "Run `leasegate status` on one."
          runbook_url: "docs/runbook.md#leasegatenosparebackend"

      - alert: LeasegateLeasesSlow
        expr: |
          histogram_quantile(0.9, sum by (cluster, le) (rate(leasegate_lease_request_duration_seconds_bucket{job="leasegate"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One lease request in ten takes over a second"
          description: "Hedging does not help, so all API servers are slow. Look at etcd."
          runbook_url: "docs/runbook.md#leasegateleasesslow"

      # Lower the threshold if certificates are issued for under a month.
      - alert: LeasegateCertificatesExpiring
        expr: |
          count by (cluster) (
            (leasegate_client_certificate_expiry_timestamp_seconds{job="leasegate"} > 0) - time() < 3 * 86400
          )
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} client certificates expire within three days"
          description: "Look for certificate requests that nobody has approved."
          runbook_url: "docs/runbook.md#leasegatecertificatesexpiring"

      - alert: LeasegateReloadFailed
        expr: |
          count by (cluster, what) (increase(leasegate_reload_errors_total{job="leasegate"}[1h]) > 0)
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} proxies could not reload their {{ $labels.what }}"
          description: "They keep the last good one. `leasegate status` names the cause."
          runbook_url: "docs/runbook.md#leasegatereloadfailed"

      - alert: LeasegateRestarting
        expr: |
          count by (cluster) (increase(leasegate_restarts_total{job="leasegate"}[1h]) > 2)
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} proxies keep restarting"
          description: "Read the log of one."
          runbook_url: "docs/runbook.md#leasegaterestarting"

      - alert: LeasegateJournalLosingRecords
        expr: |
          count by (cluster) (increase(leasegate_journal_dropped_records_total{job="leasegate"}[15m]) > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} proxies cannot write their journal"
          description: "Check the disk of the state directory."
          runbook_url: "docs/runbook.md#leasegatejournallosingrecords"
