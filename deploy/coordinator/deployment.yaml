# As high as a class of one's own can be. Unlike the system's classes, it takes no workload's place.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: leasegate-coordinator
value: 1000000000
preemptionPolicy: Never
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: leasegate-coordinator
  namespace: kube-system
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: leasegate-coordinator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: leasegate-coordinator
    spec:
      serviceAccountName: leasegate-coordinator
      priorityClassName: leasegate-coordinator
      nodeSelector:
        kubernetes.io/os: linux
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: leasegate-coordinator
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: coordinator
          image: leasegate
          # Both address families, whichever the pod has. The delay keeps it answering until the Service has dropped it.
          args: [coordinator, "--listen=[::]:9443", "--metrics-listen=[::]:9444", "--shutdown-delay=5s"]
          ports:
            - name: webhook
              containerPort: 9443
            - name: metrics-coord
              containerPort: 9444
          # Takes a hung replica out of the Service. There is no liveness probe: it would also kill a replica that
          # only waits for an API server.
          readinessProbe:
            httpGet:
              scheme: HTTPS
              port: webhook
              path: /healthz
            periodSeconds: 3
            timeoutSeconds: 2
            failureThreshold: 2
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
            limits:
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
---
apiVersion: v1
kind: Service
metadata:
  name: leasegate-coordinator
  namespace: kube-system
spec:
  selector:
    app.kubernetes.io/name: leasegate-coordinator
  ports:
    - name: webhook
      port: 443
      targetPort: webhook
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: leasegate-coordinator
  namespace: kube-system
spec:
  maxUnavailable: 1
  # A broken coordinator must not hold up the draining of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: leasegate-coordinator
