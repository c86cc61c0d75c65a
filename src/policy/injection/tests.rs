use super::*;

fn image() -> SidecarImage {
    SidecarImage { name: "leasegate:1".into(), pull_secrets: Vec::new() }
}

fn mount() -> Value {
    json!({"name": "kube-api-access-x", "mountPath": ACCOUNT_DIR, "readOnly": true})
}

/// As the webhook gets it.
fn admitted(change: Value) -> Value {
    let sources = json!([{"serviceAccountToken": {"path": "token"}}, {"configMap": {"items": [{"path": "ca.crt"}]}}]);
    let mut pod = json!({"metadata": {"name": "a"}, "spec": {
        "containers": [{"name": "main", "volumeMounts": [mount()]}],
        "volumes": [{"name": "kube-api-access-x", "projected": {"sources": sources}}],
    }});
    json_patch::merge(&mut pod, &change);
    pod
}

fn with_container(change: Value) -> Value {
    let mut pod = admitted(json!({}));
    json_patch::merge(&mut pod["spec"]["containers"][0], &change);
    pod
}

fn injected(pod: &Value) -> Result<Value, Obstacle> {
    inject(pod, PodForm::Admitted, &image(), &NamespaceRules::default())
}

fn sidecar_of(pod: &Value) -> Value {
    injected(pod).unwrap()["spec"]["initContainers"][0].take()
}

#[test]
fn each_container_with_a_token_is_redirected_and_all_else_is_kept() {
    let with_token = json!({"name": "setup", "later": 1, "env": [{"name": "URL"}], "volumeMounts": [mount()]});
    let pod = admitted(json!({"spec": {"later": [2], "initContainers": [with_token, {"name": "tokenless"}]}}));
    let after = injected(&pod).unwrap();
    let [sidecar, setup, tokenless] = &after["spec"]["initContainers"].as_array().unwrap()[..] else { panic!() };
    assert_eq!((&sidecar["restartPolicy"], &sidecar["volumeMounts"][2]), (&json!("Always"), &mount()));
    assert_eq!(*tokenless, json!({"name": "tokenless"}));
    for container in [setup, &after["spec"]["containers"][0]] {
        assert_eq!(container["env"][0], json!({"name": "KUBERNETES_SERVICE_HOST", "value": "127.0.0.1"}));
        assert_eq!(
            container["volumeMounts"],
            json!([{"name": ACCOUNT_VOLUME, "mountPath": ACCOUNT_DIR, "readOnly": true}])
        );
    }
    assert!(setup["later"] == 1 && setup["env"][5]["name"] == "URL" && after["spec"]["later"][0] == 2);
    assert_eq!(injected(&after).unwrap(), after);
}

#[test]
fn a_manifest_leaves_the_sidecars_token_to_the_api_server_and_the_webhook_then_changes_nothing() {
    let template = json!({"spec": {"containers": [{"name": "main"}]}});
    let after = inject(&template, PodForm::Manifest, &image(), &NamespaceRules::default()).unwrap();
    assert!(!each(&after["spec"]["initContainers"][0]["volumeMounts"]).any(account::is_at_the_usual_path));
    assert_eq!(after["spec"]["containers"][0]["volumeMounts"][0]["name"], ACCOUNT_VOLUME);
    assert_eq!(injected(&after).unwrap(), after);
    assert_eq!(injected(&template), Err(Obstacle::NoToken));
}

#[test]
fn a_pod_that_cannot_be_served_says_why() {
    let over_the_authority = json!({"name": "own", "mountPath": format!("{ACCOUNT_DIR}/ca.crt"), "subPath": "ca"});
    for (pod, why) in [
        (admitted(json!({"spec": {"hostNetwork": true}})), Obstacle::HostNetwork),
        (admitted(json!({"spec": {"os": {"name": "windows"}}})), Obstacle::Windows),
        (admitted(json!({"metadata": {"annotations": {"kubernetes.io/config.mirror": "1"}}})), Obstacle::Static),
        (admitted(json!({"spec": {"volumes": [{"name": "kube-api-access-x", "emptyDir": {}}]}})), Obstacle::OwnAccount),
        (with_container(json!({"volumeMounts": []})), Obstacle::NoToken),
        (with_container(json!({"volumeMounts": [mount(), over_the_authority]})), Obstacle::OwnAccount),
        (with_container(json!({"name": "leasegate"})), Obstacle::NameTaken("leasegate")),
        (with_container(json!({"env": [{"name": HOST_VARIABLES[0]}]})), Obstacle::OwnVariable(HOST_VARIABLES[0])),
    ] {
        assert_eq!(injected(&pod), Err(why));
    }
    let declined = admitted(json!({"metadata": {"labels": {LABEL: "false"}}}));
    assert_eq!(injected(&declined).unwrap(), declined);
}

