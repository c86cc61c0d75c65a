//! A store, its authorities and access rules, and the servers that share them.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::access::Discovery;
use super::kubeconfig::KubeconfigBuilder;
use super::pki::{Authority, Identity};
use super::received::ReceivedRequest;
use super::script::Script;
use super::server::{FRONT_IP, MockServer};
use super::state::MockClusterState;
use super::store::MockStore;
use crate::policy::drain;

pub struct MockCluster {
    pub servers: Vec<MockServer>,
    state: Arc<MockClusterState>,
    _stop: DropGuard,
}

impl MockCluster {
    /// Starts `count` servers, at 127.0.0.11 and up, and lists them in the Endpoints.
    pub async fn start(count: usize) -> anyhow::Result<Self> {
        let stop = CancellationToken::new();
        // As on k3s, the CA in a kubeconfig did not sign its client certificate.
        let state = Arc::new(MockClusterState {
            server_ca: Authority::new("mock-server-ca")?,
            client_ca: Authority::new("mock-client-ca")?,
            store: watch::Sender::new(MockStore::default()),
            access: Mutex::default(),
            scripts: Mutex::default(),
            log: Mutex::default(),
            next_connection_id: AtomicU64::new(0),
            streamed: AtomicU64::new(0),
            stop: stop.clone(),
        });
        let mut cluster = Self { servers: Vec::new(), state, _stop: stop.drop_guard() };
        for _ in 0..count {
            cluster.add()?;
        }
        cluster.advertise(&cluster.addresses());
        Ok(cluster)
    }

    /// Starts one more server. It is not in the Endpoints until [`Self::advertise`] puts it there.
    pub fn add(&mut self) -> anyhow::Result<MockServer> {
        let ip = Ipv4Addr::from_bits(FRONT_IP.to_bits() + 1 + u32::try_from(self.servers.len())?);
        self.add_at((ip, 0).into())
    }

    pub fn add_at(&mut self, address: SocketAddr) -> anyhow::Result<MockServer> {
        anyhow::ensure!(address.ip().is_loopback(), "a mock server listens on loopback only, not on {address}");
        let server = MockServer::start(self.state.clone(), address)?;
        self.servers.push(server.clone());
        Ok(server)
    }

    /// One address that hides `servers`, as a Service or a floating address does. New connections go round-robin.
    pub async fn front(&self, servers: &[MockServer]) -> anyhow::Result<SocketAddr> {
        let listener = TcpListener::bind((FRONT_IP, 0)).await?;
        let address = listener.local_addr()?;
        let mut rotation = Vec::from(servers).into_iter().cycle();
        tokio::spawn(self.state.stop.clone().run_until_cancelled_owned(async move {
            while let (Ok((socket, _)), Some(server)) = (listener.accept().await, rotation.next()) {
                server.adopt(socket);
            }
        }));
        Ok(address)
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.servers.iter().map(MockServer::address).collect()
    }

    /// The server at `address`, as `status` and the journal spell it.
    pub fn server(&self, address: &str) -> Option<MockServer> {
        self.servers.iter().find(|server| server.address().to_string() == address).cloned()
    }

    pub fn server_ca(&self) -> &Authority {
        &self.state.server_ca
    }

    pub fn client_ca(&self) -> &Authority {
        &self.state.client_ca
    }

    /// Writes a kubeconfig for the first server, with a new certificate for `user`, such as `system:node:worker-1`.
    pub fn write_kubeconfig(&self, path: &Path, user: &str) -> anyhow::Result<Identity> {
        let server = self.servers.first().ok_or_else(|| anyhow::anyhow!("the cluster has no server"))?;
        let identity = self.client_ca().client(user)?;
        std::fs::write(
            path,
            KubeconfigBuilder::new(server.address(), self.server_ca()).certificate(&identity).to_string(),
        )?;
        Ok(identity)
    }

    /// A new bearer token for `user`, shaped like a service account's.
    pub fn token(&self, user: &str) -> String {
        self.state.access.lock().issue(user)
    }

    pub fn revoke(&self, token: &str) {
        self.state.access.lock().tokens.remove(token);
    }

    pub fn allow_discovery(&self, discovery: Discovery) {
        self.state.access.lock().discovery = discovery;
    }

    /// Whether users may read the drains. They may at first.
    pub fn allow_drains(&self, allowed: bool) {
        self.state.access.lock().drains_denied = !allowed;
    }

    /// Serves the API under `prefix` only, as Rancher does.
    pub fn serve_under(&self, prefix: &str) {
        prefix.clone_into(&mut self.state.access.lock().prefix);
    }

