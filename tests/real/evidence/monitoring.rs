//! The shipped monitoring files and the proxy's metrics, checked by promtool.

use std::fs::{self, File};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::lab::{Lab, secs, wait_until};

const SHIPPED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/monitoring");

#[track_caller]
fn promtool(arguments: &[&str], input: impl Into<Stdio>) {
    let output = Command::new("timeout")
        .args(["120", "promtool"])
        .args(arguments)
        .current_dir(SHIPPED)
        .stdin(input)
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "promtool {arguments:?}: {text}");
}

#[test]
fn promtool_passes_the_rules_the_dashboards_queries_and_the_scrape_configuration() {
    promtool(&["check", "rules", "alerts.yaml"], Stdio::null());
    promtool(&["test", "rules", "alerts.test.yaml"], Stdio::null());

    let dir = tempfile::tempdir().unwrap();
    let check = |kind: &str, document: Value| {
        let path = dir.path().join(format!("{kind}.yaml"));
        fs::write(&path, document.to_string()).unwrap();
        promtool(&["check", kind, path.to_str().unwrap()], Stdio::null());
    };
    let read = |name: &str| fs::read_to_string(format!("{SHIPPED}/{name}")).unwrap();
    let dashboard: Value = serde_json::from_str(&read("dashboard.json").replace("$__rate_interval", "1m")).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules = targets.enumerate().map(|(n, target)| json!({"record": format!("query_{n}"), "expr": target["expr"]}));
    check("rules", json!({"groups": [{"name": "dashboard", "rules": rules.collect::<Vec<_>>()}]}));

    // Debian builds promtool without Kubernetes discovery.
    let mut config: Value = serde_saphyr::from_str(&read("prometheus.yaml")).unwrap();
    for job in config["scrape_configs"].as_array_mut().unwrap() {
        job.as_object_mut().unwrap().remove("kubernetes_sd_configs").unwrap();
    }
    config["rule_files"][0] = format!("{SHIPPED}/alerts.yaml").into();
    check("config", config);
}

#[test]
fn promtool_accepts_the_metrics_of_a_proxy_that_serves_a_kubelet() {
    let lab = Lab::start(1);
    let node = lab.node("worker");
    let proxy = node.start_proxy(&["--metrics-listen", "127.0.0.1:7444"]);
    node.start_kubelet(&proxy.kubeconfig(), &[]);
    let scrape = || node.http_get(([127, 0, 0, 1], 7444).into(), "/metrics").unwrap().body;
    let positive = |text: &str, name: &str| {
        let values = text.lines().filter(|line| line.starts_with(name)).filter_map(|line| line.rsplit(' ').next());
        values.map(|value| value.parse::<f64>().unwrap()).any(|value| value > 0.0)
    };
    wait_until("the metrics to show the kubelet", secs(60), || {
        let text = scrape();
        ["lease_request_duration_seconds_count", "open_watches", "client_certificate_expiry", "backend_active"]
            .iter()
            .all(|name| positive(&text, &format!("leasegate_{name}")))
    });
    promtool(&["check", "metrics"], File::open(lab.file("metrics.txt", &scrape())).unwrap());
}
