//! A hundred real proxies: what they add to the servers' work, at rest and when the control plane is in trouble.

use std::ops::Range;
use std::thread::sleep;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::attempts::{self, ExtraLoad, OUTAGE};
use crate::idle::{KUBELET_PACE, KUBELET_WATCHES};
use crate::lab::{Client, FLOATING, Fault, Host, Lab, Proxy, Server, secs, wait_until};
use crate::{meter, parallel, results, trial};

pub const NODES: usize = 100;
/// As long as the longest interval between a proxy's own requests.
const QUIET: Duration = secs(60);
pub const AFTER_FAULT: Duration = secs(20);
/// Three renewals.
const SLOW_PERIOD: Duration = secs(40);
/// Enough to keep both cores busy, and too few to make a proxy's first requests time out.
const STARTED_AT_ONCE: usize = 4;

/// Each figure is for one node.
#[derive(Debug, Serialize, Deserialize)]
pub struct Cost {
    /// The API servers' CPU above that for a direct client.
    pub millicores: f64,
    /// For each second.
    pub own_requests: f64,
    pub connections: f64,
    /// For each write of the real kubelets.
    pub kubelet_attempts: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PowerOff {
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

/// Attempts for each write but a node's first.
#[derive(Debug, Serialize, Deserialize)]
pub struct Slowdown {
    pub attempts: Option<f64>,
    pub kubelet_attempts: Option<f64>,
}

struct Fleet<'a> {
    lab: &'a Lab,
    proxies: Vec<Proxy>,
    clients: Vec<Client>,
    /// The proxies of three real kubelets, which run throughout.
    kubelets: Vec<Proxy>,
}

pub fn measure(lab: &Lab) {
    // The clients resume from this object's version, where a reflector would use its list's. It must not be older
    // than the servers' caches, or any move would get 410.
    lab.kubectl(&["annotate", "service", "kubernetes", "touched=true"]);
    let victim = lab.floating_server();
    lab.prepare(Fault::PowerOff, std::slice::from_ref(&victim));
    let kubelets = parallel::map(["one", "two", "three"], |name| lab.proxied_node(name).1);
    let host = lab.host("fleet");
    let names: Vec<_> = (0..trial::or(NODES, 8)).map(|number| format!("node-{number}")).collect();
    let kubeconfig = |name| lab.kubeconfig(&format!("system:node:{name}"), "system:nodes", FLOATING);
    let kubeconfigs: Vec<_> = names.iter().map(kubeconfig).collect();

    let clients = start_clients(&host, &names, &kubeconfigs, KUBELET_PACE);
    let (direct_cpu, _) = servers_cpu(lab);
    drop(clients);

    let proxies = for_each_node(&names, &kubeconfigs, |name, kubeconfig| {
        let proxy = Proxy::start(&host, name, &["--kubeconfig", kubeconfig, "--listen", "127.0.0.1:0"]);
        proxy.wait_for_healthy(3);
        proxy
    });
    let clients =
        start_clients(&host, &names, &proxies.iter().map(Proxy::kubeconfig).collect::<Vec<_>>(), KUBELET_PACE);
    let (proxied_cpu, quiet) = servers_cpu(lab);
    let cost = Cost {
        millicores: (proxied_cpu - direct_cpu) / names.len() as f64 * 1e3,
        own_requests: attempts::own_requests(lab, &proxies, quiet.clone()),
        connections: host.api_connections().len() as f64 / names.len() as f64,
        kubelet_attempts: attempts::per_write(&kubelets, quiet.start, 0),
    };
    eprintln!("The servers took {direct_cpu:.4} cores for direct clients, and {proxied_cpu:.4} for proxied ones.");
    keep("cost", &cost);

    let fleet = Fleet { lab, proxies, clients, kubelets };
    keep("power-off", &fleet.power_off(victim, quiet.start));
    lab.heal();
    keep("quorum-loss", &fleet.lose_quorum());
    keep("slow-storage", &fleet.slow_down());
}

fn keep(name: &str, figures: &(impl Serialize + std::fmt::Debug)) {
    eprintln!("{figures:.3?}");
    results::save(&format!("fleet.{name}"), figures);
}

impl Fleet<'_> {
    fn power_off(&self, victim: Server, quiet_since: Timestamp) -> PowerOff {
        let lab = self.lab;
        let quiet_peak_requests = peak_requests(lab, quiet_since);
        let struck = self.proxies.iter().filter(|proxy| proxy.active(lab).ip == victim.ip).count();
        for client in &self.clients {
            client.reset();
        }
        let since = Timestamp::now();
        lab.strike(Fault::PowerOff, &[victim]);
        let each_second = accepted_each_second(&lab.sound_servers());

        let seen: Vec<_> = self.clients.iter().map(Client::experience).collect();
        PowerOff {
            struck,
            new_connections: each_second.iter().sum(),
            peak_connections: results::worst(each_second),
            quiet_peak_requests,
            peak_requests: peak_requests(lab, since),
            worst_delay: results::worst(seen.iter().map(|seen| seen.worst_delay)),
            failures: seen.iter().map(|seen| seen.failures).sum(),
            relists: seen.iter().map(|seen| seen.relists).sum(),
        }
    }

