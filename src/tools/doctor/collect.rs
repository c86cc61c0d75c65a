//! Gathers the facts, on a schedule that no server can hold up.

use std::cell::RefCell;
use std::time::Duration;

use futures_util::future::{FutureExt, join_all};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::core::ObjectList;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::api;
use super::facts::{Facts, ServerFacts};
use super::leases::{self, LeaseSnapshot};
use super::pauses::PauseMonitor;
use super::probe::{self, CacheCanary};
use super::{servers, workloads};
use crate::k8s::client::{ApiClient, ApiError};
use crate::k8s::resolve::HostPort;
use crate::tools::cluster::{ClusterAccess, ServerRole};
use crate::tools::drain::notices::{self, Notices};

const LEASES: &str = "/apis/coordination.k8s.io/v1/leases";
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(7);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Kubelets and API servers renew at least once in this time.
const WATCH_FOR: Duration = Duration::from_secs(11);
/// When probes end, counted from the start. It is late, to tell slow storage from none.
const PROBE_UNTIL: Duration = Duration::from_secs(9);
/// When the watching ends at the latest, counted from the start.
const WATCH_UNTIL: Duration = Duration::from_secs(12);
/// The deadline of the second snapshot, counted from the start.
const READ_UNTIL: Duration = Duration::from_secs(15);
/// The Nodes are the one large read, so it starts this much before the watching ends.
const NODES_EARLY: Duration = Duration::from_secs(3);

pub async fn collect_facts(access: &ClusterAccess, entries: &[HostPort], given: &[HostPort]) -> Facts {
    let pauses = RefCell::new(PauseMonitor::new());
    let mut facts = gather(access, entries, given, &pauses).await;
    for server in &mut facts.servers {
        server.storage_pause = pauses.borrow().longest(&server.address);
    }
    facts
}

async fn gather(
    access: &ClusterAccess,
    entries: &[HostPort],
    given: &[HostPort],
    pauses: &RefCell<PauseMonitor>,
) -> Facts {
    let start = Instant::now();
    let inventory = servers::find(access, entries, given, DISCOVERY_TIMEOUT).await;
    let mut unread = Vec::new();
    let inventory = record_if_unread(&mut unread, "the list of API servers", inventory).unwrap_or_default();
    let mut servers = servers::to_examine(&inventory, entries, given);

    let (connected, connections) = watch::channel(Vec::new());
    let examinations = servers.iter_mut().map(async |server| {
        let role = if entries.contains(&server.address) { ServerRole::Entry } else { ServerRole::ApiServer };
        if !access.verifies && role == ServerRole::ApiServer && !given.contains(&server.address) {
            server.unreachable =
                Some("the kubeconfig verifies no server, so its credentials go only to its own".into());
            return None;
        }
        let client = match api::connect(access, &server.address, role, CONNECT_TIMEOUT).await {
            Ok(client) => client,
            Err(error) => {
                server.unreachable = Some(error.to_string());
                return None;
            }
        };
        connected.send_modify(|all| all.push(client.clone()));
        pauses.borrow_mut().follow(server.address.clone(), client.clone());
        let clock = probe::examine(server, &client, start + PROBE_UNTIL).await;
        Some((client, clock))
    });
    let (examined, first) = tokio::join!(join_all(examinations), first_snapshot(connections, start + PROBE_UNTIL));
    let mut working: Vec<_> = (servers.iter_mut().zip(&examined))
        .filter_map(|(server, examined)| Some((server.storage_ms?, server, examined.as_ref()?.0.clone())))
        .collect();
    working.sort_by(|a, b| a.0.total_cmp(&b.0));
    let sources: Vec<_> = working.iter().map(|(_, _, client)| client.clone()).collect();
    let Some(first) = record_if_unread(&mut unread, "the Leases", first) else {
        return Facts { servers, unread, ..Facts::default() };
    };

    let end = (first.at + WATCH_FOR).min(start + WATCH_UNTIL);
    let deadline = start + READ_UNTIL;
    let leaders = leases::to_facts(&first, &first, Timestamp::now()).leaders;
    let (notices, workloads, nodes, leases) = tokio::join!(
        api::get_from_any(&sources, notices::PATH, Duration::from_secs(1), end),
        workloads::find(&sources, &leaders, end),
        sleep_until(end - NODES_EARLY).then(|()| read_nodes(&sources, deadline)),
        sleep_until(end).then(|()| read_leases(&sources, deadline)),
    );
    let Some((leases, at)) = record_if_unread(&mut unread, "the Leases", leases) else {
        return Facts { servers, unread, ..Facts::default() };
    };
    let second =
        LeaseSnapshot { leases, nodes: record_if_unread(&mut unread, "the Nodes", nodes).unwrap_or_default(), at };
    let notices = record_if_unread(&mut unread, "the drains", notices).unwrap_or_default();
    let workloads = record_if_unread(&mut unread, "the leaders' pods", workloads).unwrap_or_default();
    // By the slowest clock, no Lease looks older than it is, whichever server stamped it.
    let clocks = examined.iter().flatten().filter_map(|(_, clock)| *clock);
    let now = clocks
        .filter_map(|(time, received_at)| time.checked_add(received_at.elapsed()).ok())
        .min()
        .unwrap_or_else(Timestamp::now);

    examine_caches(working.into_iter().map(|(_, server, client)| (server, client)), &second.leases, &second.nodes)
        .await;
    Facts { servers, unread, workloads, notices: Notices::of(&notices, now), ..leases::to_facts(&first, &second, now) }
}

