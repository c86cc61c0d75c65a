# kubectl apply -k deploy/coordinator
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - readers.yaml
  - rbac.yaml
  - state.yaml
  - deployment.yaml
labels:
  - pairs:
      app.kubernetes.io/part-of: leasegate
# Push the archive that `leasegate image` writes to a registry of yours, and name it here.
images:
  - name: leasegate
    newName: localhost/leasegate
    newTag: 0.2.0
