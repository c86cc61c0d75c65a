{{- if and .Values.coordinator.enabled (eq .Values.state "installed") }}
{{ .Files.Get "files/coordinator/rbac.yaml" }}
---
{{ .Files.Get "files/coordinator/state.yaml" }}
{{- range .Files.Get "files/coordinator/deployment.yaml" | replace "\r" "" | splitList "\n---\n" }}
{{- $object := fromYaml . }}
{{- if eq $object.kind "Deployment" }}
{{- $pod := $object.spec.template.spec }}
{{- $_ := set $object.spec "replicas" (int $.Values.coordinator.replicas) }}
{{- $_ := set (first $pod.containers) "image" (include "leasegate.image" $) }}
{{- $_ := set (first $pod.containers) "imagePullPolicy" $.Values.image.pullPolicy }}
{{- range $.Values.image.pullSecrets }}
{{- $_ := set $pod "imagePullSecrets" (append ($pod.imagePullSecrets | default list) (dict "name" .)) }}
{{- end }}
{{- end }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
