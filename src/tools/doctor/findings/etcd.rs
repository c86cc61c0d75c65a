//! What is wrong with etcd as a whole, which shows in all API servers waiting for it at once.

use super::finding::{DoctorFinding, seconds};
use super::servers::SLOW_STORAGE_MS;
use crate::tools::doctor::facts::{Facts, Pause, ServerFacts};

/// etcd's members wait a second for their leader, and the doctor may notice a little late.
const SHORTEST_ELECTION: f64 = 0.6;
/// Enough for a split vote or two.
const LONGEST_ELECTION: f64 = 5.0;
const ADVICE: &str =
    "Bring etcd's members back, or mend the network between them; restarting API servers will not help";

pub fn diagnose(facts: &Facts) -> Option<DoctorFinding> {
    let servers: Vec<_> = facts.servers.iter().filter(|server| !server.entry).collect();
    // With one server, its own trouble cannot be told from etcd's.
    if servers.len() < 2 {
        return None;
    }
    let answering: Vec<_> = servers.into_iter().filter(|server| server.unreachable.is_none()).collect();
    let pause = shared_pause(&answering);
    let none_read = !answering.is_empty() && answering.iter().all(|server| server.storage_error.is_some());
    if none_read && pause.is_none_or(|pause| !pause.ended) {
        let message = format!("No API server can read from etcd, so it has lost its quorum or is down. {ADVICE}.");
        return Some(DoctorFinding::critical("quorum_lost", "cluster", message));
    }
    // Storage that is always slow has a finding for each server.
    if answering.iter().filter_map(|server| server.storage_ms).reduce(f64::min) >= Some(SLOW_STORAGE_MS) {
        return None;
    }
    let pause = pause.filter(|pause| pause.server_answered && pause.seconds >= SHORTEST_ELECTION)?;
    let lasting = if pause.ended { "just now" } else { "so far" };
    let seen = format!("No API server could read from etcd for {} {lasting}", seconds(pause.seconds));
    Some(match (pause.seconds > LONGEST_ELECTION, pause.ended) {
        (true, false) => {
            DoctorFinding::critical("quorum_lost", "cluster", format!("{seen}: it has no quorum. {ADVICE}."))
        }
        (true, true) => {
            let message = format!("{seen}, as when it has lost its quorum. It is back; read its members' logs.");
            DoctorFinding::warning("quorum_lost", "cluster", message)
        }
        (false, _) => {
            let message = format!(
                "{seen}, as when it elects a new leader. One election is normal when the leader's host goes; \
                 if they recur, look at etcd's disks and network."
            );
            DoctorFinding::warning("etcd_election", "cluster", message)
        }
    })
}

/// The time in which all of `servers` waited. It ends with the pause of the first to recover.
fn shared_pause(servers: &[&ServerFacts]) -> Option<Pause> {
    let pauses: Vec<_> = servers.iter().map(|server| server.storage_pause).collect::<Option<_>>()?;
    let end = |pause: &Pause| pause.start_seconds + pause.seconds;
    let start_seconds = pauses.iter().map(|pause| pause.start_seconds).reduce(f64::max)?;
    let first_back = pauses.iter().filter(|pause| pause.ended).min_by(|a, b| end(a).total_cmp(&end(b)));
    let decisive = first_back.or(pauses.iter().find(|pause| pause.server_answered))?;
    Some(Pause { start_seconds, seconds: end(decisive) - start_seconds, ..*decisive })
        .filter(|shared| shared.seconds > 0.0)
}
