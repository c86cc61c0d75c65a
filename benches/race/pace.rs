//! How long watches are deaf at a kubelet's pace, when the fault comes just after a renewal.
//!
//! The coordinator runs throughout. Only some of the proxies may read its ConfigMap, so one fault measures both cases.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::contender::RaceLab;
use crate::idle::{KUBELET_PACE, KUBELET_WATCHES};
use crate::lab::{Client, FLOATING, Fault, Host, Lab, Process, Proxy, Server, binary, secs, tick, wait_until};
use crate::{parallel, results, trial};

pub const FAULTS: [Fault; 3] = [Fault::StorageLoss, Fault::WatchStall, Fault::PowerOff];
pub const WINDOW: Duration = secs(20);
/// With the lookout, and as many without.
const NODES: usize = 3;
/// A new proxy closes its first connection, to the floating address, once that has been unused for 5 s.
const SETTLING: Duration = secs(8);
/// The canary that follows a renewal is over by then.
const JUST_AFTER: Duration = Duration::from_millis(300);
/// A watch that has been silent for longer, and hears again, has met the fault and left it behind.
const STRUCK_SECONDS: f64 = 0.7;
const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/coordinator");
const READERS: &str = "/apis/rbac.authorization.k8s.io/v1/namespaces/kube-system/rolebindings/leasegate-drains-reader";
const LISTENERS: &str = "listeners";

#[derive(Debug, Serialize, Deserialize)]
pub struct Pace {
    pub with_lookout: Column,
    pub without: Column,
}

/// The worst figures of one group's nodes.
#[derive(Debug, Serialize, Deserialize)]
pub struct Column {
    pub silence: f64,
    pub relists: usize,
    /// For each node, before the fault.
    pub connections: f64,
}

pub fn result_name(fault: Fault) -> String {
    format!("pace.{fault}")
}

pub fn measure(RaceLab { lab, .. }: &RaceLab) {
    let coordinator = start_coordinator(lab);
    // Each fault has a victim of its own, so that the lookout is not still suspecting it.
    for (fault, victim) in FAULTS.into_iter().zip(lab.servers()) {
        let figures = strike(lab, fault, &victim);
        eprintln!("pace {fault:16} {figures:.2?}");
        results::save(&result_name(fault), &figures);
        lab.heal();
    }
    assert!(coordinator.is_running(), "the coordinator exited: {}", coordinator.log());
    coordinator.kill();
}

fn strike(lab: &Lab, fault: Fault, victim: &Server) -> Pace {
    let victims = std::slice::from_ref(victim);
    lab.prepare(fault, victims);
    let survivor = lab.servers().into_iter().find(|server| server.ip != victim.ip).unwrap();
    lab.float_to(&survivor);
    let _ticking = tick(&survivor);
    let mut groups = parallel::map([LISTENERS, "deaf"], |name| Group::start(lab, &format!("{name}-{fault}"), victim));
    sleep(SETTLING);
    for group in &groups {
        group.assert_watching(lab, victim);
    }
    let connections: Vec<_> = groups.iter().map(Group::connections).collect();

    for client in groups.iter_mut().flat_map(|group| &mut group.clients) {
        client.keep_renewing(KUBELET_PACE);
    }
    let clients = || groups.iter().flat_map(|group| &group.clients);
    wait_until("a renewal", secs(5), || clients().all(|client| client.experience().renewals > 0));
    sleep(JUST_AFTER);
    for client in clients() {
        client.reset();
    }
    lab.strike(fault, victims);

    let end = Instant::now() + WINDOW;
    let has_recovered = |client: &Client| {
        let seen = client.experience();
        seen.worst_silence > STRUCK_SECONDS && seen.silent < STRUCK_SECONDS / 2.0
    };
    while Instant::now() < end && !clients().all(has_recovered) {
        sleep(Duration::from_millis(250));
    }
    Pace { with_lookout: groups[0].column(connections[0]), without: groups[1].column(connections[1]) }
}

