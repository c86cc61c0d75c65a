# The chart under Argo CD. Name the repository that holds your copy of it, and your image.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: leasegate
  namespace: argocd
spec:
  project: default
  destination:
    server: https://kubernetes.default.svc
    namespace: kube-system
  source:
    repoURL: https://git.example/platform.git
    path: leasegate/deploy/chart
    targetRevision: main
    helm:
      valuesObject:
        # To take leasegate off the nodes, set this to `removed`, wait for leasegate-remover, and only then delete the
        # Application. Deleting it, or pruning, changes no node.
        state: installed
        image:
          repository: registry.example/leasegate
        rollout:
          # In the commit that changes the image, put the one before here.
          fallbackImage: ""
  syncPolicy:
    automated:
      prune: true
      selfHeal: true
    syncOptions: [RespectIgnoreDifferences=true]
  # The installers and the coordinator write these.
  ignoreDifferences:
    - {group: coordination.k8s.io, kind: Lease, jsonPointers: [/spec, /metadata/annotations]}
    - {kind: ConfigMap, name: leasegate-drains, jsonPointers: [/data]}
    - {kind: Secret, name: leasegate-coordinator, jsonPointers: [/data]}
    - {group: admissionregistration.k8s.io, kind: ValidatingWebhookConfiguration, jsonPointers: [/webhooks]}
