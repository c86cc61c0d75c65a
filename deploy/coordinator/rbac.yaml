apiVersion: v1
kind: ServiceAccount
metadata:
  name: leasegate-coordinator
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: leasegate-coordinator
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [leasegate-coordinator]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: leasegate-coordinator
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: leasegate-coordinator
subjects:
  - kind: ServiceAccount
    name: leasegate-coordinator
    namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: leasegate-coordinator
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [leasegate-drains]
    verbs: [get, create, patch]
  # The lookout writes this Lease, and reads it from each API server. Without this rule there is no lookout.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [leasegate-lookout]
    verbs: [get, create, patch]
  # The lookout lists by this name, which no object has, to see whether each server's caches keep up.
  - apiGroups: [""]
    resources: [pods, services]
    resourceNames: [leasegate-lookout]
    verbs: [list]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [leasegate-lookout]
    verbs: [list]
  # An Event for each drain.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # No `create`: whoever may create a Secret here can obtain any service account's token.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [leasegate-coordinator]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: leasegate-coordinator
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: leasegate-coordinator
subjects:
  - kind: ServiceAccount
    name: leasegate-coordinator
    namespace: kube-system
---
# Finding the API servers, so that it outlives the one that is being replaced.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: leasegate-coordinator
  namespace: default
rules:
  - apiGroups: [""]
    resources: [endpoints]
    resourceNames: [kubernetes]
    verbs: [get]
  # The Events about a Node are in this namespace.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: leasegate-coordinator
  namespace: default
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: leasegate-coordinator
subjects:
  - kind: ServiceAccount
    name: leasegate-coordinator
    namespace: kube-system
