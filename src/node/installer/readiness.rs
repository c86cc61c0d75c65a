//! The container that stays. It has no privilege and no token, and learns the routes from the proxies' metrics.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::net::TcpListener;
use tokio::time::sleep;

use super::progress::NodeProgress;
use crate::base::terminal::plain;
use crate::node::client::Client;
use crate::telemetry::admin::{self, AdminPages};

const BIND_RETRY: Duration = Duration::from_secs(1);
const PROTECTED: &str = r#"leasegate_route{route="protected"} 1"#;

/// Ready while the node is as the chart says, and each of its clients is protected.
#[derive(Clone)]
pub struct Readiness {
    pub progress: NodeProgress,
    pub clients: Arc<[Client]>,
    /// It names the DaemonSet, so that the pod of another cannot answer in this one's place.
    pub path: String,
}

impl Readiness {
    pub async fn serve(self, address: Option<SocketAddr>) {
        match &self.progress {
            NodeProgress::Failed(reason) => tracing::error!("{}", plain(&reason.replace('\n', " "))),
            _ => tracing::info!("this node is as the chart says"),
        }
        let Some(address) = address else { return std::future::pending().await };
        // The pod that this one replaces may have the port for a moment.
        for tries in 1u64.. {
            match TcpListener::bind(address).await {
                Ok(listener) => return admin::serve(listener, self).await,
                Err(error) if tries == 10 => tracing::warn!("cannot listen on {address}: {error}; set probePort"),
                Err(_) => {}
            }
            sleep(BIND_RETRY).await;
        }
    }
}

impl AdminPages for Readiness {
    fn metrics(&self) -> Result<String> {
        Ok(String::new())
    }

    fn livez_path(&self) -> &str {
        &self.path
    }

    async fn livez(&self) -> Result<()> {
        match &self.progress {
            NodeProgress::UpToDate => {}
            NodeProgress::NeedsChange(_) => bail!("this node has yet to be changed"),
            NodeProgress::Failed(reason) => bail!("{reason}"),
        }
        for &client in self.clients.iter() {
            let page = admin::fetch(client.default_addresses().1, "/metrics").await;
            let page = page.with_context(|| format!("the {client}'s metrics port does not answer"))?;
            ensure!(page.lines().any(|line| line == PROTECTED), "the {client} is not protected");
        }
        Ok(())
    }
}
