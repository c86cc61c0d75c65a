{{- define "leasegate.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end -}}
{{- end -}}

{{/* What a node's install depends on, given a list of the root context and the clients to protect. */}}
{{- define "leasegate.release" -}}
{{- $root := first . -}}
{{- $values := $root.Values -}}
{{- $order := dict "strandCallers" $values.removal.strandCallers -}}
{{- with last . -}}
  {{- $proxy := $values.proxy | default dict -}}
  {{- $options := dict "labels" ($proxy.podLabels | default dict) "annotations" ($proxy.podAnnotations | default dict) -}}
  {{- $_ := set $options "requests" (($proxy.resources | default dict).requests | default dict) -}}
  {{- with $proxy.logLevel }}{{ $_ := set $options "log" (include "leasegate.logFilter" .) }}{{ end -}}
  {{- $_ := set $order "proxy" $options -}}
  {{- $_ := set $order "clients" . -}}
  {{- $_ := set $order "systemd" (eq $values.runAs "unit") -}}
  {{- $_ := set $order "settings" ($values.settings | default dict) -}}
  {{- $_ := set $order "backends" ($values.backends | default list) -}}
  {{- $_ := set $order "relayListen" ($values.relayListen | default "off") -}}
  {{- $_ := set $order "openMetrics" (or $values.metrics.open $values.metrics.podMonitor.enabled) -}}
{{- end -}}
{{- dict "image" (include "leasegate.image" $root) "order" $order | toJson -}}
{{- end -}}

{{- define "leasegate.hash" -}}
{{ toJson . | sha256sum | trunc 16 }}
{{- end -}}

{{/* The libraries' own debug lines are of no use to an operator. */}}
{{- define "leasegate.logFilter" -}}
{{ if eq . "error" }}error{{ else }}warn,leasegate={{ . }}{{ end }}
{{- end -}}

{{/* The workers' last release that worked, given a list of the root context and the new one. It may be empty. */}}
{{- define "leasegate.fallback" -}}
{{- $root := first . -}}
{{- $new := last . -}}
{{- $live := dict -}}
{{- range list "installer" "fallback" -}}
  {{- $set := lookup "apps/v1" "DaemonSet" "kube-system" (printf "leasegate-%s" .) -}}
  {{- $_ := set $live . (dig "metadata" "annotations" "leasegate/release" "{}" $set | fromJson) -}}
{{- end -}}
{{- $lease := lookup "coordination.k8s.io/v1" "Lease" "kube-system" "leasegate-installer-rollout" -}}
{{- $hash := include "leasegate.hash" $live.installer -}}
{{- $worked := eq $hash (dig "metadata" "annotations" "leasegate/good-release" "" $lease) -}}
{{- if $root.Values.rollout.fallbackImage -}}
  {{- dict "image" $root.Values.rollout.fallbackImage "order" $new.order | toJson -}}
{{- else if and $worked (ne $hash (include "leasegate.hash" $new)) -}}
  {{- toJson $live.installer -}}
{{- else -}}
  {{- toJson $live.fallback -}}
{{- end -}}
{{- end -}}

{{/*
The DaemonSets, by name: which nodes each runs on, and what it does there. All four exist whatever the values, so that
a tool which does not prune leaves none behind that still acts.
*/}}
{{- define "leasegate.rollouts" -}}
{{- $linux := dict "key" "kubernetes.io/os" "operator" "In" "values" (list "linux") -}}
{{- $kept := dict "key" "leasegate/enabled" "operator" "NotIn" "values" (list "false") -}}
{{- $nowhere := list (list (dict "key" "leasegate/no-node-has-this" "operator" "Exists")) -}}
{{- $all := list (dict "operator" "Exists") -}}
{{- $turns := .Values.rollout.turns -}}
{{- $installed := eq .Values.state "installed" -}}

{{- $clients := list -}}
{{- range $value, $client := dict "controllerManager" "controller-manager" "scheduler" "scheduler" "kubelet" "kubelet" -}}
  {{- if get $.Values.controlPlane $value }}{{ $clients = append $clients $client }}{{ end -}}
{{- end -}}
{{- $worker := concat (list $linux $kept) (.Values.nodes.matchExpressions | default list) -}}
{{- range $key, $value := .Values.nodes.selector -}}
  {{- $worker = append $worker (dict "key" $key "operator" "In" "values" (list (toString $value))) -}}
{{- end -}}
{{- $hosts := list -}}
{{- range list "node-role.kubernetes.io/control-plane" "node.kubernetes.io/microk8s-controlplane" -}}
  {{- $worker = append $worker (dict "key" . "operator" "DoesNotExist") -}}
  {{- $host := list $linux $kept (dict "key" . "operator" "Exists") -}}
  {{- /* With nothing to install, it goes only where there is something to remove. */ -}}
  {{- if not $clients }}{{ $host = append $host (dict "key" "leasegate/installed" "operator" "Exists") }}{{ end -}}
  {{- $hosts = append $hosts $host -}}
{{- end -}}

{{- $release := include "leasegate.release" (list . (list "kubelet")) | fromJson -}}
{{- $workers := dict "component" "workers" "release" $release "turns" $turns "tolerations" .Values.nodes.tolerations -}}
{{- $_ := set $workers "nodes" (ternary (list $worker) $nowhere $installed) -}}

{{- $earlier := include "leasegate.fallback" (list . $release) | fromJson -}}
{{- $fallback := dict "component" "fallback" "release" ($earlier | default $release) "turns" $turns "tolerations" .Values.nodes.tolerations -}}
{{- $new := append $worker (dict "key" "leasegate/installed" "operator" "DoesNotExist") -}}
{{- $_ := set $fallback "nodes" (ternary (list $new) $nowhere (and $installed (not (empty $earlier)))) -}}
{{- $_ := set $fallback "standsInFor" (printf "leasegate-installer/%s" (include "leasegate.hash" $release)) -}}
{{- $_ := set $fallback "isRecorded" (not (empty $earlier)) -}}
{{- $_ := set $workers "isRecorded" true -}}

{{- $controlPlane := dict "component" "control-plane" "turns" 1 "tolerations" $all "nodes" (ternary $hosts $nowhere $installed) -}}
{{- $_ := set $controlPlane "release" (include "leasegate.release" (list . $clients) | fromJson) -}}

{{- $remover := dict "component" "remover" "turns" $turns "tolerations" $all "release" (include "leasegate.release" (list . list) | fromJson) -}}
{{- $_ := set $remover.release.order "removeAll" true -}}
{{- $unwanted := list $linux (dict "key" "leasegate/enabled" "operator" "In" "values" (list "false")) -}}
{{- $_ := set $remover "nodes" (list (ternary $unwanted (list $linux) $installed)) -}}

{{- dict "leasegate-installer" $workers "leasegate-fallback" $fallback "leasegate-control-plane" $controlPlane "leasegate-remover" $remover | toJson -}}
{{- end -}}

{{/* Given a list of a rollout's name and its number of turns. */}}
{{- define "leasegate.leases" -}}
{{- $name := first . -}}
{{- $leases := list (printf "%s-rollout" $name) -}}
{{- range until (int (last .)) }}{{ $leases = append $leases (printf "%s-turn-%d" $name .) }}{{ end -}}
{{- toJson $leases -}}
{{- end -}}
