//! The history of every Lease, read from the objects themselves through whichever server is sound.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;

use super::Cluster;
use super::wait::{Background, secs, wait_for, wait_until};

/// Shorter than the 2 s at which leaders renew, so that no renewal is missed.
const POLL: Duration = Duration::from_millis(700);
/// A kubelet renews 10 to 10.4 s after its last renewal.
const NEARLY_DUE: Duration = Duration::from_millis(9700);

/// Leases go by name alone, whatever their namespace.
pub struct Leases {
    observer: Arc<Observer>,
    polling: Option<Background>,
}

struct Observer {
    cluster: Arc<Cluster>,
    turn: AtomicUsize,
    renewals: Mutex<HashMap<String, BTreeSet<Timestamp>>>,
}

impl Leases {
    pub(super) fn observe(cluster: Arc<Cluster>) -> Leases {
        let observer = Arc::new(Observer { cluster, turn: AtomicUsize::new(0), renewals: Mutex::default() });
        let polled = observer.clone();
        Leases { observer, polling: Some(Background::every(POLL, move || polled.poll())) }
    }

    /// Ends the polling, which a measure of CPU time or latency would feel.
    pub fn stop(&mut self) {
        self.polling = None;
    }

    /// Each `renewTime` that the Lease has had, oldest first.
    pub fn renewals(&self, name: &str) -> Vec<Timestamp> {
        self.observer.renewals.lock().unwrap().get(name).into_iter().flatten().copied().collect()
    }

    /// The longest time without a renewal, from the last one before `since` until now.
    #[track_caller]
    pub fn longest_gap(&self, name: &str, since: Timestamp) -> Duration {
        let now = Timestamp::now();
        self.observer.poll();
        let mut times = self.renewals(name);
        assert!(!times.is_empty(), "the Lease {name} was never seen");
        times.push(now.max(times[times.len() - 1]));
        let gaps = times.windows(2).filter(|pair| pair[1] >= since);
        gaps.map(|pair| pair[1].duration_since(pair[0]).unsigned_abs()).max().unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_until_seen(&self, name: &str, limit: Duration) {
        wait_until(&format!("a first Lease of {name}"), limit, || !self.renewals(name).is_empty());
    }

    /// Waits for `count` renewals that begin after this call. The first may be up to a minute late.
    #[track_caller]
    pub fn wait_for_renewals(&self, name: &str, count: usize) {
        let start = Timestamp::now();
        wait_until(&format!("{count} renewals of {name}"), secs(60 + 11 * count as u64), || {
            self.renewals(name).iter().filter(|time| **time > start).count() >= count
        });
    }

    /// Returns just before a kubelet's next renewal, the worst moment for a fault, with the time.
    #[track_caller]
    pub fn wait_until_due(&self, name: &str) -> Timestamp {
        // A kubelet that has just restarted has renewed out of turn, perhaps since the last look.
        self.observer.poll();
        let pause = wait_for(&format!("a renewal of {name}"), secs(90), || {
            let due = *self.renewals(name).last()? + NEARLY_DUE;
            Duration::try_from(due.duration_since(Timestamp::now())).ok()
        });
        std::thread::sleep(pause);
        Timestamp::now()
    }
}

impl Observer {
    /// Asks the servers in turn, in case a test has broken one by its own means.
    fn poll(&self) {
        let servers = self.cluster.sound_servers();
        let Some(server) = servers.get(self.turn.fetch_add(1, Ordering::Relaxed) % servers.len().max(1)) else {
            return;
        };
        let mut api = server.api();
        api.timeout = secs(2);
        let Ok(reply) = api.try_get("/apis/coordination.k8s.io/v1/leases?resourceVersion=0") else { return };
        for lease in reply.json()["items"].as_array().into_iter().flatten() {
            if let (Some(name), Some(time)) = (lease["metadata"]["name"].as_str(), lease["spec"]["renewTime"].as_str())
            {
                self.renewals.lock().unwrap().entry(name.to_owned()).or_default().insert(time.parse().unwrap());
            }
        }
    }
}