#[test]
fn a_private_image_goes_only_to_a_pod_that_can_pull_it() {
    let private = SidecarImage { pull_secrets: vec!["ours".into()], ..image() };
    let with = |secret| {
        let pod = admitted(json!({"spec": {"imagePullSecrets": [{"name": secret}]}}));
        inject(&pod, PodForm::Admitted, &private, &NamespaceRules::default()).map(|pod| is_injected(&pod))
    };
    assert_eq!([with("ours"), with("theirs")], [Ok(true), Err(Obstacle::NoPullSecret("ours".into()))]);
}

#[test]
fn it_takes_the_pods_user_and_its_address_of_the_api_and_none_of_its_ports() {
    for (context, user) in [(json!({}), NONROOT), (json!({"runAsUser": 0}), 0), (json!({"runAsUser": 7}), 7)] {
        let change = json!({"securityContext": context});
        for pod in [admitted(json!({"spec": change})), with_container(change)] {
            let own = sidecar_of(&pod)["securityContext"].take();
            assert!(own["runAsUser"] == user && own["runAsNonRoot"] == (user != 0), "{own}");
        }
    }
    let sources = json!([{"configMapRef": {"name": "endpoint"}}, {"secretRef": {"name": "keys"}}]);
    let sidecar = sidecar_of(&with_container(json!({"ports": [{"containerPort": PORT + 1}], "envFrom": sources})));
    assert!(sidecar["args"][1] == format!("--port={}", PORT + 2) && sidecar["ports"].is_null());
    assert_eq!(sidecar["envFrom"], json!([{"configMapRef": {"name": "endpoint", "optional": true}}]));
}

#[test]
fn the_qos_class_is_kept_and_what_a_quota_may_demand_is_stated() {
    let (low, high) = (json!({"cpu": "25m", "memory": "32Mi"}), json!({"cpu": "100m", "memory": "128Mi"}));
    let big = json!({"cpu": 1, "memory": "1Gi"});
    let disk = json!({"ephemeral-storage": "80Mi"});
    for (own, expected) in [
        (json!({}), json!({})),
        (json!({"requests": {"cpu": "0"}}), json!({"requests": {"cpu": "0"}})),
        (json!({"requests": big}), json!({"requests": low})),
        (json!({"requests": low, "limits": big}), json!({"requests": low, "limits": high})),
        (json!({"limits": big}), json!({"requests": high, "limits": high})),
        (json!({"limits": {"ephemeral-storage": "1Mi"}}), json!({"requests": disk, "limits": disk})),
    ] {
        let sidecar = sidecar_of(&with_container(json!({"resources": own})));
        assert_eq!(sidecar["resources"], expected, "{own}");
        assert_eq!(sidecar["args"][2] == "--small-buffers", expected["limits"] == high);
    }
}

#[test]
fn it_fits_a_limit_range_and_never_makes_a_quota_refuse_the_pod() {
    let pod = with_container(json!({"resources": {"requests": {"cpu": "500m"}, "limits": {"cpu": 1}}}));
    let under = |range: Value, hard: Value| {
        let quota = json!({"metadata": {"name": "q"}, "status": {"hard": hard, "used": {"limits.cpu": "1"}}});
        let limit_ranges = json!({"items": [{"spec": {"limits": [range]}}]});
        let rules = NamespaceRules { limit_ranges, quotas: json!({"items": [quota]}) };
        let resources = resources::choose(&pod, &rules).ok()?;
        Some(["requests", "limits"].map(|kind| resources[kind]["cpu"].as_str().unwrap().to_owned()).join(" "))
    };
    let range = |kind, bound: &str, cpu| under(json!({"type": kind, bound: {"cpu": cpu}}), json!({}));
    assert_eq!(range("Container", "min", "250m").unwrap(), "250m 250m");
    assert_eq!(range("Container", "maxLimitRequestRatio", "2").unwrap(), "100m 100m");
    assert_eq!([range("Container", "max", "10m"), range("Pod", "max", "1")], [None, None]);
    let quota = |name: &str, cpu| under(json!({}), json!({name: cpu})).is_some();
    assert_eq!([quota("limits.cpu", "2050m"), quota("limits.cpu", "2100m")], [false, true]);
    assert_eq!([quota("cpu", "500m"), quota("requests.cpu", "525m")], [false, true]);
}

#[test]
fn no_damaged_pod_panics_or_changes_the_second_time() {
    let pod = with_container(json!({"resources": {"limits": {"cpu": "1", "memory": 5}}, "env": [], "ports": [{}]}));
    let odd = br#"{"metadata":{"labels":[1],"annotations":"a"},"spec":{"containers":[1,{"env":2}],"volumes":{}}}"#;
    let mut changed = 0;
    for bytes in crate::base::fuzz::mutations([pod.to_string().as_bytes(), odd], 4000) {
        let Ok(pod) = serde_json::from_slice(&bytes) else { continue };
        for form in [PodForm::Manifest, PodForm::Admitted] {
            let Ok(after) = inject(&pod, form, &image(), &NamespaceRules::default()) else { continue };
            assert_eq!(injected(&after).unwrap(), after);
            changed += 1;
        }
    }
    assert!(changed > 20, "{changed}");
}
