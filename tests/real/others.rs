//! The node's other clients, through the relay's port, and the manifests that are shipped for them.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::lab::{Fault, Host, KUBELET_CONF, Lab, binary, secs, wait_until, words};

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");

fn shipped(name: &str) -> Value {
    serde_saphyr::from_str(&std::fs::read_to_string(format!("{DEPLOY}/{name}")).unwrap()).unwrap()
}

fn make_service(lab: &Lab, name: &str) {
    let service = json!({"metadata": {"name": name}, "spec": {"ports": [{"port": 80}]}});
    assert_eq!(lab.api().send("POST", "/api/v1/namespaces/default/services", &service).status, 201);
}

fn has_rules(host: &Host, service: &str) -> bool {
    host.run(&["iptables-save"]).contains(&format!("default/{service}"))
}

#[test]
fn a_service_made_just_after_a_fault_gets_its_rules_through_the_relay_and_not_directly() {
    let lab = Lab::start(2);
    lab.kubectl(&words("-n kube-system create serviceaccount kube-proxy"));
    lab.kubectl(&words("create clusterrolebinding kube-proxy --clusterrole=system:node-proxier --serviceaccount=kube-system:kube-proxy"));
    lab.apply(include_str!("../../deploy/node/nodes-rbac.yaml"));
    lab.wait_for_caches();
    let began = Timestamp::now();
    let nodes = ["patched", "aliased"].map(|name| lab.node(name));
    let proxies = nodes.each_ref().map(|node| node.start_proxy(&["--relay-listen", "127.0.0.1:7449"]));
    let direct = lab.node("direct");
    let victim = lab.floating_server();
    direct.start_kubelet(KUBELET_CONF, &[]);
    for (node, proxy) in nodes.iter().zip(&proxies) {
        proxy.wait_for_healthy(2);
        // With the other server drained, every connection is on the victim.
        node.run(&[binary(), "drain", &lab.servers()[1].address().to_string(), "--state-dir", &proxy.state_dir]);
        wait_until("the drain", secs(60), || proxy.active(&lab).ip == victim.ip);
        node.start_kubelet(&proxy.kubeconfig(), &[]);
    }
    for name in ["patched", "aliased", "direct"] {
        lab.wait_until_ready(name);
    }
    // With the shipped role, the proxy finds the servers without the deprecated Endpoints API.
    let own: Vec<_> =
        lab.requests(began).into_iter().filter(|request| request.is_own()).map(|request| request.uri).collect();
    assert!(
        own.iter().any(|uri| uri.contains("/endpointslices")) && !own.iter().any(|uri| uri.contains("/endpoints/"))
    );

    let account = |host: &Host| lab.pod_environment(host, "kube-system", "kube-proxy");
    nodes[0]
        .write("/run/kubeconfig.conf", shipped("relay/kube-proxy.yaml")["data"]["kubeconfig.conf"].as_str().unwrap());
    nodes[0].start_kube_proxy(&account(&nodes[0]), "--kubeconfig=/run/kubeconfig.conf");
    direct.start_kube_proxy(&account(&direct), "");
    let cilium = shipped("relay/cilium.yaml")["spec"]["template"]["spec"].take();
    let alias = &cilium["hostAliases"][0];
    let variables = &cilium["containers"][0]["env"];
    nodes[1].sh(&format!("echo {} {} >>/etc/hosts", alias["ip"], alias["hostnames"][0]));
    let set =
        |variable: &Value| format!(" {}={}", variable["name"].as_str().unwrap(), variable["value"].as_str().unwrap());
    nodes[1].start_kube_proxy(
        &(account(&nodes[1]) + &variables.as_array().unwrap().iter().map(set).collect::<String>()),
        "",
    );

    make_service(&lab, "before");
    wait_until("the first rules", secs(60), || {
        [&nodes[0], &nodes[1], &direct].iter().all(|node| has_rules(node, "before"))
    });
    lab.leases.wait_for_renewals("patched", 1);
    let struck = Timestamp::now();
    let user = "system:serviceaccount:kube-system:kube-proxy";
    lab.strike(Fault::StorageLoss, &[victim]);
    make_service(&lab, "after");
    wait_until("the new rules", secs(60), || nodes.iter().all(|node| has_rules(node, "after")));
    eprintln!("the rules came {:.1?} after the fault", struck.duration_until(Timestamp::now()).unsigned_abs());
    lab.leases.wait_for_renewals("patched", 1);
    assert!(!has_rules(&direct, "after"), "the fault missed");
    let relists = lab.lists(user, struck);
    assert!(relists.iter().all(|request| request.source == direct.ip.to_string()), "{relists:#?}");
}

#[test]
fn the_cluster_api_patch_adds_the_install_to_a_template_of_either_version() {
    let dir = tempfile::tempdir().unwrap();
    let template = |version: &str| {
        json!({"apiVersion": format!("bootstrap.cluster.x-k8s.io/{version}"), "kind": "KubeadmConfigTemplate",
            "metadata": {"name": version}, "spec": {"template": {"spec": {"postKubeadmCommands": ["own"]}}}})
    };
    let write = |name: &str, content: Value| std::fs::write(dir.path().join(name), content.to_string()).unwrap();
    for version in ["v1beta1", "v1beta2"] {
        write(version, template(version));
    }
    write("kustomization.yaml", json!({"resources": ["v1beta1", "v1beta2"], "components": ["cluster-api"]}));
    let script = format!("cp -r {DEPLOY}/cluster-api . && kubectl kustomize");
    let built = std::process::Command::new("sh")
        .args(["-c", &script])
        .current_dir(&dir)
        .env("KUBECONFIG", "/dev/null")
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&built.stdout);
    for expected in ["- own", "leasegate install --timeout"] {
        assert_eq!(text.matches(expected).count(), 2, "{text}{}", String::from_utf8_lossy(&built.stderr));
    }
}

#[test]
fn check_passes_when_localhost_also_names_an_address_that_nothing_listens_on() {
    let lab = Lab::start(1);
    let server = lab.servers()[0].clone();
    let kubeconfig = lab.pki().kubeconfig(&lab.pki().node("worker"), server.address());
    let server_line = "https://localhost:6443\n    tls-server-name: kubernetes";
    server.write("/run/kubeconfig", kubeconfig.replace(&format!("https://{}", server.address()), server_line));
    server.sh("echo ::1 localhost >>/etc/hosts; nft insert rule inet faults output ip6 daddr ::1 reject");
    let table = server.run(&[binary(), "check", "--kubeconfig", "/run/kubeconfig"]);
    assert!(table.contains("other address family"), "{table}");
}