    fn lose_quorum(&self) -> ExtraLoad {
        self.lab.strike(Fault::QuorumLoss, &[]);
        let start = Timestamp::now();
        sleep(trial::or(OUTAGE, secs(4)));
        let outage = start..Timestamp::now();
        let restored = Instant::now();
        self.lab.heal();
        wait_until("the renewals of the outage to end", secs(60), || {
            self.clients.iter().all(|client| client.experience().waiting < restored.elapsed().as_secs_f64())
        });
        attempts::surplus(self.lab, &self.proxies, outage)
    }

    fn slow_down(&self) -> Slowdown {
        self.lab.strike(Fault::SlowStorage, &[]);
        let since = Timestamp::now();
        sleep(trial::or(SLOW_PERIOD, secs(15)));
        // A proxy's first slow write is how it learns that all servers are slow.
        let skipped = trial::or(1, 0);
        Slowdown {
            attempts: attempts::per_write(&self.proxies, since, skipped),
            kubelet_attempts: attempts::per_write(&self.kubelets, since, skipped),
        }
    }
}

pub fn for_each_node<T: Send>(
    names: &[String],
    kubeconfigs: &[String],
    start: impl Fn(&str, &str) -> T + Sync,
) -> Vec<T> {
    let batches = names.chunks(STARTED_AT_ONCE).zip(kubeconfigs.chunks(STARTED_AT_ONCE));
    let start_batch = |(names, kubeconfigs): (&[String], &[String])| {
        parallel::map(names.iter().zip(kubeconfigs), |(name, kubeconfig)| start(name, kubeconfig))
    };
    batches.flat_map(start_batch).collect()
}

/// Their renewals are spread over the period, as a real fleet's are.
pub fn start_clients(host: &Host, names: &[String], kubeconfigs: &[String], pace: Duration) -> Vec<Client> {
    let mut clients = for_each_node(names, kubeconfigs, |name, kubeconfig| {
        let mut client = Client::start(host, name, &["--kubeconfig", kubeconfig]);
        client.keep_watching(KUBELET_WATCHES);
        client
    });
    for client in &mut clients {
        client.keep_renewing(pace);
        sleep(pace / NODES as u32);
    }
    clients
}

/// The servers' CPU use in cores, and the quiet time that it covers.
///
/// One garbage collection more or less would be a large part of what the proxies add. So each server is made to
/// collect just before the time, and once as it ends; at this load it starts none of its own for two minutes.
fn servers_cpu(lab: &Lab) -> (f64, Range<Timestamp>) {
    let servers = lab.servers();
    let pids: Vec<_> = servers.iter().map(|server| server.process().pid).collect();
    let collect_garbage = || {
        for server in &servers {
            assert_eq!(server.api().get("/debug/pprof/heap?gc=1").status, 200);
        }
    };
    collect_garbage();
    let before = meter::cpu(&pids);
    let start = Timestamp::now();
    let length = trial::or(QUIET, secs(4));
    sleep(length);
    let quiet = start..Timestamp::now();
    collect_garbage();
    ((meter::cpu(&pids) - before) / length.as_secs_f64(), quiet)
}

fn accepted_each_second(servers: &[Server]) -> Vec<f64> {
    let accepted = || servers.iter().map(|server| meter::tcp_counter(server, "PassiveOpens")).sum::<f64>();
    let mut before = accepted();
    let in_a_second = |_| {
        sleep(secs(1));
        let now = accepted();
        now - std::mem::replace(&mut before, now)
    };
    (0..trial::or(AFTER_FAULT.as_secs(), 3)).map(in_a_second).collect()
}

fn peak_requests(lab: &Lab, since: Timestamp) -> usize {
    let requests = lab.requests(since);
    requests.chunk_by(|a, b| a.time.as_second() == b.time.as_second()).map(<[_]>::len).max().unwrap_or(0)
}
