//! Keeps the shared state in step with the host's files and with DNS. Each source has its own task, since any one disk
//! may hang.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::machine::ClientState;
use super::state::WatchdogState;
use crate::base::disk::offload;
use crate::k8s::credentials::Reloader;
use crate::k8s::resolve::{self, HostPort};
use crate::node::client::Client;
use crate::node::files::state;
use crate::node::host::Host;
use crate::node::setup::Setup;
use crate::node::status::{self, Bypass};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const SERVERS_INTERVAL: Duration = Duration::from_secs(5);
const IDLE_LOOKUP_INTERVAL: Duration = Duration::from_secs(60);

pub async fn poll_client(shared: Arc<WatchdogState>) {
    loop {
        let (mut client, mut setup) = read_client_state(&shared).await;
        if setup.client == Client::Kubelet && matches!(client, ClientState::Direct { may_return: true, .. }) {
            // A kubelet that has yet to start, as in a boot, has taken no route. One that has just started may have.
            match shared.host.is_active(shared.host.kubelet_unit()).await {
                true => (client, setup) = read_client_state(&shared).await,
                false => client = ClientState::Changing,
            }
        }
        shared.setup.store(setup);
        *shared.client.lock() = client;
        sleep(POLL_INTERVAL).await;
    }
}

async fn read_client_state(shared: &WatchdogState) -> (ClientState, Arc<Setup>) {
    let host = shared.host.clone();
    let known = shared.setup.load_full();
    let (bypass, client, setup) = offload(move || {
        // If the setup cannot be read, the last one that could is used.
        let setup = Setup::load(&host, known.client).ok().flatten().map_or(known, Arc::new);
        let bypass = Bypass::find(&host, &setup);
        (bypass.clone(), client_state(&host, &setup, bypass), setup)
    })
    .await;
    shared.findings.lock().bypass = bypass;
    (client, setup)
}

fn client_state(host: &Host, setup: &Setup, bypass: Option<Bypass>) -> ClientState {
    match bypass {
        None if !host.has(setup.client.stale_file()) => ClientState::UsesPort,
        None | Some(Bypass::StartedDirect | Bypass::DropInRemoved) if host.is_being_changed() => ClientState::Changing,
        None => ClientState::NeedsRestart,
        Some(bypass) => {
            ClientState::Direct { reason: bypass.reason(setup), may_return: bypass == Bypass::StartedDirect }
        }
    }
}

pub async fn poll_credentials(shared: Arc<WatchdogState>) {
    loop {
        let source = shared.setup.load().source(&shared.host);
        match shared.reloader.load_full() {
            Some(reloader) if reloader.errors().0.is_none() => reloader.reload().await,
            // A new reloader is made, since one does not follow a change between a certificate and a token.
            _ => {
                let new = Reloader::new(source).await.ok().filter(|new| new.current().problem.is_none());
                if let Some(new) = new {
                    shared.reloader.store(Some(new));
                }
                if shared.reloader.load().as_ref().is_none_or(|reloader| reloader.errors().0.is_some()) {
                    sleep(POLL_INTERVAL).await;
                }
            }
        }
        sleep(POLL_INTERVAL).await;
    }
}

pub async fn poll_names(shared: Arc<WatchdogState>) {
    loop {
        let current = shared.credentials().map(|credentials| HostPort::from(&credentials.server));
        // A client that is still running knows only the server that its kubeconfig named at the install.
        let installed = shared.setup.load().relay_to.as_ref().and_then(|name| name.parse().ok());
        let installed = installed.filter(|installed| Some(installed) != current.as_ref());
        let mut entries = Vec::new();
        for HostPort { host, port } in current.into_iter().chain(installed) {
            entries.extend(resolve::lookup(&host, port).await.unwrap_or_default());
        }
        let is_needed = entries.is_empty() || shared.view.lock().relay_serves;
        if !entries.is_empty() {
            shared.servers.lock().entries = entries;
        }
        _ = timeout(if is_needed { SERVERS_INTERVAL } else { IDLE_LOOKUP_INTERVAL }, shared.servers_wanted.notified())
            .await;
    }
}

pub async fn poll_remembered(shared: Arc<WatchdogState>) {
    loop {
        let host = shared.host.clone();
        let setup = shared.setup.load_full();
        let (remembered, wiped) =
            offload(move || (state::remembered(&host, &setup), status::wiped(&host, &setup))).await;
        shared.findings.lock().wiped = wiped;
        if !remembered.is_empty() {
            shared.servers.lock().remembered = remembered;
        }
        sleep(SERVERS_INTERVAL).await;
    }
}
