rule_files: [alerts.yaml]
evaluation_interval: 15s

tests:
  - name: three stalled nodes page once, and one in another cluster does not
    interval: 15s
    input_series:
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="1"}'
        values: 15+15x8 150x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="2"}'
        values: 15+15x8 150x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="3"}'
        values: 15+15x8 0x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="slow-clock"}'
        values: 1+15x29
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="b", instance="1"}'
        values: 15+15x8 150x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="b", instance="2"}'
        values: 15+15x29
    alert_rule_test:
      - {alertname: LeasegateLeasesStalled, eval_time: 2m, exp_alerts: []}
      - alertname: LeasegateLeasesStalled
        eval_time: 5m
        exp_alerts:
          - exp_labels: {cluster: a, severity: critical}
            exp_annotations:
              summary: 3 nodes have stopped renewing their Leases
              description: "Run `leasegate report --since 1h` on one of them."
              runbook_url: "docs/runbook.md#leasegateleasesstalled"

  - name: two stalled nodes of twenty-one do not page
    interval: 15s
    input_series:
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="1"}'
        values: 15x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="2"}'
        values: 15x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="3"}'
        values: 15+15x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="4"}'
        values: 15+15x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="5"}'
        values: 15+15x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="6"}'
        values: 15+15x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="7"}'
        values: 15+15x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="8"}'
        values: 15+15x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="9"}'
        values: 15+15x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="10"}'
        values: 15+15x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="11"}'
        values: 15+15x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="12"}'
        values: 15+15x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="13"}'
        values: 15+15x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="14"}'
        values: 15+15x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="15"}'
        values: 15+15x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="16"}'
        values: 15+15x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="17"}'
        values: 15+15x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="18"}'
        values: 15+15x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="19"}'
        values: 15+15x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="20"}'
        values: 15+15x20
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="21"}'
        values: 15+15x20
    alert_rule_test:
      - {alertname: LeasegateLeasesStalled, eval_time: 5m, exp_alerts: []}

  - name: unprotected nodes are counted once a restart would be over
    interval: 1m
    input_series:
      - series: 'up{job="leasegate", cluster="a", instance="1"}'
        values: 0x20
      - series: 'up{job="leasegate", cluster="a", instance="2"}'
        values: 0x20
      - series: 'up{job="leasegate", cluster="a", instance="3"}'
        values: 1x20
      - series: 'leasegate_client_bypassing{job="leasegate", cluster="a", instance="3"}'
        values: 1x20
      - series: 'leasegate_client_bypassing{job="leasegate", cluster="a", instance="4"}'
        values: 0x20
    alert_rule_test:
      - {alertname: LeasegateProxiesDown, eval_time: 5m, exp_alerts: []}
      - alertname: LeasegateProxiesDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {cluster: a, severity: warning}
            exp_annotations:
              summary: 2 proxies cannot be scraped
              description: "Neither the proxy nor its host's watchdog answers. Run `leasegate status` on one."
              runbook_url: "docs/runbook.md#leasegateproxiesdown"
      - alertname: LeasegateBypassed
        eval_time: 16m
        exp_alerts:
          - exp_labels: {cluster: a, severity: warning}
            exp_annotations:
              summary: 1 kubelets do not use their proxy
              description: "They are not protected. Run `leasegate status` on one."
              runbook_url: "docs/runbook.md#leasegatebypassed"

  - name: a replaced server is no trouble while two others work
    interval: 1m
    input_series:
      - series: 'leasegate_start_time_seconds{job="leasegate", cluster="a", instance="two"}'
        values: 1x40
      - series: 'leasegate_start_time_seconds{job="leasegate", cluster="a", instance="one"}'
        values: 1x40
      - series: 'leasegate_start_time_seconds{job="leasegate", cluster="a", instance="none"}'
        values: 1x40
      - series: 'leasegate_backend_state{job="leasegate", cluster="a", instance="two", backend="x", state="healthy"}'
        values: 1x40
      - series: 'leasegate_backend_state{job="leasegate", cluster="a", instance="two", backend="y", state="recovering"}'
        values: 1x40
      - series: 'leasegate_backend_state{job="leasegate", cluster="a", instance="two", backend="z", state="failed"}'
        values: 1x40
      - series: 'leasegate_backend_state{job="leasegate", cluster="a", instance="one", backend="x", state="healthy"}'
        values: 1x40
      - series: 'leasegate_backend_state{job="leasegate", cluster="a", instance="one", backend="y", state="healthy"}'
        values: 0x40
      - series: 'leasegate_backend_state{job="leasegate", cluster="a", instance="none", backend="x", state="failed"}'
        values: 1x40
    alert_rule_test:
      - {alertname: LeasegateNoSpareBackend, eval_time: 20m, exp_alerts: []}
      - alertname: LeasegateNoSpareBackend
        eval_time: 31m
        exp_alerts:
          - exp_labels: {cluster: a, severity: warning}
            exp_annotations:
              summary: 2 nodes have no second API server to turn to
              description: "Run `leasegate status` on one."
              runbook_url: "docs/runbook.md#leasegatenosparebackend"

  - name: slow leases warn
    interval: 1m
    input_series:
      - series: 'leasegate_lease_request_duration_seconds_bucket{job="leasegate", cluster="a", instance="1", le="0.5"}'
        values: 0x20
      - series: 'leasegate_lease_request_duration_seconds_bucket{job="leasegate", cluster="a", instance="1", le="5"}'
        values: 0+6x20
      - series: 'leasegate_lease_request_duration_seconds_bucket{job="leasegate", cluster="a", instance="1", le="+Inf"}'
        values: 0+6x20
      - series: 'leasegate_lease_request_duration_seconds_bucket{job="leasegate", cluster="b", instance="1", le="0.5"}'
        values: 0+6x20
      - series: 'leasegate_lease_request_duration_seconds_bucket{job="leasegate", cluster="b", instance="1", le="5"}'
        values: 0+6x20
      - series: 'leasegate_lease_request_duration_seconds_bucket{job="leasegate", cluster="b", instance="1", le="+Inf"}'
        values: 0+6x20
    alert_rule_test:
      - alertname: LeasegateLeasesSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {cluster: a, severity: warning}
            exp_annotations:
              summary: One lease request in ten takes over a second
              description: "Hedging does not help, so all API servers are slow. Look at etcd."
              runbook_url: "docs/runbook.md#leasegateleasesslow"

  - name: a token user has no certificate to expire
    interval: 1m
    input_series:
      - series: 'leasegate_client_certificate_expiry_timestamp_seconds{job="leasegate", cluster="a", instance="tomorrow"}'
        values: 86400x70
      - series: 'leasegate_client_certificate_expiry_timestamp_seconds{job="leasegate", cluster="a", instance="next-year"}'
        values: 31536000x70
      - series: 'leasegate_client_certificate_expiry_timestamp_seconds{job="leasegate", cluster="a", instance="token"}'
        values: 0x70
    alert_rule_test:
      - alertname: LeasegateCertificatesExpiring
        eval_time: 65m
        exp_alerts:
          - exp_labels: {cluster: a, severity: warning}
            exp_annotations:
              summary: 1 client certificates expire within three days
              description: "Look for certificate requests that nobody has approved."
              runbook_url: "docs/runbook.md#leasegatecertificatesexpiring"

  - name: the proxy's own trouble warns while it is recent
    interval: 1m
    input_series:
      - series: 'leasegate_reload_errors_total{job="leasegate", cluster="a", instance="1", what="config"}'
        values: 0 0 1x90
      - series: 'leasegate_restarts_total{job="leasegate", cluster="a", instance="1"}'
        values: 0+1x5 5x90
      - series: 'leasegate_restarts_total{job="leasegate", cluster="a", instance="2"}'
        values: 0 1x90
      - series: 'leasegate_journal_dropped_records_total{job="leasegate", cluster="a", instance="1"}'
        values: 0+6x30 180x60
    alert_rule_test:
      - alertname: LeasegateReloadFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {cluster: a, severity: warning, what: config}
            exp_annotations:
              summary: 1 proxies could not reload their config
              description: "They keep the last good one. `leasegate status` names the cause."
              runbook_url: "docs/runbook.md#leasegatereloadfailed"
      - alertname: LeasegateRestarting
        eval_time: 20m
        exp_alerts:
          - exp_labels: {cluster: a, severity: warning}
            exp_annotations:
              summary: 1 proxies keep restarting
              description: "Read the log of one."
              runbook_url: "docs/runbook.md#leasegaterestarting"
      - alertname: LeasegateJournalLosingRecords
        eval_time: 20m
        exp_alerts:
          - exp_labels: {cluster: a, severity: warning}
            exp_annotations:
              summary: 1 proxies cannot write their journal
              description: "Check the disk of the state directory."
              runbook_url: "docs/runbook.md#leasegatejournallosingrecords"
      - {alertname: LeasegateReloadFailed, eval_time: 80m, exp_alerts: []}
      - {alertname: LeasegateRestarting, eval_time: 80m, exp_alerts: []}
      - {alertname: LeasegateJournalLosingRecords, eval_time: 80m, exp_alerts: []}

  - name: kubelets that renew past their proxies warn, and do not page
    interval: 15s
    input_series:
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="1"}'
        values: 15x80
      - series: 'leasegate_last_renewal_timestamp_seconds{job="leasegate", cluster="a", instance="2"}'
        values: 15x80
      - series: 'leasegate_route{job="leasegate", cluster="a", instance="1", route="direct"}'
        values: 1x80
      - series: 'leasegate_route{job="leasegate", cluster="a", instance="2", route="direct"}'
        values: 1x80
      - series: 'leasegate_route{job="leasegate", cluster="a", instance="3", route="relayed"}'
        values: 1x80
      - series: 'leasegate_route{job="leasegate", cluster="a", instance="4", route="protected"}'
        values: 1x80
    alert_rule_test:
      - {alertname: LeasegateLeasesStalled, eval_time: 18m, exp_alerts: []}
      - alertname: LeasegateUnprotected
        eval_time: 18m
        exp_alerts:
          - exp_labels: {cluster: a, severity: warning}
            exp_annotations:
              summary: 3 kubelets are relayed or direct
              description: "They are not protected. Run `leasegate status` on one."
              runbook_url: "docs/runbook.md#leasegateunprotected"

  - name: a failed server is one alert, unless it is drained or another replica reaches it
    interval: 15s
    input_series:
      - series: 'leasegate_coordinator_server_healthy{cluster="a", instance="1", server="192.0.2.1:6443"}'
        values: 1x4 0x20
      - series: 'leasegate_coordinator_server_healthy{cluster="a", instance="2", server="192.0.2.1:6443"}'
        values: 1x4 0x20
      - series: 'leasegate_coordinator_server_healthy{cluster="a", instance="1", server="192.0.2.2:6443"}'
        values: 0x24
      - series: 'leasegate_coordinator_server_drained{cluster="a", instance="1", server="192.0.2.2:6443"}'
        values: 1x24
      - series: 'leasegate_coordinator_server_healthy{cluster="a", instance="1", server="192.0.2.3:6443"}'
        values: 0x24
      - series: 'leasegate_coordinator_server_healthy{cluster="a", instance="2", server="192.0.2.3:6443"}'
        values: 1x24
    alert_rule_test:
      - {alertname: LeasegateServerFailed, eval_time: 3m, exp_alerts: []}
      - alertname: LeasegateServerFailed
        eval_time: 4m
        exp_alerts:
          - exp_labels: {cluster: a, server: "192.0.2.1:6443", severity: warning}
            exp_annotations:
              summary: The API server 192.0.2.1:6443 has failed
              description: "Run `leasegate doctor`."
              runbook_url: "docs/runbook.md#leasegateserverfailed"
