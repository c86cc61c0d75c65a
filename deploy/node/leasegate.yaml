# Written by `leasegate install`, which overwrites it. `leasegate uninstall` removes it.
apiVersion: v1
kind: Pod
metadata:
  name: leasegate
  namespace: kube-system
  labels:
    app.kubernetes.io/name: leasegate
    app.kubernetes.io/component: kubelet
  annotations:
    leasegate/inputs: "INPUTS"
spec:
  hostNetwork: true
  dnsPolicy: Default
  enableServiceLinks: false
  priorityClassName: system-node-critical
  # The kubelet needs the number too: it cannot look up the class before the proxy is up.
  priority: 2000001000
  terminationGracePeriodSeconds: 12
  containers:
    - name: leasegate
      image: localhost/leasegate/kubelet:0.2.0-BINARY
      imagePullPolicy: Never
      args:
        - "run"
        - "--kubeconfig=/etc/kubernetes/kubelet.conf"
        - "--state-dir=/var/lib/leasegate"
        - "--listen=127.0.0.1:7443"
        - "--metrics-listen=127.0.0.1:7444"
        - "--relay-listen=127.0.0.1:7449"
        - "--guarded"
      # No limits: a throttled or killed proxy delays renewals.
      resources:
        requests: {cpu: 25m, memory: 32Mi}
      # A request through the proxy's own listener. It asks no API server, so an outage restarts nothing. The watchdog
      # ends a hang within seconds, so this is only for when that is gone, and waits out a busy node.
      livenessProbe:
        httpGet: {host: "127.0.0.1", port: 7444, path: /livez}
        periodSeconds: 30
        timeoutSeconds: 20
        failureThreshold: 3
        # One that hangs has nothing to finish.
        terminationGracePeriodSeconds: 1
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext:
        # Only root may read the client's key.
        runAsUser: 0
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: state, mountPath: "/var/lib/leasegate", readOnly: false}
        - {name: kubeconfig, mountPath: "/var/lib/leasegate/kubeconfig", readOnly: true}
        - {name: serving, mountPath: "/var/lib/leasegate/serving.pem", readOnly: true}
        - {name: input-0, mountPath: "/etc/kubernetes", readOnly: true}
        - {name: input-1, mountPath: "/var/lib/kubelet/pki", readOnly: true}
  volumes:
    - {name: state, hostPath: {path: "/var/lib/leasegate", type: Directory}}
    - {name: kubeconfig, hostPath: {path: "/var/lib/leasegate/kubeconfig", type: File}}
    - {name: serving, hostPath: {path: "/var/lib/leasegate/serving.pem", type: File}}
    - {name: input-0, hostPath: {path: "/etc/kubernetes", type: DirectoryOrCreate}}
    - {name: input-1, hostPath: {path: "/var/lib/kubelet/pki", type: DirectoryOrCreate}}
