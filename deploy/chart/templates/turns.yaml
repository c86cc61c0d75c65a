{{- $all := list }}
{{- range $name, $rollout := include "leasegate.rollouts" . | fromJson }}
{{- range include "leasegate.leases" (list $name .turns) | fromJsonArray }}
{{- $all = append $all . }}
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: {{ . }}
  namespace: kube-system
  labels:
    app.kubernetes.io/name: leasegate-installer
{{- end }}
{{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: leasegate-installer
  namespace: kube-system
---
# All that the installers may do.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: leasegate-installer
  namespace: kube-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: {{- toYaml $all | nindent 6 }}
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: leasegate-installer
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: leasegate-installer
subjects:
  - kind: ServiceAccount
    name: leasegate-installer
    namespace: kube-system
