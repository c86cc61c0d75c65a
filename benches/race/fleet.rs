//! A hundred real proxies: what they add to the servers' work, and what they do when one server is powered off.

use std::thread::sleep;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::idle::{KUBELET_PACE, KUBELET_WATCHES};
use crate::lab::{Client, FLOATING, Fault, Host, Lab, Proxy, Server, secs};
use crate::{meter, results};

pub const NODES: usize = 100;
const QUIET: Duration = secs(30);
pub const AFTERMATH: Duration = secs(20);

#[derive(Debug, Serialize, Deserialize)]
pub struct Fleet {
    /// All servers together, in cores, with the clients connected directly.
    pub direct_cpu: f64,
    pub proxied_cpu: f64,
    /// Nodes that were using the victim.
    pub struck: usize,
    /// Accepted by the survivors in the aftermath.
    pub new_connections: f64,
    pub peak_connections: f64,
    /// Requests in the busiest second, of the quiet time and of the aftermath.
    pub quiet_peak_requests: usize,
    pub peak_requests: usize,
    pub worst_delay: f64,
    pub failures: usize,
    pub relists: usize,
}

pub fn measure() {
    let mut lab = Lab::start(3);
    lab.leases.stop();
    // The clients resume from this object's version, where a reflector would use its list's. It must not be older
    // than the servers' caches, or any move would get 410.
    lab.kubectl(&["annotate", "service", "kubernetes", "touched=true"]);
    let host = lab.host("fleet");
    let names: Vec<_> = (0..NODES).map(|number| format!("node-{number}")).collect();
    let kubeconfig = |name| lab.kubeconfig(&format!("system:node:{name}"), "system:nodes", FLOATING);
    let kubeconfigs: Vec<_> = names.iter().map(kubeconfig).collect();

    let clients = start_clients(&host, &names, &kubeconfigs);
    let direct_cpu = servers_cpu(&lab);
    drop(clients);

    let start = |(name, kubeconfig): (&String, &String)| {
        Proxy::start(&host, name, &["--kubeconfig", kubeconfig, "--listen", "127.0.0.1:0"])
    };
    let proxies: Vec<_> = names.iter().zip(&kubeconfigs).map(start).collect();
    proxies.iter().for_each(|proxy| proxy.wait_for_healthy(3));
    let clients = start_clients(&host, &names, &proxies.iter().map(Proxy::kubeconfig).collect::<Vec<_>>());
    let quiet = Timestamp::now();
    let proxied_cpu = servers_cpu(&lab);
    let quiet_peak_requests = peak_requests(&lab, quiet);

    let victim = lab.floating_server();
    let struck = proxies.iter().filter(|proxy| proxy.active(&lab).ip == victim.ip).count();
    clients.iter().for_each(Client::reset);
    let since = Timestamp::now();
    lab.strike(Fault::PowerOff, &[victim]);
    let each_second = accepted_each_second(&lab.sound_servers());

    let seen: Vec<_> = clients.iter().map(Client::experience).collect();
    let figures = Fleet {
        direct_cpu,
        proxied_cpu,
        struck,
        new_connections: each_second.iter().sum(),
        peak_connections: results::worst(each_second),
        quiet_peak_requests,
        peak_requests: peak_requests(&lab, since),
        worst_delay: results::worst(seen.iter().map(|seen| seen.worst_delay)),
        failures: seen.iter().map(|seen| seen.failures).sum(),
        relists: seen.iter().map(|seen| seen.relists).sum(),
    };
    eprintln!("{figures:.3?}");
    results::save("fleet", &figures);
}

/// Their renewals are spread over the period, as a real fleet's are.
fn start_clients(host: &Host, names: &[String], kubeconfigs: &[String]) -> Vec<Client> {
    let start = |(name, kubeconfig): (&String, &String)| Client::start(host, name, &["--kubeconfig", kubeconfig]);
    let mut clients: Vec<_> = names.iter().zip(kubeconfigs).map(start).collect();
    for client in &mut clients {
        client.keep_watching(KUBELET_WATCHES);
        client.keep_renewing(KUBELET_PACE);
        sleep(KUBELET_PACE / NODES as u32);
    }
    clients
}

fn servers_cpu(lab: &Lab) -> f64 {
    let pids: Vec<_> = lab.servers().iter().map(|server| server.process().pid).collect();
    let before = meter::cpu(&pids);
    sleep(QUIET);
    (meter::cpu(&pids) - before) / QUIET.as_secs_f64()
}

fn accepted_each_second(servers: &[Server]) -> Vec<f64> {
    let accepted = || servers.iter().map(|server| meter::tcp_counter(server, "PassiveOpens")).sum::<f64>();
    let mut before = accepted();
    let in_a_second = |_| {
        sleep(secs(1));
        let now = accepted();
        now - std::mem::replace(&mut before, now)
    };
    (0..AFTERMATH.as_secs()).map(in_a_second).collect()
}

fn peak_requests(lab: &Lab, since: Timestamp) -> usize {
    let requests = lab.requests(since);
    requests.chunk_by(|a, b| a.time.as_second() == b.time.as_second()).map(<[_]>::len).max().unwrap_or(0)
}
