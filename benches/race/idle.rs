//! Each contender at a kubelet's real pace: what it costs the node and the servers.

use std::thread::sleep;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::contender::{Contender, Lineup, RaceLab};
use crate::lab::secs;
use crate::{meter, results, trial};

pub const KUBELET_PACE: Duration = secs(10);
/// What a kubelet with no pods holds.
pub const KUBELET_WATCHES: usize = 5;
const SETTLING: Duration = secs(12);
/// A whole number of most of the proxies' intervals, so that it matters little when it begins.
const WINDOW: Duration = secs(60);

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

pub fn measure(race_lab: &RaceLab) {
    let window = trial::or(WINDOW, secs(3));
    let mut lineup = Lineup::start(race_lab);
    for contender in &mut lineup.contenders {
        contender.client.keep_watching(KUBELET_WATCHES);
        contender.client.keep_renewing(KUBELET_PACE);
    }
    sleep(trial::or(SETTLING, secs(1)));

    let since = Timestamp::now();
    let before: Vec<_> = lineup.contenders.iter().map(counters).collect();
    sleep(window);
    let after: Vec<_> = lineup.contenders.iter().map(counters).collect();
    let requests = race_lab.lab.requests(since);
    let figure = |(number, contender): (usize, &Contender)| {
        let rate = |counter: usize| (after[number][counter] - before[number][counter]) / window.as_secs_f64();
        let from_host = requests.iter().filter(|request| request.source == contender.node.ip.to_string());
        let own = from_host.filter(|request| request.is_own() || ["/readyz", "/healthz"].contains(&&*request.uri));
        let figure = Idle {
            memory: meter::pss(&contender.pids()),
            cpu: rate(0) * 100.0,
            own_requests: own.count() as f64 / window.as_secs_f64(),
            connections: contender.node.api_connections().len() as f64,
            new_connections: rate(1),
            packets: rate(2),
            bytes: rate(3),
        };
        eprintln!("{:18} {figure:.3?}", contender.node.name);
        figure
    };
    results::save("idle", &lineup.contenders.iter().enumerate().map(figure).collect::<Vec<_>>());
}

fn counters(contender: &Contender) -> [f64; 4] {
    let (packets, bytes) = meter::traffic(&contender.node);
    [meter::cpu(&contender.pids()), meter::tcp_counter(&contender.node, "ActiveOpens"), packets, bytes]
}