/// Proxies on one host that all use one server, and their clients.
struct Group {
    host: Host,
    proxies: Vec<Proxy>,
    clients: Vec<Client>,
}

impl Group {
    /// A proxy chooses its server by its node's name, so this tries names until enough have chosen `victim`.
    fn start(lab: &Lab, name: &str, victim: &Server) -> Group {
        let host = lab.host(name);
        let mut group = Group { host: host.clone(), proxies: Vec::new(), clients: Vec::new() };
        for node in (0..60).map(|number| format!("{name}-{number}")) {
            let user = format!("system:node:{node}");
            if name.starts_with(LISTENERS) {
                let_read_suspicions(lab, &user);
            }
            let kubeconfig = lab.kubeconfig(&user, "system:nodes", FLOATING);
            let proxy = Proxy::start(&host, &node, &["--kubeconfig", &kubeconfig, "--listen", "127.0.0.1:0"]);
            proxy.wait_for_healthy(3);
            if proxy.active(lab).ip != victim.ip {
                proxy.process().kill();
                continue;
            }
            let mut client = Client::start(&host, &node, &["--kubeconfig", &proxy.kubeconfig()]);
            client.time_renewals(2);
            client.keep_watching(KUBELET_WATCHES);
            group.proxies.push(proxy);
            group.clients.push(client);
            if group.proxies.len() == trial::or(NODES, 1) {
                return group;
            }
        }
        panic!("too few proxies chose {}", victim.name);
    }

    /// A fault that misses proves nothing.
    fn assert_watching(&self, lab: &Lab, victim: &Server) {
        for proxy in &self.proxies {
            assert!(proxy.watches_on(lab, victim) >= KUBELET_WATCHES as u64, "{:#}", proxy.status());
        }
    }

    fn connections(&self) -> f64 {
        self.host.api_connections().len() as f64 / self.proxies.len() as f64
    }

    fn column(&self, connections: f64) -> Column {
        let seen: Vec<_> = self.clients.iter().map(Client::experience).collect();
        Column {
            silence: results::worst(seen.iter().map(|seen| seen.worst_silence)),
            relists: seen.iter().map(|seen| seen.relists).sum(),
            connections,
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        for proxy in &self.proxies {
            proxy.process().kill();
        }
    }
}

/// With the rights that its manifests give it. No node may read its ConfigMap yet.
fn start_coordinator(lab: &Lab) -> Process {
    lab.kubectl(&["apply", "-k", DEPLOY]);
    assert_eq!(lab.api().send("PATCH", READERS, &json!({"subjects": []})).status, 200);
    lab.register_control_plane();
    let token = lab.kubectl(&["-n", "kube-system", "create", "token", "leasegate-coordinator"]);
    let kubeconfig = lab.file("coordinator.conf", &lab.pki().kubeconfig_with(&[("token", token.trim())], FLOATING));
    let host = lab.host("coordinator");
    let url = format!("https://{}:9443/", host.ip);
    let process = host.spawn("coordinator", &[binary(), "coordinator", "--kubeconfig", &kubeconfig, "--url", &url]);
    wait_until("the lookout", secs(30), || process.log().contains("keeping a lookout over 3 API servers"));
    process
}

/// Returns when every server knows of it, because a proxy that is denied does not ask again for a minute.
fn let_read_suspicions(lab: &Lab, user: &str) {
    let api = lab.api();
    let mut subjects = api.get(READERS).json()["subjects"].as_array().cloned().unwrap_or_default();
    subjects.push(json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": user}));
    assert_eq!(api.send("PATCH", READERS, &json!({"subjects": subjects})).status, 200);
    let review = json!({"spec": {"user": user, "resourceAttributes": {
        "namespace": "kube-system", "verb": "watch", "resource": "configmaps", "name": "leasegate-drains",
    }}});
    for server in lab.servers() {
        wait_until("the right to read suspicions", secs(30), || {
            let answer = server.api().send("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", &review);
            answer.json()["status"]["allowed"] == true
        });
    }
}
