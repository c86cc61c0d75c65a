{{- /* A removal may have stopped. Helm cannot know, and would uninstall the chart without a word. */ -}}
{{- if eq .Values.state "removed" }}
apiVersion: v1
kind: Pod
metadata:
  # Helm's error has only this name to go by.
  name: leasegate-may-still-be-on-the-nodes
  namespace: kube-system
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  serviceAccountName: leasegate-removal-check
  restartPolicy: Never
  hostNetwork: true
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
  {{- with .Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  containers:
    - name: check
      image: {{ include "leasegate.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args: [removal-check]
      resources: {{ .Values.installer.resources | default dict | toJson }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: leasegate-removal-check
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: leasegate-removal-check
  namespace: kube-system
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [leasegate-remover]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: leasegate-removal-check
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: leasegate-removal-check
subjects:
  - kind: ServiceAccount
    name: leasegate-removal-check
    namespace: kube-system
{{- end }}
