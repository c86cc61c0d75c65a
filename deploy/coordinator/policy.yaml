# The coordinator may patch its own webhook. Without this policy it could have the webhook sent any write, or block one.
# With it, it chooses only the CA bundle and the path. It needs Kubernetes 1.30 or later.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: leasegate-coordinator
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [validatingwebhookconfigurations]
        resourceNames: [leasegate-coordinator]
  matchConditions:
    - name: by-the-coordinator
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:leasegate-coordinator'
  variables:
    - name: webhooks
      expression: "has(object.webhooks) ? object.webhooks : []"
  validations:
    - message: the coordinator has one webhook, which is sent only updates of Nodes
      expression: >-
        size(variables.webhooks) <= 1 && variables.webhooks.all(hook, has(hook.rules) && hook.rules.all(rule,
        rule.apiGroups == [''] && rule.resources == ['nodes'] && rule.operations == ['UPDATE']))
    - message: the coordinator's webhook is sent only the cordons and uncordons of control-plane hosts
      expression: >-
        variables.webhooks.all(hook, has(hook.matchConditions) && hook.matchConditions.map(it, it.expression) == [
        "has(object.metadata.labels) && ('node-role.kubernetes.io/control-plane' in object.metadata.labels ||
        'node.kubernetes.io/microk8s-controlplane' in object.metadata.labels)",
        "(has(object.spec) && has(object.spec.unschedulable) && object.spec.unschedulable) !=
        (has(oldObject.spec) && has(oldObject.spec.unschedulable) && oldObject.spec.unschedulable)"])
    - message: the coordinator's webhook is behind its own Service
      expression: >-
        variables.webhooks.all(hook, !has(hook.clientConfig.url) && hook.clientConfig.service.name ==
        'leasegate-coordinator' && hook.clientConfig.service.namespace == 'kube-system' && hook.clientConfig.service.port == 443)
    - message: the coordinator's webhook is passed over when it fails, and after 5 s
      expression: variables.webhooks.all(hook, hook.failurePolicy == 'Ignore' && hook.timeoutSeconds <= 5)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: leasegate-coordinator
spec:
  policyName: leasegate-coordinator
  validationActions: [Deny]
