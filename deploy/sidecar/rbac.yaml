# Lets a sidecar find the API servers and read drains. Put the operator's service account in both bindings.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: leasegate-discovery
  namespace: default
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: leasegate-discovery
  namespace: default
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: leasegate-discovery
subjects:
  - {kind: ServiceAccount, name: operator, namespace: default}
---
# The Role is in deploy/coordinator/readers.yaml. Without it, this binding grants nothing.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: leasegate-drains-sidecars
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: leasegate-drains-reader
subjects:
  - {kind: ServiceAccount, name: operator, namespace: default}
