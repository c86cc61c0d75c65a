//! A cluster with the coordinator's manifests applied, one worker behind a proxy, and hosts for two replicas.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use base64::prelude::*;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::lab::*;

pub const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/coordinator");
pub const DRAINS: &str = "/api/v1/namespaces/kube-system/configmaps/leasegate-drains";
pub const REGISTRATION: &str =
    "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/leasegate-coordinator";

pub struct Coordinated {
    pub lab: Lab,
    pub worker: Node,
    pub proxy: Proxy,
    pods: [Host; 2],
}

impl Coordinated {
    pub fn new() -> Coordinated {
        let lab = Lab::start(3);
        lab.kubectl(&["apply", "-k", DEPLOY]);
        lab.register_control_plane();
        assert_eq!(lab.api().send("POST", "/api/v1/nodes", &json!({"metadata": {"name": "worker"}})).status, 201);
        let lease = json!({"metadata": {"name": "worker"}});
        assert_eq!(
            lab.api().send("POST", "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases", &lease).status,
            201
        );
        let worker = lab.node("worker");
        // With this delay only a fault causes a hedge, and a busy machine does not.
        let config = lab.file("proxy.yaml", "hedge_delay_min: 3s\nrecovery_time: 1s\nrecovery_spread: 1s\n");
        let proxy = worker.start_proxy(&["--config", &config]);
        proxy.wait_for_healthy(3);
        Coordinated { pods: [lab.host("pod-a"), lab.host("pod-b")], lab, worker, proxy }
    }

    /// Two replicas as the Deployment runs them: its arguments, its service account, and its Service before them.
    pub fn start_in_cluster(&self) -> [Process; 2] {
        let api = self.lab.api();
        let service = api.get("/api/v1/namespaces/kube-system/services/leasegate-coordinator").json();
        let pod = &api.get("/apis/apps/v1/namespaces/kube-system/deployments/leasegate-coordinator").json()["spec"]["template"];
        let container = &pod["spec"]["containers"][0];
        for server in self.lab.servers() {
            server.nft(&format!(
                "add rule ip routes service ip daddr {} tcp dport {} dnat to numgen inc mod 2 map {{ 0 : {}, 1 : {} }} : {}",
                service["spec"]["clusterIP"].as_str().unwrap(),
                service["spec"]["ports"][0]["port"],
                self.pods[0].ip,
                self.pods[1].ip,
                container["ports"][0]["containerPort"],
            ));
        }
        let args: Vec<_> = container["args"].as_array().unwrap().iter().map(|arg| arg.as_str().unwrap()).collect();
        let account = pod["spec"]["serviceAccountName"].as_str().unwrap();
        let environments = self.pods.each_ref().map(|host| self.lab.pod_environment(host, "kube-system", account));
        let start =
            |n: usize| self.pods[n].spawn("in-cluster", &[&words(&environments[n])[..], &[binary()], &args].concat());
        let replicas = [0, 1].map(start);
        self.wait_until_called("service");
        replicas
    }

    pub fn start_outside(&self) -> [Process; 2] {
        let token = self.lab.kubectl(&["-n", "kube-system", "create", "token", "leasegate-coordinator"]);
        let kubeconfig =
            self.lab.file("coordinator.conf", &self.lab.pki().kubeconfig_with(&[("token", token.trim())], FLOATING));
        // On one host, so that both answer to the address in their certificate.
        let replicas = [0, 1].map(|n| {
            let flags = format!(
                "coordinator --kubeconfig={kubeconfig} --listen={} --url=https://{}/ --certificate-lifetime=54s",
                self.listener(n),
                self.listener(0)
            );
            self.pods[0].spawn(&format!("outside-{n}"), &[&[binary()], &words(&flags)[..]].concat())
        });
        self.wait_until_called("url");
        for n in 0..2 {
            wait_until("both replicas", secs(30), || self.replica(n).try_get("/healthz").is_ok());
        }
        replicas
    }

    /// Waits until each server's dry-run cordon is answered twice in a row, which takes in both replicas.
    fn wait_until_called(&self, by: &str) {
        wait_until("the registration", secs(30), || !self.webhook()["clientConfig"][by].is_null());
        for server in self.lab.servers() {
            wait_until("the server to call the webhook", secs(30), || {
                let before = answered_reviews(&server);
                let cordon = json!({"spec": {"unschedulable": true}});
                for _ in 0..2 {
                    server.api().send("PATCH", "/api/v1/nodes/cp-1?dryRun=All", &cordon);
                }
                answered_reviews(&server) == before + 2
            });
        }
    }

    fn listener(&self, replica: u16) -> SocketAddr {
        (self.pods[0].ip, 9443 + replica).into()
    }

    /// A caller that trusts what the API servers are told to.
    pub fn replica(&self, replica: u16) -> Api {
        Api::new(&self.worker, self.listener(replica), &self.bundle(), None)
    }

    pub fn metrics(&self, replica: usize) -> String {
        self.lab.desk.http_get((self.pods[replica].ip, 9444).into(), "/metrics").unwrap().body
    }

    pub fn webhook(&self) -> Value {
        self.lab.api().get(REGISTRATION).json()["webhooks"][0].clone()
    }

    pub fn bundle(&self) -> String {
        let encoded = &self.webhook()["clientConfig"]["caBundle"];
        String::from_utf8(BASE64_STANDARD.decode(encoded.as_str().unwrap()).unwrap()).unwrap()
    }

    pub fn webhook_calls(&self) -> u64 {
        answered_reviews(&self.lab.sound_servers()[0])
    }

    pub fn drained(&self) -> Vec<String> {
        self.drains().iter().map(|drain| drain["address"].as_str().unwrap().into()).collect()
    }

    pub fn drains(&self) -> Vec<Value> {
        let map = self.lab.api().get(DRAINS).json();
        let document: Value = serde_json::from_str(map["data"]["drains.json"].as_str().unwrap_or("{}")).unwrap();
        document["drains"].as_array().cloned().unwrap_or_default()
    }

    pub fn set_cordon(&self, node: &str, cordoned: bool) -> Duration {
        let start = Instant::now();
        let patch = json!({"spec": {"unschedulable": cordoned}});
        assert_eq!(self.lab.api().send("PATCH", &format!("/api/v1/nodes/{node}"), &patch).status, 200);
        start.elapsed()
    }

    /// A GET and a PUT of the worker's Lease, through its proxy.
    pub fn renew(&self) -> Reply {
        let path = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/worker";
        let api = self.proxy.api(Some(&self.worker.identity));
        let mut lease = api.get(path).json();
        lease["spec"]["renewTime"] = format!("{:.6}", Timestamp::now()).into();
        api.send("PUT", path, &lease)
    }
}

/// By the API server's own count, which has no series before the first review.
fn answered_reviews(server: &Server) -> u64 {
    let metrics = server.api().get("/metrics").body;
    let counts =
        metrics.lines().filter(|line| line.starts_with("apiserver_admission_webhook_request_total{code=\"200\""));
    counts.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}
