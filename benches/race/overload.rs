//! Real servers that are short of CPU, under ninety nodes or a hundred operators: a freeze must not leave them
//! overloaded once it ends.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::fleet::{for_each_node, start_clients};
use crate::idle::KUBELET_PACE;
use crate::lab::{Client, CpuLimit, FLOATING, Lab, Proxy, Signal, secs, words};
use crate::markdown::{row, table};
use crate::results::{self, load};
use crate::{meter, trial};

pub const PARTS: [&str; 3] = ["overload", "overload-balancer", "overload-sidecars"];
const NODES: usize = 90;
const OPERATORS: usize = 100;
const LEADER_PACE: Duration = secs(2);
const READ_PAUSE: Duration = secs(2);
const FREEZE: Duration = secs(15);
/// The servers have recovered once nine reads in ten take less than this, for [`STEADY`].
const PROMPT_READ: Duration = secs(1);
const STEADY: Duration = secs(6);
const LONGEST_RECOVERY: Duration = secs(60);
/// A load budget is full again after this much calm, and a full one can do most harm.
const REFILL: Duration = secs(25);
/// With a kubelet's period before it, a renewal this late turns the node NotReady.
const LATE: f64 = 30.0;

#[derive(Debug, Serialize, Deserialize)]
pub struct Case {
    busy: f64,
    freezes_etcd: bool,
    pub direct: Aftermath,
    pub proxied: Aftermath,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Aftermath {
    /// Seconds from the end of the freeze.
    pub recovery: f64,
    pub late_nodes: usize,
}

/// `part` is one of [`PARTS`]. Only the first tries servers that are less than 70 % busy.
pub fn measure(lab: &Lab, part: &str) {
    let busy: &[f64] = if part == PARTS[0] { trial::or(&[0.33, 0.5, 0.7], &[0.5]) } else { &[0.7] };
    let cases: Vec<_> = busy.iter().flat_map(|busy| [(*busy, false), (*busy, true)]).collect();
    lab.kubectl(&["annotate", "service", "kubernetes", "touched=true"]);
    let host = lab.host("fleet");
    lab.balance(&host);
    let has_sidecars = part == PARTS[2];
    let count = trial::or(if has_sidecars { OPERATORS } else { NODES }, 9);
    let names: Vec<_> = (0..count).map(|number| format!("node-{number}")).collect();
    let kubeconfig = |name| lab.kubeconfig(&format!("system:node:{name}"), "system:nodes", FLOATING);
    let kubeconfigs: Vec<_> =
        if has_sidecars { vec![operators_kubeconfig(lab); count] } else { names.iter().map(kubeconfig).collect() };
    let start_fleet = |kubeconfigs: &[String]| {
        let mut clients =
            start_clients(&host, &names, kubeconfigs, if has_sidecars { LEADER_PACE } else { KUBELET_PACE });
        for client in &mut clients {
            client.keep_reading(READ_PAUSE);
            sleep(READ_PAUSE / NODES as u32);
        }
        clients
    };
    let servers = lab.servers();
    let limits: Vec<_> = servers.iter().map(|server| CpuLimit::on(&server.process())).collect();
    let run_cases = |clients: &[Client], usual_cores: f64, pause: Duration| -> Vec<Aftermath> {
        let run = |(turn, &(busy, freezes_etcd)): (usize, &(f64, bool))| {
            if turn > 0 {
                sleep(pause);
            }
            for limit in &limits {
                limit.set(Some(usual_cores / busy));
            }
            // Each server takes its turn, since nodes are slow to return to one that has failed.
            let victim = if freezes_etcd { lab.etcd().clone() } else { servers[turn % servers.len()].process() };
            let aftermath = freeze(clients, |signal| victim.signal(signal));
            for limit in &limits {
                limit.set(None);
            }
            eprintln!("{busy} busy, etcd frozen {freezes_etcd}: {aftermath:.1?}");
            aftermath
        };
        cases.iter().enumerate().map(run).collect()
    };

    let clients = start_fleet(&kubeconfigs);
    let usual_cores = cores_of_one_server(lab);
    eprintln!("Each server takes {:.0} millicores under the direct fleet.", usual_cores * 1e3);
    let direct = run_cases(&clients, usual_cores, Duration::ZERO);
    drop(clients);

    let proxies = for_each_node(&names, &kubeconfigs, |name, kubeconfig| {
        let proxy = Proxy::start(&host, name, &["--kubeconfig", kubeconfig, "--listen", "127.0.0.1:0"]);
        proxy.wait_for_healthy(if part == PARTS[1] { 1 } else { servers.len() });
        proxy
    });
    let clients = start_fleet(&proxies.iter().map(Proxy::kubeconfig).collect::<Vec<_>>());
    let proxied = run_cases(&clients, usual_cores, trial::or(REFILL, Duration::ZERO));
    let case = |((busy, freezes_etcd), (direct, proxied))| Case { busy, freezes_etcd, direct, proxied };
    results::save(part, &cases.into_iter().zip(direct.into_iter().zip(proxied)).map(case).collect::<Vec<_>>());
}

/// A service account's token, with the rights that the chart gives every sidecar and those of [`Client`]'s own work.
fn operators_kubeconfig(lab: &Lab) -> String {
    lab.apply(include_str!("../../deploy/coordinator/readers.yaml"));
    lab.kubectl(&words("create clusterrole operator --verb=get,list,watch,create,update --resource=leases,services"));
    lab.kubectl(&words("create clusterrolebinding operator --clusterrole=operator --serviceaccount=default:default"));
    let token = lab.kubectl(&words("create token default"));
    lab.file("operator.conf", &lab.pki().kubeconfig_with(&[("token", token.trim())], FLOATING))
}

fn cores_of_one_server(lab: &Lab) -> f64 {
    let pids: Vec<_> = lab.servers().iter().map(|server| server.process().pid).collect();
    let length = trial::or(secs(20), secs(4));
    let before = meter::cpu(&pids);
    sleep(length);
    (meter::cpu(&pids) - before) / length.as_secs_f64() / pids.len() as f64
}

fn freeze(clients: &[Client], signal: impl Fn(Signal)) -> Aftermath {
    for client in clients {
        client.reset();
    }
    signal(Signal::STOP);
    sleep(trial::or(FREEZE, secs(3)));
    signal(Signal::CONT);
    let thawed = Instant::now();
    let mut last_slow = thawed;
    while last_slow.elapsed() < STEADY && thawed.elapsed() < LONGEST_RECOVERY {
        let since = Instant::now();
        sleep(secs(1));
        let under_way = clients.iter().flat_map(Client::reads).filter(|read| read.ended.is_none_or(|end| end > since));
        let are_slow: Vec<_> = under_way
            .map(|read| {
                read.ended.unwrap_or_else(Instant::now) - read.began > PROMPT_READ || (read.ended.is_some() && !read.ok)
            })
            .collect();
        if are_slow.iter().filter(|slow| **slow).count() * 10 > are_slow.len() {
            last_slow = Instant::now();
        }
    }
    let late_nodes = clients.iter().filter(|client| client.experience().worst_delay > LATE).count();
    Aftermath { recovery: (last_slow - thawed).as_secs_f64(), late_nodes }
}

/// The worst of `figure` over the cases that have been run.
pub fn worst_of(figure: fn(&Case) -> f64) -> Option<f64> {
    PARTS.into_iter().filter_map(load::<Vec<Case>>).flatten().map(|case| figure(&case)).reduce(f64::max)
}

pub fn as_table(parts: &[&str]) -> String {
    let of_part = |part: &str| {
        let lists = if part == PARTS[1] { "Only a balancer" } else { "Each server" };
        let Some(cases) = load::<Vec<Case>>(part) else { return vec![row(lists, [const { None }; 6])] };
        let of_case = |Case { busy, freezes_etcd, direct, proxied }: Case| {
            let frozen = if freezes_etcd { "etcd" } else { "One server" };
            let recovery = format!("{:.0}|{:.0}", proxied.recovery, direct.recovery);
            format!("{lists}|{:.0} %|{frozen}|{recovery}|{}|{}", busy * 100.0, proxied.late_nodes, direct.late_nodes)
        };
        cases.into_iter().map(of_case).collect()
    };
    let heading = "The cluster lists|Busy|Frozen|Recovery, s|Directly, s|Late clients|Directly";
    table(heading, parts.iter().copied().flat_map(of_part))
}
