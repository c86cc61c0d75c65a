//! The control plane on this host: whether there is one, and when it is back after a change.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::base::backoff::until;
use crate::k8s::credentials::Credentials;
use crate::k8s::direct::Direct;
use crate::node::detect::kubelet::Kubelet;
use crate::node::detect::microk8s;
use crate::node::host::{Host, print_step};

const STATIC_PODS: [&str; 4] = ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "etcd"];
/// kubeadm's and MicroK8s's.
const API_PORTS: [u16; 2] = [6443, 16443];
/// The controller manager's and the scheduler's.
const CONTROLLER_PORTS: [u16; 2] = [10257, 10259];
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// A component that is about to be restarted still answers, so each must do so for this many seconds.
const STEADY_SECONDS: u32 = 5;

/// By its files, so that a host whose Node lacks the label counts too.
pub fn runs_here(host: &Host) -> bool {
    if host.is_microk8s() {
        return !microk8s::is_worker(host);
    }
    let dir = Kubelet::find(host).ok().and_then(|kubelet| kubelet.manifest_dir);
    dir.is_some_and(|dir| STATIC_PODS.iter().any(|name| host.has(dir.join(format!("{name}.yaml")))))
}

/// The components that worked before a change.
#[derive(Default)]
pub struct LocalControlPlane {
    components: Vec<SocketAddr>,
    credentials: Option<Arc<Credentials>>,
}

impl LocalControlPlane {
    pub async fn find(host: &Host, host_ip: IpAddr) -> Self {
        if !runs_here(host) {
            return Self::default();
        }
        let mut found = Self { components: Vec::new(), credentials: Kubelet::credentials(host).await.ok() };
        let servers = API_PORTS.map(|port| SocketAddr::new(host_ip, port));
        for address in servers.into_iter().chain(CONTROLLER_PORTS.map(|port| (Ipv4Addr::LOCALHOST, port).into())) {
            if found.works(address).await.is_ok() {
                found.components.push(address);
            }
        }
        found
    }

    /// The host keeps its turn meanwhile, so that two are never down together.
    pub async fn wait_until_back(&self, limit: Duration) -> Result<()> {
        if self.components.is_empty() {
            return Ok(());
        }
        print_step("waiting for this host's control plane");
        let is_steady = async || {
            for _ in 0..STEADY_SECONDS {
                sleep(Duration::from_secs(1)).await;
                for &address in &self.components {
                    self.works(address).await.with_context(|| format!("its control plane is not back on {address}"))?;
                }
            }
            Ok(())
        };
        until(limit, is_steady).await
    }

    async fn works(&self, address: SocketAddr) -> Result<()> {
        let call = async {
            match self.credentials.clone().filter(|_| API_PORTS.contains(&address.port())) {
                Some(credentials) => {
                    let status = Direct::open(credentials, address).await?.get("/readyz").await?.status();
                    ensure!(status.is_success(), "it is not ready");
                }
                None => drop(TcpStream::connect(address).await?),
            }
            Ok(())
        };
        timeout(CALL_TIMEOUT, call).await?
    }
}
