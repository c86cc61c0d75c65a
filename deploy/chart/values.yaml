# A release's packaged chart names that release's image here. From a checkout, push the archive that `leasegate image`
# writes to a registry of yours and name it, or load it on each node.
image:
  repository: localhost/leasegate
  # The chart's appVersion if empty. Give each build a tag of its own: a node changes only when the pod does.
  tag: ""
  # An image digest. If set, it is used in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in kube-system.
  pullSecrets: []

# `removed` takes leasegate off every node, a few at a time. `helm uninstall` alone changes no node.
state: installed

# The Linux workers to protect. A node that stops matching keeps what it has. To take leasegate off one node, label it
# leasegate/enabled=false.
nodes:
  selector: {}
  # As in a node affinity. All must match.
  matchExpressions: []
  tolerations:
    - operator: Exists

# `pod` or `unit`. Exec plugins, runtimes other than containerd, and nodes with no room for a pod need `unit`.
runAs: pod

# The proxy's config file: see docs/configuration.md.
settings: {}
# API servers besides those that are discovered, as HOST:PORT.
backends: []
# The port for kube-proxy and the node's other clients, or "off".
relayListen: 127.0.0.1:7449

# The proxy on each node. As a static pod it runs wherever it is installed, tolerates every taint, and is node-critical.
proxy:
  # It asks for less where less is left, so that it evicts nothing. It has no limits, which would delay renewals.
  resources:
    requests:
      cpu: 25m
      memory: 32Mi
  podLabels: {}
  podAnnotations: {}
  # error, warn, info or debug, here and below. It is info if empty.
  logLevel: ""

rollout:
  # How many nodes change at once, after the first has succeeded alone.
  turns: 2
  # How many workers may fail, after the first has succeeded, before the rollout stops.
  maxFailed: 3
  # How many seconds an install waits for each of its steps. A slow host needs the room, and a fast one loses nothing.
  installTimeout: 300
  # While a rollout has stopped, new nodes get the last release that worked. Helm finds that in the cluster, but
  # `helm template` and Argo CD cannot, so name its image here.
  fallbackImage: ""
  # A node that goes silent in its turn keeps it for this many seconds.
  turnTimeout: 120
  # How many installer pods an upgrade replaces at once. They only wait for a turn, and change nothing until then. Keep
  # it above the number of nodes that may be dead, since the DaemonSet counts those against it.
  maxUnavailable: 34%

removal:
  # Remove leasegate even from a node on which kube-proxy or another client still uses the relay's port.
  strandCallers: false

# Proxies on the control-plane hosts, which change one at a time. One that is turned off is removed.
controlPlane:
  controllerManager: false
  scheduler: false
  kubelet: false

# Drains an API server when its Node is cordoned, and keeps a lookout. Without it, watches on a server that has lost its
# etcd are deaf about five times as long.
coordinator:
  enabled: true
  replicas: 2
  # Adds the sidecar to new pods that have the label leasegate/inject=true, or whose namespace has. It is not called for
  # any other pod. It needs Kubernetes 1.30 or later.
  injectSidecars: true
  # If empty, requests of 10m and 32Mi, and a limit of 128Mi.
  resources: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podLabels: {}
  podAnnotations: {}
  # If empty, a high class of the chart's own, which preempts nothing.
  priorityClassName: ""
  logLevel: ""

metrics:
  # Serve /metrics on the node's addresses, with no authentication. The PodMonitor turns this on.
  open: false
  # These two need the Prometheus Operator. Give them the labels by which your Prometheus selects such objects.
  podMonitor:
    enabled: false
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
    # Where your operators read docs/runbook.md. Each alert links to its place there.
    runbookUrl: ""
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    namespace: kube-system
    labels:
      grafana_dashboard: "1"

# The chart's pod on each node. `nodes` has its selector and its tolerations.
installer:
  # With no requests and no priority class, the pod displaces no workload.
  resources: {}
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  logLevel: ""
  # On the node's loopback, for the pod's readiness.
  probePort: 7450
