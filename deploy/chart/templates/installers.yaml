{{- /* In kube-system whatever the release's namespace: whoever may exec into these pods is root on the nodes. */ -}}
{{- $metrics := or .Values.metrics.open .Values.metrics.podMonitor.enabled }}
{{- range $name, $rollout := include "leasegate.rollouts" . | fromJson }}
{{- $labels := dict "app.kubernetes.io/name" "leasegate-installer" "app.kubernetes.io/component" .component | toJson }}
{{- $order := dict "strandCallers" $.Values.removal.strandCallers }}
{{- if .clients }}
{{- $_ := set $order "clients" .clients }}
{{- $_ := set $order "systemd" (eq $.Values.runAs "unit") }}
{{- $_ := set $order "settings" ($.Values.settings | default dict) }}
{{- $_ := set $order "backends" ($.Values.backends | default list) }}
{{- $_ := set $order "relayListen" ($.Values.relayListen | default "off") }}
{{- $_ := set $order "openMetrics" $metrics }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: kube-system
  labels: {{ $labels }}
spec:
  selector:
    matchLabels: {{ $labels }}
  # A kubelet that has just restarted can call a pod ready before it has probed it.
  minReadySeconds: 5
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ $.Values.rollout.maxUnavailable }}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      serviceAccountName: leasegate-installer
      # It needs no network agent, and systemd answers only callers whose process it can see.
      hostNetwork: true
      hostPID: true
      dnsPolicy: Default
      enableServiceLinks: false
      terminationGracePeriodSeconds: 5
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: {{- toYaml .nodes | nindent 18 }}
      tolerations: {{- toYaml (.tolerations | default list) | nindent 8 }}
      {{- with $.Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: installer
          image: {{ include "leasegate.image" $ | quote }}
          command: [/leasegate]
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args:
            - installer
            - --root=/host
            - --rollout={{ $name }}
            - --turns={{ int .turns }}
            - --turn-timeout={{ int $.Values.rollout.turnTimeout }}
            - --probe-listen=127.0.0.1:{{ int $.Values.installer.probePort }}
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
            # For the host's systemctl.
            - {name: PATH, value: "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
            - {name: SYSTEMD_IGNORE_CHROOT, value: "1"}
          {{- if and $metrics .clients }}
          # The proxies serve these, on the network that this pod shares.
          ports:
            {{- range .clients }}
            - name: {{ get (dict "kubelet" "metrics" "controller-manager" "metrics-manager" "scheduler" "metrics-sched") . }}
              containerPort: {{ get (dict "kubelet" 7444 "controller-manager" 7446 "scheduler" 7448) . }}
            {{- end }}
          {{- end }}
          # Ready means that the node is protected, or for the remover that nothing is left on it.
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: {{ int $.Values.installer.probePort }}, path: /livez}
            periodSeconds: 10
            timeoutSeconds: 5
          resources: {{- toYaml ($.Values.installer.resources | default dict) | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          volumeMounts:
            # Without propagation, this pod would keep other pods' volumes mounted after they have gone.
            - {name: host, mountPath: /host, mountPropagation: HostToContainer}
      volumes:
        - {name: host, hostPath: {path: /, type: Directory}}
{{- end }}
