//! Which pods get the sidecar, and that the API server admits them as it would have without it.

use serde_json::{Value, json};

use super::{has_sidecar, labelled};
use crate::lab::*;

fn restricted_pod(change: Value) -> Value {
    let context = json!({"runAsNonRoot": true, "allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"}});
    let container =
        json!({"name": "main", "image": BUSYBOX, "securityContext": context, "resources": change["resources"]});
    let mut pod =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": {"containers": [container]}});
    json_patch::merge(
        &mut pod,
        &json!({"metadata": change.get("metadata").unwrap_or(&json!({})), "spec": change.get("spec").unwrap_or(&json!({}))}),
    );
    pod
}

/// The pod as it would be stored, and the warnings.
#[track_caller]
fn admit(lab: &Lab, namespace: &str, change: Value) -> (Value, String) {
    let file = lab.file("pod.json", &restricted_pod(change).to_string());
    let line = format!(
        "kubectl --kubeconfig {} -n {namespace} create --dry-run=server -o json -f {file}",
        lab.admin_kubeconfig()
    );
    let output = lab.desk.output(&words(&line));
    let warnings = String::from_utf8(output.stderr).unwrap();
    (serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{warnings}")), warnings)
}

fn reviews(lab: &Lab) -> u64 {
    let metrics = lab.api().get("/metrics").body;
    let counts = metrics.lines().filter(|line| line.starts_with("apiserver_admission_webhook_request_total"));
    counts.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}

#[test]
fn only_labelled_pods_change_they_stay_admissible_and_no_coordinator_keeps_one_out() {
    let cluster = PodNode::start(Layout::of(1));
    let lab = &cluster.lab;
    if !PodNode::has_injector() {
        assert_eq!(lab.kubectl(&words("get mutatingwebhookconfigurations -o name")), "");
        return;
    }
    let with_label = |value: &str| json!({"metadata": {"labels": {"leasegate/inject": value}}});
    cluster.namespace("on", json!({"leasegate/inject": "true", "pod-security.kubernetes.io/enforce": "restricted"}));
    cluster.namespace("off", json!({"leasegate/inject": "false"}));
    cluster.namespace("open", labelled());

    let before = reviews(lab);
    let own = json!({"metadata": {"labels": {"app.kubernetes.io/name": "leasegate-coordinator"}}});
    for (namespace, change) in [("default", json!({})), ("off", json!({})), ("on", with_label("false")), ("on", own)] {
        assert!(!has_sidecar(&admit(lab, namespace, change).0));
    }
    assert_eq!(reviews(lab), before);
    assert!(has_sidecar(&admit(lab, "off", with_label("true")).0));

    let big = json!({"cpu": "500m", "memory": "256Mi"});
    let classes =
        [("BestEffort", json!({})), ("Burstable", json!({"requests": big})), ("Guaranteed", json!({"limits": big}))];
    for (class, resources) in classes {
        let (pod, warnings) = admit(lab, "on", json!({"resources": resources}));
        assert!(has_sidecar(&pod) && pod["status"]["qosClass"] == class && warnings.is_empty(), "{warnings}{pod:#}");
        assert_eq!(admit(lab, "on", json!({"spec": pod["spec"]})).0["spec"], pod["spec"], "the second time changed it");
    }
    for (spec, why) in [
        (json!({"hostNetwork": true}), "host's network"),
        (json!({"automountServiceAccountToken": false}), "no service account token"),
        (
            json!({"containers": [{"name": "a", "image": "a", "env": [{"name": "KUBERNETES_SERVICE_HOST", "value": "a"}]}]}),
            "its own",
        ),
    ] {
        let (pod, warnings) = admit(lab, "open", json!({"spec": spec}));
        assert!(!has_sidecar(&pod) && warnings.contains(why), "{warnings}");
    }

    let range = json!({"type": "Container", "min": {"cpu": "200m"}, "max": {"cpu": "1"}, "maxLimitRequestRatio": {"memory": "1"}});
    lab.api().send(
        "POST",
        "/api/v1/namespaces/on/limitranges",
        &json!({"metadata": {"name": "a"}, "spec": {"limits": [range]}}),
    );
    lab.kubectl(&words("-n on create quota a --hard=limits.cpu=1,limits.memory=1Gi,requests.cpu=1"));
    wait_until("the quota", secs(60), || {
        lab.api().get("/api/v1/namespaces/on/resourcequotas/a").json()["status"]["used"].is_object()
    });
    assert!(has_sidecar(&admit(lab, "on", json!({"resources": {"limits": big}})).0));
    let (pod, warnings) = admit(lab, "on", json!({"resources": {"limits": {"cpu": "1", "memory": "1Mi"}}}));
    assert!(!has_sidecar(&pod) && warnings.contains("ResourceQuota a has no room"), "{warnings}");

    assert_sidecars_may_read_only_the_servers_and_the_drains(lab);
    assert_the_coordinator_cannot_widen_its_webhooks(lab);

    lab.servers()[0].drop_packets("tcp sport 9443", "tcp dport 9443");
    assert!(!has_sidecar(&admit(lab, "open", json!({})).0));
}

fn assert_sidecars_may_read_only_the_servers_and_the_drains(lab: &Lab) {
    let rights = |namespace, user| lab.kubectl(&["-n", namespace, "auth", "can-i", "--list", "--as", user]);
    let mut granted = Vec::new();
    for namespace in ["default", "kube-system"] {
        let everyones = rights(namespace, "somebody");
        let own = rights(namespace, "system:serviceaccount:default:any");
        let more = own.lines().map(words).filter(|line| !everyones.lines().map(words).any(|known| known == *line));
        granted.extend(more.filter(|line| !line[0].starts_with('[')).map(|line| line.join(" ")));
    }
    granted.sort();
    let expected = [
        "configmaps [] [leasegate-drains] [list watch]",
        "endpoints [] [kubernetes] [get]",
        "endpointslices.discovery.k8s.io [] [kubernetes] [list]",
    ];
    assert_eq!(granted, expected);
}

fn assert_the_coordinator_cannot_widen_its_webhooks(lab: &Lab) {
    let attempt = |hook: &str, mut change: Value| {
        change["name"] = format!("{hook}.inject.coordinator.leasegate").into();
        let line = format!(
            "kubectl --kubeconfig {} --as=system:serviceaccount:kube-system:leasegate-coordinator --dry-run=server \
             patch mutatingwebhookconfiguration leasegate-coordinator -p {}",
            lab.admin_kubeconfig(),
            json!({"webhooks": [change]})
        );
        String::from_utf8(lab.desk.output(&words(&line)).stderr).unwrap()
    };
    assert_eq!(attempt("pod", json!({"clientConfig": {"service": {"path": "/new"}}})), "");
    let rule = |resource, operation| json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": [resource]}]);
    for (hook, change) in [
        ("namespace", json!({"namespaceSelector": null})),
        ("namespace", json!({"objectSelector": null})),
        (
            "pod",
            json!({"objectSelector": {"matchExpressions": [{"key": "leasegate/inject", "operator": "NotIn", "values": ["false"]}]}}),
        ),
        ("pod", json!({"rules": rule("secrets", "CREATE")})),
        ("pod", json!({"rules": rule("pods", "UPDATE")})),
        ("pod", json!({"failurePolicy": "Fail"})),
        ("pod", json!({"clientConfig": {"service": {"name": "other"}}})),
        (
            "third",
            json!({"sideEffects": "None", "admissionReviewVersions": ["v1"], "clientConfig": {"url": "https://a.invalid"}}),
        ),
    ] {
        let error = attempt(hook, change.clone());
        assert!(error.contains("ValidatingAdmissionPolicy"), "{change}: {error}");
    }
}
