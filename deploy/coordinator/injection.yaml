# What the coordinator needs for `--sidecar-image`. It needs Kubernetes 1.30 or later, for the policy.
#
# The coordinator fills in its own webhooks. With this policy it chooses only the CA bundle and the path, and cannot have
# them sent any pod that nobody has labelled.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: leasegate-injector
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [mutatingwebhookconfigurations]
        resourceNames: [leasegate-coordinator]
  matchConditions:
    - name: by-the-coordinator
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:leasegate-coordinator'
  variables:
    - name: webhooks
      expression: "has(object.webhooks) ? object.webhooks : []"
  validations:
    - message: the injector has two webhooks, which are sent only new pods
      expression: >-
        size(variables.webhooks) <= 2 && variables.webhooks.all(hook, has(hook.rules) && hook.rules.all(rule,
        rule.apiGroups == [''] && rule.resources == ['pods'] && rule.operations == ['CREATE']))
    - message: the injector is sent only pods that have the label leasegate/inject=true, or whose namespace has
      expression: >-
        variables.webhooks.all(hook, has(hook.objectSelector.matchExpressions) && (
        hook.objectSelector.matchExpressions.exists(it,
        it.key == 'leasegate/inject' && it.operator == 'In' && it.values == ['true']) ||
        hook.objectSelector.matchExpressions.exists(it,
        it.key == 'leasegate/inject' && it.operator == 'NotIn' && it.values == ['false']) &&
        has(hook.namespaceSelector.matchExpressions) && hook.namespaceSelector.matchExpressions.exists(it,
        it.key == 'leasegate/inject' && it.operator == 'In' && it.values == ['true'])))
    - message: the injector is sent none of leasegate's own pods
      expression: >-
        variables.webhooks.all(hook, has(hook.objectSelector.matchExpressions) &&
        hook.objectSelector.matchExpressions.exists(it, it.key == 'app.kubernetes.io/name' && it.operator == 'NotIn' &&
        ['leasegate', 'leasegate-coordinator', 'leasegate-drill', 'leasegate-installer'].all(name, name in it.values)))
    - message: the injector is behind the coordinator's own Service
      expression: >-
        variables.webhooks.all(hook, !has(hook.clientConfig.url) && hook.clientConfig.service.name ==
        'leasegate-coordinator' && hook.clientConfig.service.namespace == 'kube-system' && hook.clientConfig.service.port == 443)
    - message: the injector is passed over when it fails, and after 2 s
      expression: variables.webhooks.all(hook, hook.failurePolicy == 'Ignore' && hook.timeoutSeconds <= 2)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: leasegate-injector
spec:
  policyName: leasegate-injector
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: leasegate-coordinator
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: leasegate-injector
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [leasegate-coordinator]
    verbs: [get, patch]
  # So that the sidecar never makes these refuse a pod.
  - apiGroups: [""]
    resources: [limitranges, resourcequotas]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: leasegate-injector
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: leasegate-injector
subjects:
  - kind: ServiceAccount
    name: leasegate-coordinator
    namespace: kube-system
