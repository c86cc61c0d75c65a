{{- define "leasegate.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end -}}
{{- end -}}

{{/* The DaemonSets, by name: which nodes each runs on, whom it protects there, and how many at once. */}}
{{- define "leasegate.rollouts" -}}
{{- $linux := dict "key" "kubernetes.io/os" "operator" "In" "values" (list "linux") -}}
{{- $kept := dict "key" "leasegate/enabled" "operator" "NotIn" "values" (list "false") -}}
{{- $role := "node-role.kubernetes.io/control-plane" -}}
{{- $all := list (dict "operator" "Exists") -}}
{{- $turns := .Values.rollout.turns -}}
{{- $removed := list $linux -}}
{{- $rollouts := dict -}}
{{- if eq .Values.state "installed" -}}
  {{- $removed = append $removed (dict "key" "leasegate/enabled" "operator" "In" "values" (list "false")) -}}
  {{- $workers := concat (list $linux $kept (dict "key" $role "operator" "DoesNotExist")) .Values.nodes.matchExpressions -}}
  {{- range $key, $value := .Values.nodes.selector -}}
    {{- $workers = append $workers (dict "key" $key "operator" "In" "values" (list (toString $value))) -}}
  {{- end -}}
  {{- $_ := set $rollouts "leasegate-installer" (dict "component" "workers" "nodes" $workers "clients" (list "kubelet") "turns" $turns "tolerations" .Values.nodes.tolerations) -}}
  {{- $clients := list -}}
  {{- range $value, $client := dict "controllerManager" "controller-manager" "scheduler" "scheduler" "kubelet" "kubelet" -}}
    {{- if get $.Values.controlPlane $value }}{{ $clients = append $clients $client }}{{ end -}}
  {{- end -}}
  {{- if $clients -}}
    {{- $hosts := list $linux $kept (dict "key" $role "operator" "Exists") -}}
    {{- $_ := set $rollouts "leasegate-control-plane" (dict "component" "control-plane" "nodes" $hosts "clients" $clients "turns" 1 "tolerations" $all) -}}
  {{- end -}}
{{- end -}}
{{- $_ := set $rollouts "leasegate-remover" (dict "component" "remover" "nodes" $removed "clients" list "turns" $turns "tolerations" $all) -}}
{{- toJson $rollouts -}}
{{- end -}}

{{/* Given a list of a rollout's name and its number of turns. */}}
{{- define "leasegate.leases" -}}
{{- $name := first . -}}
{{- $leases := list (printf "%s-rollout" $name) -}}
{{- range until (int (last .)) }}{{ $leases = append $leases (printf "%s-turn-%d" $name .) }}{{ end -}}
{{- toJson $leases -}}
{{- end -}}
