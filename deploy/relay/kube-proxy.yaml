# Sends kubeadm's kube-proxy through the relay's port. Every node must have leasegate installed first.
#   kubectl -n kube-system patch configmap kube-proxy --patch-file deploy/relay/kube-proxy.yaml
data:
  kubeconfig.conf: |
    apiVersion: v1
    kind: Config
    current-context: relay
    contexts:
      - name: relay
        context: {cluster: relay, user: kube-proxy, namespace: default}
    clusters:
      - name: relay
        cluster:
          server: https://127.0.0.1:7449
          # Every API server's certificate holds this name, and few hold 127.0.0.1.
          tls-server-name: kubernetes.default.svc
          certificate-authority: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
    users:
      - name: kube-proxy
        user:
          tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