    /// Replaces the list of API servers, in the Endpoints and the EndpointSlices.
    pub fn advertise(&self, addresses: &[SocketAddr]) {
        const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
        let ports = |address: &SocketAddr| json!([{"name": "https", "port": address.port(), "protocol": "TCP"}]);
        let subsets: Vec<_> = addresses
            .iter()
            .map(|address| json!({"addresses": [{"ip": address.ip()}], "ports": ports(address)}))
            .collect();
        let mut endpoints = json!({"apiVersion": "v1", "kind": "Endpoints"});
        if !subsets.is_empty() {
            endpoints["subsets"] = subsets.into();
        }
        self.state.store.send_modify(|store| {
            store.put("/api/v1/namespaces/default/endpoints/kubernetes", endpoints);
            store.objects.retain(|path, _| !path.starts_with(SLICES));
            // A slice has one port, and here each server has its own.
            for (index, address) in addresses.iter().enumerate() {
                let slice = json!({
                    "apiVersion": "discovery.k8s.io/v1",
                    "kind": "EndpointSlice",
                    "metadata": {"labels": {"kubernetes.io/service-name": "kubernetes"}},
                    "addressType": if matches!(address.ip(), IpAddr::V4(_)) { "IPv4" } else { "IPv6" },
                    "endpoints": [{"addresses": [address.ip()], "conditions": {"ready": true}}],
                    "ports": ports(address),
                });
                let suffix = if index == 0 { String::new() } else { format!("-{index}") };
                store.put(&format!("{SLICES}/kubernetes{suffix}"), slice);
            }
        });
    }

    /// Puts `document` in the drains ConfigMap.
    pub fn publish_drains(&self, document: &str) {
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {drain::KEY: document}});
        self.put(&format!("/api/v1/namespaces/{}/configmaps/{}", drain::NAMESPACE, drain::CONFIG_MAP), object);
    }

    /// Writes straight to the store, and returns the object with its name and new resourceVersion.
    pub fn put(&self, path: &str, object: Value) -> Value {
        let mut stored = Value::Null;
        self.state.store.send_modify(|store| stored = store.put(path, object));
        stored
    }

    pub fn get(&self, path: &str) -> Option<Value> {
        self.state.store.borrow().objects.get(path).cloned()
    }

    pub fn delete(&self, path: &str) {
        self.state.store.send_modify(|store| store.delete(path));
    }

    /// Overrides how the servers treat some requests. The earliest script that matches wins.
    pub fn script(&self, script: Script) {
        self.state.scripts.lock().push(script);
    }

    pub fn clear_scripts(&self) {
        self.state.scripts.lock().clear();
    }

    /// The latest requests to arrive at any server for which `wanted` holds, oldest first.
    pub fn seen(&self, wanted: impl Fn(&ReceivedRequest) -> bool) -> Vec<ReceivedRequest> {
        self.state.log.lock().iter().filter(|request| wanted(request)).cloned().collect()
    }

    pub fn clear_log(&self) {
        self.state.log.lock().clear();
    }

    /// How much of `/mock/bytes/N` the servers have been able to send.
    pub fn streamed(&self) -> u64 {
        self.state.streamed.load(Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tools::mock::{Login, MockCaller, MockFault, Protocol, lease_path};

    #[tokio::test]
    async fn servers_share_a_store_and_come_back_at_the_same_address() {
        let cluster = MockCluster::start(2).await.unwrap();
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("kubeconfig");
        let login = Login::certificate(&cluster.write_kubeconfig(&path, "system:node:a").unwrap());
        let caller = MockCaller::connect(&path, &login, Protocol::Http2).await.unwrap();
        let mut version = String::new();
        caller.renew("kube-node-lease", "a", &mut version).await.unwrap();
        assert_eq!(caller.get(&lease_path("kube-node-lease", "b")).await.unwrap().status(), 403);

        cluster.servers[0].fail(MockFault::Terminated);
        assert!(caller.get("/readyz").await.is_err());
        assert!(MockCaller::connect(&path, &login, Protocol::Http2).await.is_err());
        cluster.servers[0].heal().unwrap();
        let caller = MockCaller::connect(&path, &login, Protocol::Http1).await.unwrap();
        caller.renew("kube-node-lease", "a", &mut version.clone()).await.unwrap();

        std::fs::write(&path, KubeconfigBuilder::new(cluster.servers[1].address(), cluster.server_ca()).to_string())
            .unwrap();
        let caller = MockCaller::connect(&path, &login, Protocol::Http2).await.unwrap();
        caller.renew("kube-node-lease", "a", &mut version).await.unwrap();
        let puts = cluster.seen(|request| request.is("PUT", "/leases/a"));
        assert_eq!(puts.iter().filter_map(ReceivedRequest::status).collect::<Vec<_>>(), [200, 200, 409, 200]);
    }
}
