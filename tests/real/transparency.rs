//! kubectl cannot tell the proxy from an API server.

use std::net::{Ipv4Addr, SocketAddr};
use std::thread;

use serde_json::json;

use crate::lab::{BUSYBOX, Lab, Layout, Proxy, secs, wait_for, wait_until, words};

#[test]
fn kubectls_everyday_verbs_give_the_same_results_through_the_proxy() {
    let lab = Lab::start(2);
    lab.direct_node("worker");
    let serve = "echo started; echo served >/tmp/index.html; exec httpd -f -p 127.0.0.1:8080 -h /tmp";
    let container =
        json!({"name": "web", "image": BUSYBOX, "imagePullPolicy": "Never", "command": ["sh", "-c", serve]});
    let spec = json!({
        "nodeName": "worker", "hostNetwork": true, "automountServiceAccountToken": false, "containers": [container],
    });
    lab.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}, "spec": spec}).to_string());
    wait_until("the pod", secs(60), || lab.api().get("/api/v1/namespaces/default/pods/web/log").body == "started\n");
    let proxy = Proxy::start(&lab.desk, "proxy", &["--kubeconfig", &lab.admin_kubeconfig()]);

    let direct = transcript(&lab, "direct", &lab.admin_kubeconfig(), 9001);
    let proxied = transcript(&lab, "proxied", &proxy.kubeconfig(), 9002);

    assert_eq!(proxied, direct);
    let all = direct.concat();
    for expected in ["patched", "NotFound", "configmap/c5", "DELETED c1", "started", "3000000", "status: 7", "served"] {
        assert!(all.contains(expected), "no {expected:?} in {direct:#?}");
    }
}

#[test]
fn no_large_write_fails_on_a_server_that_sends_goaway_at_random() {
    let lab = Layout::of(1).flags(&["--goaway-chance=0.02"]).start();
    let host = lab.host("writer");
    let writer = lab.pki().client("writer", "system:masters");
    let kubeconfig = lab.file("writer.conf", &lab.pki().kubeconfig(&writer, lab.servers()[0].address()));
    let api = Proxy::start(&host, "proxy", &["--kubeconfig", &kubeconfig]).api(Some(&writer));
    let filler = "x".repeat(400_000);
    // A write that ran twice would find its own name taken.
    let write = || {
        let map = json!({"metadata": {"name": format!("large-{}", fastrand::u64(..))}, "data": {"filler": filler}});
        let reply = api.send("POST", "/api/v1/namespaces/default/configmaps", &map);
        assert_eq!(reply.status, 201, "{:.500}", reply.body);
    };
    write();
    let before = host.api_connections();
    // The GOAWAY comes with one write's answer, and the server then refuses the writes that were sent beside it.
    wait_until("a GOAWAY to end a connection", secs(120), || {
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    for _ in 0..40 {
                        write();
                    }
                });
            }
        });
        let now = host.api_connections();
        before.iter().any(|connection| !now.contains(connection))
    });
}

/// What each command printed, and how it ended.
fn transcript(lab: &Lab, name: &str, kubeconfig: &str, port: u16) -> Vec<String> {
    let map = |n| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("c{n}")}, "data": {}});
    let list = json!({"apiVersion": "v1", "kind": "List", "items": (1..=5).map(map).collect::<Vec<_>>()});
    let maps = lab.file("maps.json", &list.to_string());
    let environment = format!("KUBECONFIG={kubeconfig}");
    let run = |script: &str| {
        let output =
            lab.desk.output(&["env", &environment, "timeout", "60", "bash", "-c", &format!("exec 2>&1; {script}")]);
        format!("$ {script}\n{}{}", String::from_utf8_lossy(&output.stdout), output.status)
    };
    let spawn = |job: &str, line: &str| {
        lab.desk.spawn(&format!("{name}-{job}"), &[&["env", &environment][..], &words(line)].concat())
    };

    let mut transcript = vec![run(&format!("kubectl apply -f {maps}"))];
    let events = r#"-o=jsonpath={.type}{"\x20"}{.object.metadata.name}{"\n"}"#;
    let watch = spawn("watch", &format!("kubectl get configmap c1 --watch --output-watch-events {events}"));
    wait_until("the watch to open", secs(30), || watch.log().contains("ADDED c1"));
    let upload = "head -c 3000000 /dev/zero | kubectl exec -i web -- sh -c 'head -c 3000000 | wc -c'";
    let scripts = [
        &format!("kubectl apply --server-side -f {maps}"),
        r#"kubectl patch configmap c1 -p '{"data": {"key": "välue"}}'"#,
        "kubectl get configmap c1 -o jsonpath={.data}",
        "kubectl get configmaps --chunk-size=2 -o name",
        "kubectl get configmap absent",
        "kubectl create configmap c1",
        "kubectl logs web",
        "kubectl exec web -- sh -c 'echo out; exit 7'",
        "KUBECTL_REMOTE_COMMAND_WEBSOCKETS=false kubectl exec web -- echo spdy",
        upload,
        &format!("kubectl delete -f {maps}"),
    ];
    transcript.extend(scripts.map(run));
    wait_until("the watch to show the deletion", secs(30), || watch.log().contains("DELETED c1"));
    transcript.push(watch.log());

    for (port, websockets) in [(port, true), (port + 10, false)] {
        spawn("forward", &format!("KUBECTL_PORT_FORWARD_WEBSOCKETS={websockets} kubectl port-forward web {port}:8080"));
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        transcript.push(wait_for("a forwarded port", secs(30), || lab.desk.http_get(address, "/").ok()).body);
    }
    transcript
}
