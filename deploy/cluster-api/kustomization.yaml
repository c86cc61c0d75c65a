# Puts each new Cluster API worker behind leasegate once it has joined. List this directory under `components:` in the
# kustomization that holds your own KubeadmConfigTemplate, which may be v1beta1 or v1beta2.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: install.json
    target: {group: bootstrap.cluster.x-k8s.io, kind: KubeadmConfigTemplate}
