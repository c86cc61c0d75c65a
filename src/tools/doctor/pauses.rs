//! Reads from each server's etcd all through the examination, to catch a time when none of them could.

use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::facts::Pause;
use super::probe::read_storage;
use crate::k8s::client::{ApiClient, within};
use crate::k8s::resolve::HostPort;
use crate::policy::probe::ServerProbe;

const READ_INTERVAL: Duration = Duration::from_millis(150);
/// Once a read has waited this long, `/version` is probed to see whether the wait is for etcd.
const OVERDUE: Duration = Duration::from_millis(200);
const READ_TIMEOUT: Duration = Duration::from_secs(20);

/// The reads stop when this is dropped.
pub struct PauseMonitor {
    start: Instant,
    readers: JoinSet<()>,
    logs: Vec<(HostPort, watch::Receiver<PauseLog>)>,
}

#[derive(Default)]
struct PauseLog {
    /// Since when no read has returned, and whether the server has answered something else meanwhile.
    waiting: Option<(Instant, bool)>,
    longest: Option<Pause>,
}

impl PauseMonitor {
    pub fn new() -> Self {
        Self { start: Instant::now(), readers: JoinSet::new(), logs: Vec::new() }
    }

    pub fn follow(&mut self, address: HostPort, client: ApiClient) {
        let (log, reader) = watch::channel(PauseLog::default());
        self.logs.push((address, reader));
        self.readers.spawn(keep_reading(client, log, self.start));
    }

    pub fn longest(&self, address: &HostPort) -> Option<Pause> {
        let (_, log) = self.logs.iter().find(|(known, _)| known == address)?;
        log.borrow().longest_so_far(self.start, false)
    }
}

impl PauseLog {
    fn longest_so_far(&self, start: Instant, ended: bool) -> Option<Pause> {
        let current = self.waiting.map(|(since, server_answered)| Pause {
            start_seconds: (since - start).as_secs_f64(),
            seconds: since.elapsed().as_secs_f64(),
            ended,
            server_answered,
        });
        self.longest.into_iter().chain(current).max_by(|a, b| a.seconds.total_cmp(&b.seconds))
    }
}

async fn keep_reading(client: ApiClient, log: watch::Sender<PauseLog>, start: Instant) {
    loop {
        log.send_modify(|log| log.waiting = log.waiting.or(Some((Instant::now(), false))));
        let read = tokio::select! {
            biased;
            read = read_storage(&client, READ_TIMEOUT) => read,
            never = rule_out_the_network(&client, &log) => never,
        };
        match read {
            Err(error) if error.is_denial() => {
                log.send_modify(|log| log.waiting = None);
                return;
            }
            // A full server says nothing of etcd.
            Err(error) if let Some(pause) = error.throttled_for() => {
                log.send_modify(|log| log.waiting = None);
                sleep(pause).await;
            }
            Err(_) => {}
            Ok(()) => {
                log.send_modify(|log| *log = PauseLog { waiting: None, longest: log.longest_so_far(start, true) })
            }
        }
        sleep(READ_INTERVAL).await;
    }
}

/// If a request that needs no etcd comes back well before the read does, the wait is etcd's. Never returns.
async fn rule_out_the_network<T>(client: &ApiClient, log: &watch::Sender<PauseLog>) -> T {
    sleep(OVERDUE).await;
    let asked = Instant::now();
    if within(READ_TIMEOUT, client.probe(ServerProbe::Version)).await.is_ok() {
        sleep(OVERDUE.max(asked.elapsed())).await;
        log.send_modify(|log| log.waiting = log.waiting.map(|(since, _)| (since, true)));
    }
    std::future::pending().await
}
