//! All contenders renew every 50 ms and hold watches, while one fault strikes the server that they all use.

use std::thread::sleep;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::contender::{self, Field, Kind};
use crate::lab::{Experience, Fault, Lab, Node, Proxy, secs, tick, wait_until};
use crate::results;

const PACE: Duration = Duration::from_millis(50);
const WARM_UP: Duration = secs(2);

#[derive(Serialize, Deserialize)]
pub struct Round {
    pub window: f64,
    /// In the order of [`Kind::ALL`].
    pub contenders: Vec<Experience>,
    /// leasegate's attempts for each write after the first.
    pub attempts: f64,
}

/// No fault, then each.
pub fn scenarios() -> impl Iterator<Item = Option<Fault>> {
    [None].into_iter().chain(Fault::ALL.map(Some))
}

pub fn name(scenario: Option<Fault>) -> String {
    scenario.map_or("none".to_owned(), |fault| fault.to_string())
}

pub fn race(scenarios: &[Option<Fault>], rounds: usize, window: Duration) {
    for servers in [3, 5] {
        let fitting: Vec<_> = scenarios.iter().filter(|f| (**f == Some(Fault::TwoOfFive)) == (servers == 5)).collect();
        if fitting.is_empty() {
            continue;
        }
        let mut lab = Lab::with_relays(servers);
        lab.leases.stop();
        let nodes = contender::nodes(&lab);
        for scenario in fitting {
            let rounds: Vec<_> = (0..rounds).map(|_| round(&lab, &nodes, *scenario, window)).collect();
            results::save(&name(*scenario), &rounds);
        }
    }
}

fn round(lab: &Lab, nodes: &[Node; 6], scenario: Option<Fault>, window: Duration) -> Round {
    let start = Timestamp::now();
    let mut field = Field::start(lab, nodes);
    let ticking = tick(field.ranking.last().unwrap());
    for contender in &mut field.contenders {
        // As many as there are servers, so that one is on the victim even where each request takes the next server.
        contender.client.keep_watching(field.ranking.len());
        contender.client.keep_renewing(PACE);
    }
    wait_until_steady(&field);
    assert_all_use_the_victim(lab, &field, start);

    field.contenders.iter().for_each(|contender| contender.client.reset());
    if let Some(fault) = scenario {
        lab.strike(fault, &field.ranking);
    }
    let struck = Timestamp::now();
    sleep(window);
    let contenders: Vec<_> = field.contenders.iter().map(|contender| contender.client.experience()).collect();
    let attempts = attempts_per_write(&field.proxy, struck, 1);

    for (kind, seen) in Kind::ALL.iter().zip(&contenders) {
        eprintln!(
            "{:13} {:20} delay {:6.3} s, deaf {:5.2} s, {} failures, {} watches ended, {} relists",
            name(scenario),
            kind.label(),
            seen.worst_delay,
            seen.worst_silence,
            seen.failures,
            seen.watches_ended,
            seen.relists
        );
    }
    drop((field, ticking));
    lab.heal();
    Round { window: window.as_secs_f64(), contenders, attempts }
}

/// After the last round's fault, a server's connections to etcd can take seconds to retransmit.
fn wait_until_steady(field: &Field) {
    wait_until("all contenders to run smoothly", secs(90), || {
        field.contenders.iter().for_each(|contender| contender.client.reset());
        sleep(WARM_UP);
        let mut seen = field.contenders.iter().map(|contender| contender.client.experience());
        seen.all(|seen| seen.worst_delay < 0.5 && seen.worst_silence < 0.5)
    });
}

/// A fault that misses proves nothing.
fn assert_all_use_the_victim(lab: &Lab, field: &Field, since: Timestamp) {
    let mut requests = lab.requests(since);
    requests.retain(|request| request.server == field.ranking[0].name && !request.is_own());
    for contender in &field.contenders {
        for verb in ["update", "watch"] {
            let hit = requests.iter().any(|request| request.user == contender.node.user() && request.verb == verb);
            assert!(hit, "{} sent no {verb} to the victim", contender.node.name);
        }
    }
}

pub fn attempts_per_write(proxy: &Proxy, since: Timestamp, skipped: usize) -> f64 {
    let requests = proxy.journal("lease", since);
    let writes = requests.iter().filter(|request| request["method"] == "PUT").skip(skipped);
    let attempts: Vec<_> = writes.map(|write| write["attempts"].as_array().unwrap().len()).collect();
    attempts.iter().sum::<usize>() as f64 / attempts.len() as f64
}
