{{- if eq .Values.state "installed" }}
{{- with .Values.metrics }}
{{- if .podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: leasegate
  namespace: kube-system
  labels: {{- toYaml .podMonitor.labels | nindent 4 }}
spec:
  # The installers' pods have their nodes' addresses, whether a proxy is a pod or a unit.
  selector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [leasegate-installer, leasegate-coordinator]}
  podMetricsEndpoints:
    {{- range $port, $job := dict "metrics" "leasegate" "metrics-manager" "leasegate-controller-manager" "metrics-sched" "leasegate-scheduler" "metrics-coord" "leasegate-coordinator" }}
    - port: {{ $port }}
      interval: 15s
      # The rules and the dashboard select on these labels.
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ $job }}}
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
        # A new installer's pod must not begin new series.
        - {action: labeldrop, regex: pod}
    {{- end }}
{{- end }}
{{- if .prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: leasegate
  namespace: kube-system
  labels: {{- toYaml .prometheusRule.labels | nindent 4 }}
spec: {{- $.Files.Get "files/monitoring/alerts.yaml" | replace "docs/runbook.md" (.prometheusRule.runbookUrl | default "docs/runbook.md") | nindent 2 }}
{{- end }}
{{- if .dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: leasegate-dashboard
  namespace: {{ quote .dashboard.namespace }}
  labels: {{- toYaml .dashboard.labels | nindent 4 }}
data:
  leasegate.json: {{ $.Files.Get "files/monitoring/dashboard.json" | quote }}
{{- end }}
{{- end }}
{{- end }}
