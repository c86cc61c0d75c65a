//! Each contender at a kubelet's real pace: what it costs the node and the servers, and what a slowdown adds.

use std::thread::sleep;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::contender::{self, Contender, Field};
use crate::faults::attempts_per_write;
use crate::lab::{Fault, Lab, secs};
use crate::{meter, results};

pub const KUBELET_PACE: Duration = secs(10);
/// What a kubelet with no pods holds.
pub const KUBELET_WATCHES: usize = 5;
const SETTLING: Duration = secs(12);
const WINDOW: Duration = secs(90);

/// Rates are for each second.
#[derive(Debug, Serialize, Deserialize)]
pub struct Idle {
    /// In MiB.
    pub memory: f64,
    /// In percent of a core.
    pub cpu: f64,
    /// Requests that the client did not send.
    pub own_requests: f64,
    pub connections: f64,
    pub new_connections: f64,
    pub packets: f64,
    pub bytes: f64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Slowdown {
    pub healthy_attempts: f64,
    pub slow_attempts: f64,
}

pub fn measure() {
    let mut lab = Lab::start(3);
    lab.leases.stop();
    let mut field = Field::start(&lab, &contender::nodes(&lab));
    for contender in &mut field.contenders {
        contender.client.keep_watching(KUBELET_WATCHES);
        contender.client.keep_renewing(KUBELET_PACE);
    }
    sleep(SETTLING);

    let since = Timestamp::now();
    let before: Vec<_> = field.contenders.iter().map(counters).collect();
    sleep(WINDOW);
    let after: Vec<_> = field.contenders.iter().map(counters).collect();
    let requests = lab.requests(since);
    let figure = |(number, contender): (usize, &Contender)| {
        let rate = |counter: usize| (after[number][counter] - before[number][counter]) / WINDOW.as_secs_f64();
        let from_host = requests.iter().filter(|request| request.source == contender.node.ip.to_string());
        let own = from_host.filter(|request| request.is_own() || ["/readyz", "/healthz"].contains(&&*request.uri));
        let figure = Idle {
            memory: meter::pss(&contender.pids()),
            cpu: rate(0) * 100.0,
            own_requests: own.count() as f64 / WINDOW.as_secs_f64(),
            connections: contender.node.api_connections().len() as f64,
            new_connections: rate(1),
            packets: rate(2),
            bytes: rate(3),
        };
        eprintln!("{:18} {figure:.3?}", contender.node.name);
        figure
    };
    results::save("idle", &field.contenders.iter().enumerate().map(figure).collect::<Vec<_>>());
}

fn counters(contender: &Contender) -> [f64; 4] {
    let (packets, bytes) = meter::traffic(&contender.node);
    [meter::cpu(&contender.pids()), meter::tcp_counter(&contender.node, "ActiveOpens"), packets, bytes]
}

/// Attempts for each write of real kubelets, before and during slow storage.
pub fn measure_slowdown() {
    let lab = Lab::with_relays(3);
    let proxies = ["one", "two", "three"].map(|name| lab.proxied_node(name).1);
    let attempts = |since, skipped| {
        let each = proxies.iter().map(|proxy| attempts_per_write(proxy, since, skipped));
        each.sum::<f64>() / proxies.len() as f64
    };
    let since = Timestamp::now();
    lab.leases.wait_for_renewals("one", 3);
    let healthy_attempts = attempts(since, 0);
    let since = Timestamp::now();
    lab.strike(Fault::SlowStorage, &[]);
    lab.leases.wait_for_renewals("one", 5);
    let figure = Slowdown { healthy_attempts, slow_attempts: attempts(since, 1) };
    eprintln!("{figure:.2?}");
    results::save("slowdown", &figure);
}
