//! All contenders renew every 50 ms and hold watches, while one fault strikes the server that they all use.

use std::slice;
use std::thread::sleep;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::attempts::{self, ExtraLoad, OUTAGE};
use crate::contender::{Contender, Kind, Lineup, RaceLab};
use crate::lab::{Experience, Fault, Lab, secs, tick, tick_through_elections, wait_until};
use crate::{election, results, trial};

const PACE: Duration = Duration::from_millis(50);
const WARM_UP: Duration = secs(2);
const SET_UPS: usize = 5;

#[derive(Serialize, Deserialize)]
pub struct Round {
    /// From the fault to the end of the observation.
    pub window: f64,
    /// In the order of [`Kind::ALL`].
    pub contenders: Vec<Experience>,
    /// leasegate's attempts for each write after the first.
    pub attempts: Option<f64>,
    /// From etcd's new leader to each contender's next renewal, which is `None` if the window ended first.
    pub after_election: Vec<Option<f64>>,
    /// While there was no quorum.
    pub surplus: Option<ExtraLoad>,
}

/// No fault, then each.
pub fn scenarios() -> impl Iterator<Item = Option<Fault>> {
    [None].into_iter().chain(Fault::ALL.map(Some))
}

pub fn name(scenario: Option<Fault>) -> String {
    scenario.map_or("none".to_owned(), |fault| fault.to_string())
}

pub fn servers(scenario: Option<Fault>) -> usize {
    if scenario == Some(Fault::TwoOfFive) { 5 } else { 3 }
}

pub fn race(race_lab: &RaceLab, scenario: Option<Fault>, rounds: usize, window: Duration) {
    let lacking = servers(scenario) - race_lab.lab.servers().len();
    if lacking > 0 {
        race_lab.lab.add_servers(lacking);
    }
    // A round without quorum is long, and the outage is nearly all of its figures.
    let rounds = if scenario == Some(Fault::QuorumLoss) { 1 } else { rounds };
    let mut finished = Vec::new();
    for _ in 0..rounds {
        finished.push(retry_set_up(|| round(race_lab, scenario, window)));
        results::save(&name(scenario), &finished);
        race_lab.lab.heal();
    }
}

/// Sets a round up again if it was called off. That is decided before its fault, so no result is ever dropped.
pub fn retry_set_up<T>(mut round: impl FnMut() -> Option<T>) -> T {
    (0..SET_UPS).find_map(|_| round()).expect("the contenders do not stay on the victim")
}

fn round(race_lab: &RaceLab, scenario: Option<Fault>, window: Duration) -> Option<Round> {
    let lab = &race_lab.lab;
    let start = Timestamp::now();
    let mut lineup = Lineup::start(race_lab);
    let ranking = lineup.ranking.clone();
    let survivor = ranking.last().unwrap();
    if let Some(fault) = scenario {
        lab.prepare(fault, &lineup.ranking);
    }
    // The member that is asked about the election, if there is to be one.
    let witness = match scenario {
        Some(Fault::LeaderPowerOff) => Some(survivor),
        Some(Fault::QuorumLoss) => Some(&ranking[0]),
        _ => None,
    };
    let _ticking = if witness.is_some() { tick_through_elections(survivor) } else { tick(survivor) };
    warm_up(lab, &mut lineup, start)?;
    if let Some(fault) = scenario {
        lab.strike(fault, &lineup.ranking);
    }
    let struck = Timestamp::now();
    let outage = (scenario == Some(Fault::QuorumLoss)).then(|| {
        sleep(trial::or(OUTAGE, secs(4)));
        lab.restore_quorum();
        struck..Timestamp::now()
    });
    let waiting_since = Instant::now();
    let elected = witness.map(|witness| election::wait(lab, witness));
    // Members that were apart can take longer than the window to reach each other again.
    let window_start = outage.as_ref().and(elected).unwrap_or(waiting_since);
    sleep((window_start + window).saturating_duration_since(Instant::now()));

    let proxy = slice::from_ref(&lineup.proxy);
    let after = |elected: Instant| {
        let wait = |contender: &Contender| Some((contender.client.renewal_after(elected)? - elected).as_secs_f64());
        lineup.contenders.iter().map(wait).collect()
    };
    let round = Round {
        window: Timestamp::now().duration_since(struck).as_secs() as f64,
        contenders: lineup.contenders.iter().map(|contender| contender.client.experience()).collect(),
        after_election: elected.map(after).unwrap_or_default(),
        attempts: attempts::per_write(proxy, struck, 1),
        surplus: outage.map(|outage| attempts::surplus(lab, proxy, outage)),
    };
    print(scenario, &round);
    Some(round)
}

/// Returns when every contender renews and watches smoothly on the victim, with nothing counted yet. It gives `None`
/// if one may have left the victim meanwhile, because a fault that misses proves nothing.
pub fn warm_up(lab: &Lab, lineup: &mut Lineup, start: Timestamp) -> Option<()> {
    for contender in &mut lineup.contenders {
        // As many as there are servers, so that one is on the victim even where each request takes the next server.
        contender.client.keep_watching(lineup.ranking.len());
        contender.client.keep_renewing(PACE);
    }
    let watches_ended = wait_until_steady(lineup);
    if watches_ended > 0 || !all_use_the_victim(lab, lineup, start) {
        eprintln!("a contender may have left the victim ({watches_ended} watches ended), so the round is set up again");
        return None;
    }
    for contender in &lineup.contenders {
        contender.client.reset();
    }
    Some(())
}

fn print(scenario: Option<Fault>, round: &Round) {
    for (kind, seen) in Kind::ALL.iter().zip(&round.contenders) {
        eprintln!(
            "{:16} {:20} delay {:6.3} s, deaf {:5.2} s, {} failures, {} watches ended, {} relists",
            name(scenario),
            kind.label(),
            seen.worst_delay,
            seen.worst_silence,
            seen.failures,
            seen.watches_ended,
            seen.relists
        );
    }
    if !round.after_election.is_empty() {
        eprintln!("{:16} after the election: {:.2?}", name(scenario), round.after_election);
    }
}

/// After the last round's fault, a server's connections to etcd can take seconds to retransmit. Returns how many
/// watches ended meanwhile.
fn wait_until_steady(lineup: &Lineup) -> usize {
    let seen = || lineup.contenders.iter().map(|contender| contender.client.experience());
    let ended = || seen().map(|seen| seen.watches_ended).sum::<usize>();
    let mut ended_before = 0;
    wait_until("all contenders to run smoothly", secs(90), || {
        ended_before += ended();
        for contender in &lineup.contenders {
            contender.client.reset();
        }
        sleep(WARM_UP);
        seen().all(|seen| seen.worst_delay < 0.5 && seen.worst_silence < 0.5)
    });
    ended_before + ended()
}

/// Whether each has opened a watch there since `start`, and has renewed there in the last second.
fn all_use_the_victim(lab: &Lab, lineup: &Lineup, start: Timestamp) -> bool {
    let lately = Timestamp::now() - secs(1);
    let mut requests = lab.requests(start);
    requests.retain(|request| request.server == lineup.ranking[0].name && !request.is_own());
    lineup.contenders.iter().all(|contender| {
        let has_sent = |verb, since| {
            requests.iter().any(|sent| sent.user == contender.node.user() && sent.verb == verb && sent.time >= since)
        };
        has_sent("watch", start) && has_sent("update", lately)
    })
}
