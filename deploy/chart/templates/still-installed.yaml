# `helm uninstall` prints the name of what it keeps, and nothing else that a chart can choose.
apiVersion: v1
kind: ConfigMap
metadata:
  name: leasegate-is-still-on-the-nodes
  namespace: kube-system
  {{- if eq .Values.state "installed" }}
  annotations:
    helm.sh/resource-policy: keep
  {{- end }}
data:
  README: |
    Uninstalling the chart changes no node: each goes on running leasegate, and `leasegate status --fleet` shows it.
    To take it off every node, install or upgrade the chart with `--set state=removed`, wait for
    `kubectl -n kube-system rollout status daemonset/leasegate-remover`, and then run `helm uninstall`.
