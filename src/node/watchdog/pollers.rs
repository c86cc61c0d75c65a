//! Keeps the board in step with the host's files and names. Each task has its own, since each may be on its own disk.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::machine;
use super::state::Board;
use crate::base::disk::offload;
use crate::k8s::credentials::Reloader;
use crate::k8s::resolve::{self, HostPort};
use crate::node::client::Client;
use crate::node::files::state;
use crate::node::host::Host;
use crate::node::setup::Setup;
use crate::node::status::Bypass;

const OFTEN: Duration = Duration::from_secs(1);
const WHILE_RELAYING: Duration = Duration::from_secs(5);
const SELDOM: Duration = Duration::from_secs(60);

pub async fn follow_client(board: Arc<Board>) {
    loop {
        let (mut client, mut setup) = look(&board).await;
        if setup.client == Client::Kubelet && matches!(client, machine::Client::Direct { may_return: true, .. }) {
            // A kubelet that has yet to start, as in a boot, has taken no route. One that has just started may have.
            match board.host.is_active(board.host.kubelet_unit()).await {
                true => (client, setup) = look(&board).await,
                false => client = machine::Client::Changing,
            }
        }
        board.setup.store(setup);
        *board.client.lock() = client;
        sleep(OFTEN).await;
    }
}

async fn look(board: &Board) -> (machine::Client, Arc<Setup>) {
    let host = board.host.clone();
    let known = board.setup.load_full();
    offload(move || {
        // With no setup, the last one is the best that there is.
        let setup = Setup::load(&host, known.client).ok().flatten().map_or(known, Arc::new);
        (client(&host, &setup), setup)
    })
    .await
}

fn client(host: &Host, setup: &Setup) -> machine::Client {
    match Bypass::find(host, setup) {
        None if !host.has(setup.client.stale_file()) => machine::Client::Dependent,
        None | Some(Bypass::Strayed | Bypass::Dismantled) if host.is_being_changed() => machine::Client::Changing,
        None => machine::Client::Stranded,
        Some(bypass) => machine::Client::Direct { reason: bypass.reason(setup), may_return: bypass == Bypass::Strayed },
    }
}

pub async fn follow_credentials(board: Arc<Board>) {
    loop {
        let source = board.setup.load().source(&board.host);
        match board.reloader.load_full() {
            Some(reloader) if reloader.errors().0.is_none() => reloader.reload().await,
            // A new one, since a keeper does not follow a change between a certificate and a token.
            _ => {
                let new = Reloader::new(source).await.ok().filter(|new| new.current().problem.is_none());
                new.into_iter().for_each(|new| board.reloader.store(Some(new)));
                if board.reloader.load().as_ref().is_none_or(|reloader| reloader.errors().0.is_some()) {
                    sleep(OFTEN).await;
                }
            }
        }
        sleep(OFTEN).await;
    }
}

pub async fn follow_names(board: Arc<Board>) {
    loop {
        let current = board.credentials().map(|credentials| HostPort::from(&credentials.server));
        // A client that is still running knows only the one that was installed.
        let installed = board.setup.load().relay_to.as_ref().and_then(|name| name.parse().ok());
        let installed = installed.filter(|installed| Some(installed) != current.as_ref());
        let mut entries = Vec::new();
        for HostPort { host, port } in current.into_iter().chain(installed) {
            entries.extend(resolve::lookup(&host, port).await.unwrap_or_default());
        }
        let is_needed = entries.is_empty() || board.view.lock().relay_serves;
        if !entries.is_empty() {
            board.servers.lock().entries = entries;
        }
        _ = timeout(if is_needed { WHILE_RELAYING } else { SELDOM }, board.servers_wanted.notified()).await;
    }
}

pub async fn follow_remembered(board: Arc<Board>) {
    loop {
        let host = board.host.clone();
        let setup = board.setup.load_full();
        let remembered = offload(move || state::remembered(&host, &setup)).await;
        if !remembered.is_empty() {
            board.servers.lock().remembered = remembered;
        }
        sleep(WHILE_RELAYING).await;
    }
}
