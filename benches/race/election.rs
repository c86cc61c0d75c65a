//! When etcd has a leader again, by its own account.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::lab::{Lab, Server, secs};

const POLL: Duration = Duration::from_millis(10);
const LIMIT: Duration = secs(60);

/// Waits until the etcd member of `witness` follows a leader that no fault has struck. Returns the last moment at which
/// it was known not to, so that the error counts against the contenders.
pub fn wait(lab: &Lab, witness: &Server) -> Instant {
    let sound = lab.sound_servers();
    let start = Instant::now();
    let mut leaderless = start;
    loop {
        let asked = Instant::now();
        if lab.etcd_leader_seen_by(witness).is_some_and(|leader| sound.iter().any(|server| server.ip == leader.ip)) {
            return leaderless;
        }
        leaderless = asked;
        assert!(start.elapsed() < LIMIT, "etcd elected no leader");
        sleep(POLL);
    }
}
