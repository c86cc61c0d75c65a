# Sends this agent through the relay's port. Every node must have leasegate installed first.
#   kubectl -n kube-system patch daemonset cilium --patch-file deploy/relay/cilium.yaml
spec:
  template:
    spec:
      # The agent verifies the name that it dials, and every API server's certificate holds this one.
      hostAliases:
        - {ip: 127.0.0.1, hostnames: [kubernetes.default.svc]}
      containers:
        - name: cilium-agent
          env:
            - {name: KUBERNETES_SERVICE_HOST, value: kubernetes.default.svc}
            - {name: KUBERNETES_SERVICE_PORT, value: "7449"}
