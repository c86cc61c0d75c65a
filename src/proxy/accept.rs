//! What the proxy's listeners share: the wait for a port, and the pause after a failed `accept`.

use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use tokio::time::sleep;

use super::state::ProxyState;
use crate::base::port;
use crate::health::HealthEvent;

/// After a failed `accept`: time for a closed connection to give its descriptor back.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(5);
/// Callers are refused for at most this long after the watchdog's relay has released a port.
const BIND_RETRY: Duration = Duration::from_millis(20);

/// Binds `socket` to `address` as soon as that is free. Returns at once if it is bound already.
pub async fn wait_for_port(
    state: &ProxyState,
    socket: TcpListener,
    address: SocketAddr,
) -> std::io::Result<tokio::net::TcpListener> {
    while port::take(&socket, address).is_err() {
        sleep(BIND_RETRY).await;
    }
    // Not before: a local balancer that still holds the port may be the only way to the servers.
    state.backends.monitor.send(HealthEvent::Listening(socket.local_addr()?));
    port::into_async(socket)
}
