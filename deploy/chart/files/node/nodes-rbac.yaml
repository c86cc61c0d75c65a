# Lets every node's proxy find the API servers in the EndpointSlices. Without this a node reads the Endpoints, an API
# that is deprecated, so its right to them may go.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: leasegate-nodes
  namespace: default
rules:
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: leasegate-nodes
  namespace: default
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: leasegate-nodes
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
