# The coordinator fills these in, and applying them again leaves its content alone.
apiVersion: v1
kind: ConfigMap
metadata:
  name: leasegate-drains
  namespace: kube-system
---
apiVersion: v1
kind: Secret
metadata:
  name: leasegate-coordinator
  namespace: kube-system
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: leasegate-lookout
  namespace: kube-system
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: leasegate-coordinator
