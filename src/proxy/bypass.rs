//! Notices that another container of a sidecar's pod is connected to an API server itself.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use procfs_core::net::{TcpNetEntries, TcpState};
use procfs_core::{ExplicitSystemInfo, FromReadSI};
use tokio::time::{Instant, sleep};

use super::state::ProxyState;
use crate::base::disk::offload;

const INTERVAL: Duration = Duration::from_secs(5);
/// The proxies of Istio and Linkerd, which carry the sidecar's own connections.
const MESH_USERS: [u32; 2] = [1337, 2102];

#[expect(clippy::disallowed_methods, reason = "offloaded")]
pub async fn look_out(state: Arc<ProxyState>) {
    let mut last_seen = None;
    loop {
        sleep(INTERVAL).await;
        // The kernel walks every socket of the node for this, so it is not asked while the Lease plainly passes here.
        if state.leases.stats.lock().last_request.is_some_and(|at| at.elapsed() < 2 * INTERVAL) {
            last_seen = None;
        } else {
            let peers = offload(foreign_peers).await;
            let servers = state.backends.monitor.snapshot.ranking();
            let server = peers.into_iter().find(|peer| servers.iter().any(|server| server.address == *peer));
            last_seen = server.map(|server| (server, Instant::now())).or(last_seen);
        }
        last_seen.take_if(|(_, at)| at.elapsed() > state.settings.live.load().bypass_after);
        *state.direct_connection.lock() = last_seen.map(|(server, _)| server);
    }
}

/// Where the open connections of the pod's other processes lead.
#[expect(clippy::disallowed_methods, reason = "clippy.toml lists this function")]
fn foreign_peers() -> Vec<SocketAddr> {
    let own_sockets = || {
        let descriptors = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        descriptors.filter_map(|entry| std::fs::read_link(entry.path()).ok())
    };
    let system = ExplicitSystemInfo {
        boot_time_secs: 0,
        ticks_per_second: rustix::param::clock_ticks_per_second(),
        page_size: rustix::param::page_size() as u64,
        is_little_endian: cfg!(target_endian = "little"),
    };
    // Before and after, since one of ours may open or close meanwhile.
    let mut own: HashSet<_> = own_sockets().collect();
    let tables = ["/proc/self/net/tcp", "/proc/self/net/tcp6"].map(|path| TcpNetEntries::from_file(path, &system));
    own.extend(own_sockets());
    let open = tables.into_iter().flatten().flat_map(|table| table.0).filter(|it| it.state == TcpState::Established);
    let is_own = |inode| inode == 0 || own.contains(std::path::Path::new(&format!("socket:[{inode}]")));
    let foreign = open.filter(|socket| !is_own(socket.inode) && !MESH_USERS.contains(&socket.uid));
    foreign.map(|socket| (socket.remote_address.ip().to_canonical(), socket.remote_address.port()).into()).collect()
}
