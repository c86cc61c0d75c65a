//! The API servers: which there are, how each is doing, and how a request reaches one.
//!
//! [`Backends`] only joins the parts. The [`Monitor`] holds the health core and publishes its ranking, the [`Router`]
//! sends requests by that ranking, and discovery and the drains report to the monitor.

mod backend;
pub mod client;
pub mod discovery;
pub mod drains;
mod internal_client;
mod monitor;
mod relayed;
pub mod routing;
mod snapshot;
mod store;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

pub use self::backend::{Backend, LeaveSignals};
use self::discovery::{NameResolver, ServerListPoller};
use self::drains::{DrainTable, DrainWatcher};
use self::internal_client::InternalClient;
use self::monitor::{HealthDriver, Monitor};
pub use self::relayed::RelayCloseReason;
use self::relayed::Relayer;
use self::routing::Router;
use self::snapshot::Snapshot;
pub use self::snapshot::{BackendEvent, Observer};
pub use self::store::{BACKENDS, StateStore};
use crate::base::config::Live;
use crate::base::network::Network;
use crate::base::tasks::Tasks;
use crate::health::{Core, HealthEvent, NodeIdentity};
use crate::k8s::budget::{Budget, Trust};
use crate::k8s::credentials::Reloader;
use crate::k8s::resolve::HostPort;
use crate::k8s::transport::{Dialler, Outbound, Pool};
use crate::policy::skew::{Minor, Needs};

pub struct UpstreamOptions {
    pub reloader: Arc<Reloader>,
    pub config: Live,
    pub network: Arc<dyn Network>,
    /// Each `--backend`.
    pub configured: Vec<HostPort>,
    /// Holds newer copies of /etc/hosts and /etc/resolv.conf than a pod has.
    pub host_files: Option<PathBuf>,
    /// Overrides what the client's requests say.
    pub client_version: Option<Minor>,
    /// Where backends and drains are remembered.
    pub store: Option<Arc<StateStore>>,
    pub follows_drains: bool,
    pub observer: Observer,
}

pub struct Backends {
    pub reloader: Arc<Reloader>,
    pub budget: Arc<Budget>,
    pub monitor: Arc<Monitor>,
    pub router: Router,
    pub relayer: Relayer,
    pub internal: Arc<InternalClient>,
    pub list: Arc<ServerListPoller>,
    pub drains: Arc<DrainTable>,
    /// The background tasks. Stopping them also ends every watch.
    pub tasks: Tasks,
}

impl Backends {
    pub fn start(setup: UpstreamOptions) -> Arc<Self> {
        let UpstreamOptions {
            reloader,
            config,
            network,
            configured,
            host_files,
            client_version,
            store,
            follows_drains,
            observer,
        } = setup;
        let needs = Needs::of_user(&reloader.current().client, client_version);
        let core = Core::new(node_identity(&reloader, network.clone()), needs, fastrand::u64(..), Instant::now());
        let monitor = Arc::new(Monitor::new(core, Snapshot::new(observer), config.clone(), network.clone()));
        let (opened, openings) = tokio::sync::mpsc::unbounded_channel();
        let relayer = Relayer {
            monitor: monitor.clone(),
            network: network.clone(),
            config: config.clone(),
            opened: opened.clone(),
        };
        let outbound =
            Outbound { dialler: Dialler::new(network.clone(), config.clone()), reloader: reloader.clone(), opened };
        let budget = Budget::new(&config);
        let internal = Arc::new(InternalClient::new(
            Pool::for_client(Arc::new(outbound), budget.open(Trust::Client)),
            reloader.clone(),
        ));
        let drains = Arc::new(DrainTable::open(monitor.clone(), config.clone(), network.clone(), store.clone()));
        let list = Arc::new(ServerListPoller::new(monitor.clone(), internal.clone(), config.clone()));
        let names = NameResolver { reloader: reloader.clone(), configured, host_files };
        let remembered = store.as_deref().map(discovery::recall).unwrap_or_default();
        monitor.send(HealthEvent::InitialMembers(remembered, names.unresolved()));

        let tasks = Tasks::default();
        tasks
            .spawn("health checks", HealthDriver::new(monitor.clone(), internal.clone(), config.clone()).run(openings));
        tasks.spawn("name lookups", names.follow(monitor.clone(), config.clone()));
        tasks.spawn("discovery", list.clone().follow());
        tasks.spawn("the expiry of drains", drains.clone().expire());
        if let Some(store) = store {
            tasks.spawn("remembering backends", discovery::remember(monitor.clone(), store.clone()));
            tasks.spawn("writing state", store.write());
        }
        if follows_drains {
            let monitor = monitor.clone();
            let internal = internal.clone();
            let table = drains.clone();
            let config = config.clone();
            tasks.spawn("the cluster's drains", DrainWatcher { monitor, internal, table, config, network }.follow());
        }
        let router = Router::new(monitor.clone(), internal.clone(), config, client_version, tasks.stopping.clone());
        Arc::new(Self { reloader, budget, monitor, router, relayer, internal, list, drains, tasks })
    }

    /// Waits, for at most `limit`, until the first list has been read and its servers checked.
    pub async fn settled(&self, limit: Duration) {
        self.monitor.snapshot.wait_until(limit, || self.monitor.is_settled()).await;
    }
}

/// Each node hashes to an order of its own, which spreads a fleet with no coordination.
fn node_identity(reloader: &Reloader, network: Arc<dyn Network>) -> NodeIdentity {
    let credentials = reloader.current();
    // Pods that share a service account differ in their host name.
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let name = if credentials.node.is_some() { credentials.client.clone() } else { host + &credentials.client };
    NodeIdentity { name, is_local: Box::new(move |ip| network.is_local(ip)) }
}
