{{- /* In kube-system whatever the release's namespace: whoever may change these DaemonSets is root on the nodes. */ -}}
{{- /* `helm upgrade --reuse-values` brings no default for a value that is new, so those have one here too. */ -}}
{{- $installer := .Values.installer }}
{{- range $name, $rollout := include "leasegate.rollouts" . | fromJson }}
{{- $labels := dict "app.kubernetes.io/name" "leasegate-installer" "app.kubernetes.io/component" .component }}
{{- $order := .release.order }}
{{- $flags := list (printf "--rollout=%s" $name) (printf "--release=%s" (include "leasegate.hash" .release)) }}
{{- $flags = append $flags (printf "--turns=%d" (int .turns)) }}
{{- $flags = append $flags (printf "--max-failed=%d" (dig "maxFailed" 3 $.Values.rollout | int)) }}
{{- $flags = append $flags (printf "--turn-timeout=%d" (int $.Values.rollout.turnTimeout)) }}
{{- $flags = append $flags (printf "--install-timeout=%d" (dig "installTimeout" 300 $.Values.rollout | int)) }}
{{- $flags = append $flags (printf "--log=%s" (include "leasegate.logFilter" ($installer.logLevel | default "info"))) }}
{{- with .standsInFor }}
{{- $flags = append $flags (printf "--fallback-for=%s" .) }}
{{- else }}
{{- $flags = append $flags (printf "--probe-listen=127.0.0.1:%d" (int $installer.probePort)) }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: kube-system
  labels: {{ toJson $labels }}
  {{- if .isRecorded }}
  annotations:
    # The next upgrade reads this, to give new nodes the last release that worked.
    leasegate/release: {{ toJson .release | quote }}
  {{- end }}
spec:
  selector:
    matchLabels: {{ toJson $labels }}
  # A kubelet that has just restarted can call a pod ready before it has probed it.
  minReadySeconds: 5
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ if .standsInFor }}100%{{ else }}{{ $.Values.rollout.maxUnavailable }}{{ end }}
  template:
    metadata:
      labels: {{ merge (dict) $labels ($installer.podLabels | default dict) | toJson }}
      {{- with $installer.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: leasegate-installer
      automountServiceAccountToken: false
      # It needs no network agent, and the proxies' metrics are on the node's loopback.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      terminationGracePeriodSeconds: 5
      {{- with $installer.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              {{- range .nodes }}
              - matchExpressions: {{- toYaml . | nindent 18 }}
              {{- end }}
      tolerations: {{- toYaml (.tolerations | default list) | nindent 8 }}
      {{- with $.Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      # `inspect` compares the node with the values, `wait` waits for a turn, and `change` has the host do the work. Only
      # the first and the third have any privilege, and on a node that needs no change they end at once.
      initContainers:
        {{- range $step := list "inspect" "wait" "change" "stay" }}
        {{- $isPrivileged := has $step (list "inspect" "change") }}
        {{- if eq $step "stay" }}
      containers:
        {{- end }}
        - name: {{ if eq $step "stay" }}installer{{ else }}{{ $step }}{{ end }}
          image: {{ quote $rollout.release.image }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: [/leasegate]
          args: {{ concat (list "installer" $step) $flags | toJson }}
          env:
            # In the pod's template, so that a change rolls, and a pod of the revision before keeps its own.
            - name: LEASEGATE_ORDER
              value: {{ toJson $order | replace "$" "$$" | quote }}
            - name: LEASEGATE_REVISION
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['controller-revision-hash']"}}
            - name: LEASEGATE_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: LEASEGATE_HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            {{- if $isPrivileged }}
            # For the host's systemctl. Its private socket would need the host's process IDs, so it uses D-Bus.
            - {name: PATH, value: "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
            - {name: SYSTEMCTL_FORCE_BUS, value: "1"}
            - {name: SYSTEMD_IGNORE_CHROOT, value: "1"}
            - {name: SYSTEMD_IN_CHROOT, value: "0"}
            {{- end }}
          resources: {{- toYaml ($installer.resources | default dict) | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            readOnlyRootFilesystem: true
            {{- if $isPrivileged }}
            privileged: true
            runAsUser: 0
            {{- else }}
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
            {{- end }}
          volumeMounts:
            - {name: shared, mountPath: /shared, readOnly: {{ not $isPrivileged }}}
            {{- if ne $step "stay" }}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            {{- end }}
            {{- if $isPrivileged }}
            # Without propagation, this would keep other pods' volumes mounted after they have gone.
            - {name: host, mountPath: /host, mountPropagation: HostToContainer}
            {{- else }}
            # For `leasegate report --fleet`.
            {{- range $order.clients }}
            - name: journal-{{ . }}
              mountPath: /host/var/lib/leasegate{{ if ne . "kubelet" }}-{{ . }}{{ end }}/journal
              readOnly: true
            {{- end }}
            {{- end }}
        {{- end }}
          {{- if not .standsInFor }}
          {{- if and $order.openMetrics $order.clients }}
          # The proxies serve these, on the network that this pod shares.
          ports:
            {{- range $order.clients }}
            - name: {{ get (dict "kubelet" "metrics" "controller-manager" "metrics-manager" "scheduler" "metrics-sched") . }}
              containerPort: {{ get (dict "kubelet" 7444 "controller-manager" 7446 "scheduler" 7448) . }}
            {{- end }}
          {{- end }}
          # Ready means that the node is protected, or for the remover that nothing is left on it.
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: {{ int $installer.probePort }}, path: /ready/{{ $name }}}
            periodSeconds: 10
            timeoutSeconds: 5
          {{- end }}
      volumes:
        - {name: shared, emptyDir: {}}
        - {name: host, hostPath: {path: /, type: Directory}}
        {{- range $order.clients }}
        # A link, which `inspect` makes.
        - {name: journal-{{ . }}, hostPath: {path: /run/leasegate/chart-journal-{{ . }} }}
        {{- end }}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
              - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
{{- end }}