/// Asks the servers that connect promptly, so that those that hang do not put off the start of the watching.
async fn first_snapshot(
    mut connections: watch::Receiver<Vec<ApiClient>>,
    deadline: Instant,
) -> Result<LeaseSnapshot, ApiError> {
    let start = Instant::now();
    timeout_at(start + CONNECT_TIMEOUT, connections.wait_for(|all| !all.is_empty())).await.ok();
    // The other healthy servers connect in about the same time.
    tokio::time::sleep(start.elapsed().max(Duration::from_millis(100))).await;
    let clients = connections.borrow().clone();
    let deadline = deadline.max(start + CONNECT_TIMEOUT * 2);
    let (leases, nodes) = tokio::join!(read_leases(&clients, deadline), read_nodes(&clients, deadline));
    let (leases, at) = leases?;
    // The Nodes are optional here: they only add to what the second snapshot shows.
    Ok(LeaseSnapshot { leases, nodes: nodes.unwrap_or_default(), at })
}

async fn read_leases(clients: &[ApiClient], deadline: Instant) -> Result<(Vec<Lease>, Instant), ApiError> {
    let list: ObjectList<Lease> = api::get_from_any(clients, LEASES, Duration::from_millis(200), deadline).await?;
    Ok((list.items, Instant::now()))
}

async fn read_nodes(clients: &[ApiClient], deadline: Instant) -> Result<Vec<Node>, ApiError> {
    let list: ObjectList<Node> = api::get_from_any(clients, "/api/v1/nodes", Duration::from_secs(1), deadline).await?;
    Ok(list.items)
}

async fn examine_caches(
    servers: impl Iterator<Item = (&mut ServerFacts, ApiClient)>,
    leases: &[Lease],
    nodes: &[Node],
) {
    let canaries: Vec<_> =
        CacheCanary::newest("leases", leases).into_iter().chain(CacheCanary::newest("nodes", nodes)).collect();
    let system = leases.iter().filter(|lease| lease.namespace().as_deref() == Some("kube-system"));
    let newest = system.filter_map(leases::written).max();
    join_all(servers.map(async |(server, client)| probe::examine_cache(server, &client, &canaries, newest).await))
        .await;
}

fn record_if_unread<T>(
    unread: &mut Vec<(&'static str, String)>,
    what: &'static str,
    result: Result<T, ApiError>,
) -> Option<T> {
    if let Err(error) = &result {
        unread.push((what, error.to_string()));
    }
    result.ok()
}
