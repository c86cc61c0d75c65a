{{- if and .Values.coordinator.enabled (eq .Values.state "installed") }}
{{- $values := .Values.coordinator }}
{{ .Files.Get "files/coordinator/rbac.yaml" }}
{{- $hasPolicies := semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- if $hasPolicies }}
---
{{ .Files.Get "files/coordinator/policy.yaml" }}
{{- end }}
{{- /* With no policy to confine it, the right to write a mutating webhook is the right to change any object. */}}
{{- $injects := and $hasPolicies (dig "injectSidecars" true $values) }}
{{- if $injects }}
---
{{ .Files.Get "files/coordinator/injection.yaml" }}
{{- end }}
{{- /* `leasegate drain` or an earlier coordinator may have made these. Helm would refuse them, and they work as they are. */}}
{{- range .Files.Get "files/coordinator/state.yaml" | replace "\r" "" | splitList "\n---\n" }}
{{- $object := fromYaml . }}
{{- $live := lookup $object.apiVersion $object.kind ($object.metadata.namespace | default "") $object.metadata.name }}
{{- if or (not $live) (eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $live) $.Release.Name) }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
{{- range .Files.Get "files/coordinator/deployment.yaml" | replace "\r" "" | splitList "\n---\n" }}
{{- $object := fromYaml . }}
{{- if eq $object.kind "Deployment" }}
{{- $metadata := $object.spec.template.metadata }}
{{- $pod := $object.spec.template.spec }}
{{- $container := first $pod.containers }}
{{- $_ := set $object.spec "replicas" (int $values.replicas) }}
{{- $_ := merge $metadata.labels ($values.podLabels | default dict) }}
{{- with $values.podAnnotations }}{{ $_ := set $metadata "annotations" . }}{{ end }}
{{- $_ := merge $pod.nodeSelector ($values.nodeSelector | default dict) }}
{{- range $key := list "tolerations" "affinity" "priorityClassName" }}
{{- with get $values $key }}{{ $_ := set $pod $key . }}{{ end }}
{{- end }}
{{- range $.Values.image.pullSecrets }}
{{- $_ := set $pod "imagePullSecrets" (append ($pod.imagePullSecrets | default list) (dict "name" .)) }}
{{- end }}
{{- $_ := set $container "image" (include "leasegate.image" $) }}
{{- $_ := set $container "imagePullPolicy" $.Values.image.pullPolicy }}
{{- if $injects }}
{{- $args := append $container.args (printf "--sidecar-image=%s" $container.image) }}
{{- range $.Values.image.pullSecrets }}{{ $args = append $args (printf "--sidecar-pull-secret=%s" .) }}{{ end }}
{{- $_ := set $container "args" $args }}
{{- end }}
{{- with $values.resources }}{{ $_ := set $container "resources" . }}{{ end }}
{{- with $values.logLevel }}
{{- $_ := set $container "env" (list (dict "name" "LEASEGATE_LOG" "value" (include "leasegate.logFilter" .))) }}
{{- end }}
{{- end }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
