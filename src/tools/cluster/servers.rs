//! Which API servers the cluster has, or should have.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{join, join_all};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::core::ObjectList;

use crate::k8s::client::{ApiClient, ApiError, patiently, within};
use crate::policy::drain::{CONTROL_PLANE_LABELS, is_control_plane};
use crate::policy::server_list;

const SLICES: &str =
    "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?labelSelector=kubernetes.io/service-name%3Dkubernetes";
/// After this long, the server may have lost its etcd, and the list is read from its cache.
const QUORUM_READ_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct ServerInventory {
    pub listed: Vec<SocketAddr>,
    /// The names and addresses of the control-plane Nodes.
    pub hosts: Vec<(String, Vec<IpAddr>)>,
}

impl ServerInventory {
    /// It has no time limit of its own.
    pub async fn read(client: &ApiClient) -> Result<Self, ApiError> {
        let paths = CONTROL_PLANE_LABELS.map(|label| format!("/api/v1/nodes?labelSelector={label}"));
        let (listed, nodes) = join(listed(client), join_all(paths.iter().map(|path| list(client, path)))).await;
        let lists = nodes.iter().flatten().filter_map(|body| serde_json::from_slice::<ObjectList<Node>>(body).ok());
        let mut nodes: Vec<_> = lists.flat_map(|list| list.items).collect();
        nodes.sort_by_key(ResourceExt::name_any);
        nodes.dedup_by_key(|node| node.name_any());
        let host = |node: &Node| {
            let mut addresses: Vec<_> =
                node.status.iter().flat_map(|status| status.addresses.iter().flatten()).collect();
            addresses.sort_by_key(|address| address.type_ != "InternalIP");
            (node.name_any(), addresses.iter().filter_map(|address| address.address.parse().ok()).collect())
        };
        Ok(Self {
            listed: listed?,
            hosts: nodes.iter().filter(|node| is_control_plane(node.labels())).map(host).collect(),
        })
    }

    /// Those that are listed, and those that only their Nodes tell of. `port` is for when none is listed.
    pub fn addresses(&self, port: u16) -> Vec<SocketAddr> {
        let mut addresses = self.listed.clone();
        // A dead server leaves the list within half a minute, and its Node stays. While the numbers agree, though,
        // a Node that is not listed merely advertises another of its addresses.
        if self.hosts.len() > self.listed.len() {
            let port = self.listed.first().map_or(port, SocketAddr::port);
            let unlisted = self.hosts.iter().filter(|(_, ips)| !self.listed.iter().any(|at| ips.contains(&at.ip())));
            addresses.extend(unlisted.filter_map(|(_, ips)| Some(SocketAddr::new(*ips.first()?, port))));
        }
        addresses.sort();
        addresses
    }

    pub fn node_of(&self, address: SocketAddr) -> Option<&str> {
        self.hosts.iter().find(|(_, ips)| ips.contains(&address.ip())).map(|(name, _)| name.as_str())
    }
}

pub async fn listed(client: &ApiClient) -> Result<Vec<SocketAddr>, ApiError> {
    server_list::parse(&list(client, SLICES).await?).ok_or(ApiError::Malformed)
}

/// Lists from etcd, or else from the server's cache. `path` must already have a query.
async fn list(client: &ApiClient, path: &str) -> Result<Bytes, ApiError> {
    match within(QUORUM_READ_TIMEOUT, client.get_body(path)).await {
        Ok(list) => Ok(list),
        Err(_) => {
            let cached = format!("{path}&resourceVersion=0");
            patiently(|| client.get_body(&cached)).await
        }
    }
}
