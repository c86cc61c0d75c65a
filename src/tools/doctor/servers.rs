//! Which API servers the cluster has, or should have.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{join, select_ok};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::core::ObjectList;
use tokio::time::{Instant, sleep};

use super::api;
use super::facts::ServerFacts;
use crate::k8s::client::{ApiClient, ApiError, within};
use crate::k8s::credentials::Credentials;
use crate::policy::drain::{CONTROL_PLANE_LABELS, is_control_plane};
use crate::policy::server_list;

const SLICES: &str =
    "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?labelSelector=kubernetes.io/service-name%3Dkubernetes";
/// After this long, the server may have lost its etcd, and the list is read from its cache.
const QUORUM_READ_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct ServerInventory {
    listed: Vec<SocketAddr>,
    /// The names and addresses of the control-plane Nodes.
    hosts: Vec<(String, Vec<IpAddr>)>,
}

impl ServerInventory {
    /// Asks whichever of `entry_points` answers, with fresh tries each second for a floating address on the move.
    pub async fn find(
        credentials: &Arc<Credentials>,
        entry_points: &[SocketAddr],
        limit: Duration,
    ) -> Result<Self, ApiError> {
        let deadline = Instant::now() + limit;
        let attempt = async |address, delay| {
            sleep(delay).await;
            let left = || deadline.saturating_duration_since(Instant::now());
            let client = api::connect(credentials, address, left()).await?;
            let paths = CONTROL_PLANE_LABELS.map(|label| format!("/api/v1/nodes?labelSelector={label}"));
            let nodes = futures_util::future::join_all(paths.iter().map(|path| list(&client, path, left())));
            let (slices, nodes) = join(list(&client, SLICES, left()), nodes).await;
            let listed = server_list::parse(&slices?).ok_or(ApiError::Malformed)?;
            let lists = nodes.iter().flatten().filter_map(|body| serde_json::from_slice::<ObjectList<Node>>(body).ok());
            let mut nodes: Vec<_> = lists.flat_map(|list| list.items).collect();
            nodes.sort_by_key(ResourceExt::name_any);
            nodes.dedup_by_key(|node| node.name_any());
            Ok::<_, ApiError>(Self::of(listed, &nodes))
        };
        let delays = (0..limit.as_secs()).map(Duration::from_secs);
        let attempts: Vec<_> =
            delays.flat_map(|delay| entry_points.iter().map(move |to| Box::pin(attempt(*to, delay)))).collect();
        if attempts.is_empty() {
            return Ok(Self::default());
        }
        Ok(select_ok(attempts).await?.0)
    }

    fn of(listed: Vec<SocketAddr>, nodes: &[Node]) -> Self {
        let host = |node: &Node| {
            let mut addresses: Vec<_> =
                node.status.iter().flat_map(|status| status.addresses.iter().flatten()).collect();
            addresses.sort_by_key(|address| address.type_ != "InternalIP");
            (node.name_any(), addresses.iter().filter_map(|address| address.address.parse().ok()).collect())
        };
        Self { listed, hosts: nodes.iter().filter(|node| is_control_plane(node.labels())).map(host).collect() }
    }

    /// The servers to examine, given the kubeconfig's addresses and those from the command line.
    pub fn servers(&self, entries: &[SocketAddr], given: &[SocketAddr]) -> Vec<ServerFacts> {
        let mut addresses = self.listed.clone();
        // A dead server leaves the list within half a minute, and its Node stays. While the numbers agree, though,
        // a Node that is not listed merely advertises another of its addresses.
        if self.hosts.len() > self.listed.len() {
            let port = self.listed.iter().chain(entries).next().map_or(6443, SocketAddr::port);
            let unlisted = self.hosts.iter().filter(|(_, ips)| !self.listed.iter().any(|at| ips.contains(&at.ip())));
            addresses.extend(unlisted.filter_map(|(_, ips)| Some(SocketAddr::new(*ips.first()?, port))));
        }
        addresses.extend(given);
        addresses.sort();
        addresses.dedup();
        let node =
            |at: &SocketAddr| self.hosts.iter().find(|(_, ips)| ips.contains(&at.ip())).map(|(name, _)| name.clone());
        let servers = addresses.iter().map(|at| ServerFacts { node: node(at), ..ServerFacts::new(*at) });
        let entries = entries.iter().filter(|at| !addresses.contains(at));
        servers.chain(entries.map(|at| ServerFacts { entry: !addresses.is_empty(), ..ServerFacts::new(*at) })).collect()
    }
}

/// Lists from etcd, or else from the server's cache. `path` must already have a query.
async fn list(client: &ApiClient, path: &str, limit: Duration) -> Result<Bytes, ApiError> {
    match within(QUORUM_READ_TIMEOUT.min(limit), client.get_body(path)).await {
        Ok(list) => Ok(list),
        Err(_) => {
            within(limit.saturating_sub(QUORUM_READ_TIMEOUT), client.get_body(&format!("{path}&resourceVersion=0")))
                .await
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(listed: &[&str], hosts: &[(&str, &str)], entry: &str) -> Vec<String> {
        let inventory = ServerInventory {
            listed: listed.iter().map(|address| address.parse().unwrap()).collect(),
            hosts: hosts.iter().map(|(name, ip)| (name.to_string(), vec![ip.parse().unwrap()])).collect(),
        };
        let servers = inventory.servers(&[entry.parse().unwrap()], &[]);
        servers.iter().map(|server| if server.entry { "entry".into() } else { server.label() }).collect()
    }

    #[test]
    fn a_server_that_has_left_the_list_is_known_by_its_node() {
        let found = labels(&["192.0.2.1:16443"], &[("a", "192.0.2.1"), ("b", "192.0.2.2")], "192.0.2.9:443");
        assert_eq!(found, ["192.0.2.1:16443 (a)", "192.0.2.2:16443 (b)", "entry"]);
    }

    #[test]
    fn no_server_is_counted_twice() {
        assert_eq!(labels(&["192.0.2.1:6443"], &[("a", "198.51.100.1")], "192.0.2.1:6443"), ["192.0.2.1:6443"]);
    }

    #[test]
    fn with_no_list_the_kubeconfigs_server_is_the_server() {
        assert_eq!(labels(&[], &[], "192.0.2.9:443"), ["192.0.2.9:443"]);
    }
}
