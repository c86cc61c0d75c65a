# Merge this into the configuration of a Prometheus that runs in the cluster and may list pods in kube-system.
#
# It finds proxies that are pods. Their metrics port is on loopback unless you open it, with the chart's
# metrics.open or `leasegate install --metrics-listen 0.0.0.0:7444`. The chart's PodMonitor needs neither step.
rule_files: [alerts.yaml]

scrape_configs:
  # The rules and the dashboard select on this name, and need four samples a minute.
  - job_name: leasegate
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [kube-system]}
        selectors:
          - role: pod
            label: app.kubernetes.io/name=leasegate,app.kubernetes.io/component=kubelet
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_host_ip]
        regex: ([0-9.]+)
        replacement: $1:7444
        target_label: __address__
      - source_labels: [__meta_kubernetes_pod_host_ip]
        regex: (.*:.*)
        replacement: "[$1]:7444"
        target_label: __address__
      - source_labels: [__meta_kubernetes_pod_node_name]
        target_label: node
  - job_name: leasegate-coordinator
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [kube-system]}
        selectors:
          - role: pod
            label: app.kubernetes.io/name=leasegate-coordinator
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_container_port_name]
        regex: metrics-coord
        action: keep
