# Puts an operator behind leasegate. Set the image, and change `manager` to the operator's container. Then:
#   kubectl -n NAMESPACE patch deployment NAME --patch-file deploy/sidecar/patch.yaml
spec:
  template:
    spec:
      initContainers:
        - name: leasegate
          image: localhost/leasegate:0.2.0
          # A native sidecar: it starts before the operator, and stops after it has given up its Lease.
          restartPolicy: Always
          args:
            - run
            - --in-cluster
            - --state-dir=/var/run/leasegate/state
            - --export-kubeconfig=/var/run/leasegate/kubeconfig
            # In a cluster whose pods have IPv6 first, write [::]:7444.
            - --metrics-listen=0.0.0.0:7444
          ports:
            - name: leasegate
              containerPort: 7444
          # It passes once the kubeconfig is written, whether or not any API server works.
          startupProbe:
            httpGet: {path: /livez, port: 7444}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: 7444}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: leasegate, mountPath: /var/run/leasegate}
      containers:
        - name: manager
          env:
            - {name: KUBECONFIG, value: /var/run/leasegate/kubeconfig}
          volumeMounts:
            - {name: leasegate, mountPath: /var/run/leasegate, readOnly: true}
      volumes:
        - name: leasegate
          emptyDir: {}
