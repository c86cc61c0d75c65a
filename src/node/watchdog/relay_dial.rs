//! Chooses the server for a relayed connection.
//!
//! The proxy's pod supplies every address but that of the kubeconfig's server. So the watchdog sees for itself that the
//! caller could verify such a server, and that the kubeconfig's has failed before it puts another first.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep, timeout};

use super::state::WatchdogState;
use super::test_requests::works_directly;
use crate::base::config::Live;
use crate::base::network::{Io, Network, System};
use crate::base::splice;
use crate::health::member::Member;
use crate::health::state::Cause;
use crate::k8s::transport::{DialTarget, Dialler};
use crate::policy::classify::Lane;

/// How long the first server is dialled alone.
const HEAD_START: Duration = Duration::from_secs(1);
/// How long a connection waits for the first lookup of the kubeconfig's server.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
const LOOKUP_POLL: Duration = Duration::from_millis(20);
/// How long what a server's certificate holds is remembered.
const CERTIFICATE_MEMORY: Duration = Duration::from_secs(300);
/// How long a test of the kubeconfig's server holds, so that many callers cause only one.
const ENTRY_MEMORY: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct RelayDialler {
    pub shared: Arc<WatchdogState>,
    /// The client verifies the name in its kubeconfig. The node's other clients verify the Service's.
    pub is_for_client: bool,
}

impl RelayDialler {
    pub async fn dial(&self) -> Option<Box<dyn Io>> {
        let servers = timeout(LOOKUP_TIMEOUT, self.servers()).await.ok()?;
        splice::dial(self, &servers, HEAD_START).await.map(|(_, io)| io)
    }

    async fn servers(&self) -> Vec<SocketAddr> {
        let Self { shared, .. } = self;
        loop {
            let has_detour = shared.servers.lock().detour().is_some();
            let takes_detour = has_detour && self.entry_has_failed().await;
            let servers = shared.servers.lock().for_relay(&shared.setup.load(), takes_detour);
            // The others can be verified only once the credentials have been read.
            let has_entry = !shared.servers.lock().entries.is_empty();
            if !servers.is_empty() && (has_entry || shared.credentials().is_some()) {
                return servers;
            }
            sleep(LOOKUP_POLL).await;
        }
    }

    async fn entry_has_failed(&self) -> bool {
        let mut tested = self.shared.entry_test.lock().await;
        if tested.is_none_or(|(at, _)| at.elapsed() > ENTRY_MEMORY) {
            *tested = Some((Instant::now(), works_directly(&self.shared, HEAD_START).await));
        }
        tested.is_some_and(|(_, works)| !works)
    }

    /// Shows no certificate, and sends no request.
    async fn can_be_verified(&self, address: SocketAddr) -> bool {
        let key = (address, self.is_for_client);
        let known = self.shared.servers.lock().verified.get(&key).copied();
        if let Some((_, verifies)) = known.filter(|(at, _)| at.elapsed() < CERTIFICATE_MEMORY) {
            return verifies;
        }
        let Some(credentials) = self.shared.credentials() else { return false };
        let member = Member { entry: self.is_for_client, ..Member::default() };
        let Ok(target) = DialTarget::new(address, &member, &credentials) else { return false };
        let dialler = Dialler::new(Arc::new(System), Live::default());
        let verifies = match dialler.dial(target, Lane::Tunnel, false, &credentials, None).await {
            Ok((connection, _)) => {
                connection.conn.close();
                true
            }
            Err(failure) if failure.blame == Cause::Untrusted.into() => false,
            Err(_) => return false,
        };
        let verified = &mut self.shared.servers.lock().verified;
        verified.retain(|_, (at, _)| at.elapsed() < CERTIFICATE_MEMORY);
        verified.insert(key, (Instant::now(), verifies));
        verifies
    }
}

impl Network for RelayDialler {
    fn connect(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Box<dyn Io>>> {
        let dialler = self.clone();
        let connect = async move {
            let is_entry = dialler.shared.servers.lock().entries.contains(&address);
            match is_entry || dialler.can_be_verified(address).await {
                true => System.connect(address).await,
                false => Err(io::ErrorKind::PermissionDenied.into()),
            }
        };
        connect.boxed()
    }

    fn is_local(&self, ip: IpAddr) -> bool {
        System.is_local(ip)
    }

    fn wall_clock(&self) -> jiff::Timestamp {
        System.wall_clock()
    }
}
