{{ .Files.Get "files/coordinator/readers.yaml" }}
---
{{ .Files.Get "files/node/nodes-rbac.yaml" }}
{{- if .Values.controlPlane.scheduler }}
---
{{ .Files.Get "files/node/scheduler-rbac.yaml" }}
{{- end }}
