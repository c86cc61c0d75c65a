//! What the tasks of one serving process share.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::task::TaskTracker;

use super::admission::{Admission, ConnectionPermit, descriptor_share};
use super::lease::Leases;
use super::options::Options;
use super::settings::Settings;
use crate::base::staging::Stage;
use crate::k8s::budget::Trust;
use crate::k8s::credentials::serving::{KUBECONFIG, ServingCertificate};
use crate::telemetry::journal::Journal;
use crate::telemetry::metrics::Metrics;
use crate::telemetry::route::WatchdogCounters;
use crate::telemetry::status::DrillStatus;
use crate::upstream::Backends;

/// A watchdog that has been silent for this long is gone, and its last counters no longer hold.
const WATCHDOG_COUNTERS_TTL: Duration = Duration::from_secs(30);

pub struct ProxyState {
    pub options: Options,
    pub settings: Settings,
    pub serving: ServingCertificate,
    pub backends: Arc<Backends>,
    pub journal: Journal,
    pub metrics: Arc<Metrics>,
    pub admission: Admission,
    pub leases: Leases,
    pub started: (Instant, jiff::Timestamp),
    pub restarts: AtomicU64,
    pub stage: Stage,
    /// The drill that is running, or else the last one.
    pub drill: Mutex<Option<DrillStatus>>,
    pub drill_is_cancelled: AtomicBool,
    /// Callers' connections, which a shutdown waits for.
    pub connections: TaskTracker,
    /// The kubeconfig that we wrote for the client now names another server.
    pub kubeconfig_rewritten: AtomicBool,
    /// The API server to which another container of a sidecar's pod has lately been connected.
    pub direct_connection: Mutex<Option<SocketAddr>>,
    /// The listener is bound to the client's port.
    pub has_port: AtomicBool,
    /// The counters that the watchdog last reported, and when.
    pub watchdog_counters: Mutex<Option<(Instant, WatchdogCounters)>>,
    /// The sets of files whose disk does not answer.
    pub hung_files: Mutex<BTreeSet<&'static str>>,
}

impl ProxyState {
    pub fn kubeconfig(&self) -> PathBuf {
        self.options.dir.join(KUBECONFIG)
    }

    /// Sleeps for one `reload_interval`.
    pub async fn pause(&self) {
        sleep(self.settings.live.load().reload_interval).await;
    }

    pub fn promote(&self, permit: &ConnectionPermit, trust: Trust) {
        if permit.trust() < trust {
            self.admission.promote(permit, trust, self.stranger_limit());
        }
    }

    /// Each stranger can cost several descriptors, and most of them must stay free for the client.
    pub fn stranger_limit(&self) -> usize {
        self.settings.live.load().max_strangers.min(descriptor_share()).max(1) as usize
    }

    pub fn recent_watchdog_counters(&self) -> Option<WatchdogCounters> {
        self.watchdog_counters
            .lock()
            .clone()
            .filter(|(at, _)| at.elapsed() < WATCHDOG_COUNTERS_TTL)
            .map(|(_, counters)| counters)
    }
}
