//! A server's side of TLS and HTTP/2, with an API server's limits.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep};
use tokio_rustls::TlsAcceptor;

use super::api::Peer;
use super::exchange::exchange;
use super::process::Process;
use crate::simulation::clock::secs;
use crate::simulation::cpu;
use crate::simulation::net::Accepted;

const STREAMS: u32 = 100;
const STREAM_WINDOW: u32 = 256 << 10;
const IDLE_LIMIT: Duration = secs(90);
/// Go's server keeps its socket for this long after the last stream.
const GOAWAY_LINGER: Duration = secs(1);

pub async fn accept(process: Arc<Process>, mut listener: UnboundedReceiver<Accepted>, tls: TlsAcceptor) {
    while let Some(Some(accepted)) = process.stopping.run_until_cancelled(listener.recv()).await {
        let Process { world, server, .. } = &*process;
        world.history.lock().handshakes.push(world.clock.now());
        let serving = serve(process.clone(), accepted, tls.clone());
        let world = world.clone();
        let server = *server;
        process.spawn(async move {
            world.cpus[server].work(cpu::HANDSHAKE).await;
            world.cpus[server].schedule(serving).await
        });
    }
}

async fn serve(process: Arc<Process>, accepted: Accepted, tls: TlsAcceptor) -> Option<()> {
    let Accepted { socket, node, dialled, connection } = accepted;
    let stream = tls.accept(socket).await.ok()?;
    let peer = Peer { node, dialled, connection, has_certificate: stream.get_ref().1.peer_certificates().is_some() };
    let mut http = h2::server::Builder::new()
        .max_concurrent_streams(STREAMS)
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(STREAM_WINDOW * STREAMS)
        // h2 measures this on the real clock, which must not matter.
        .reset_stream_duration(secs(86_400))
        .handshake::<_, Bytes>(stream)
        .await
        .ok()?;
    let mut told_to_leave = pin!(process.stopping.run_until_cancelled(process.go_away.notified()));
    let mut idle = pin!(sleep(IDLE_LIMIT));
    let mut is_leaving = false;
    loop {
        let leaves = tokio::select! {
            biased;
            next = http.accept() => {
                let Some(next) = next else { break };
                let (request, respond) = next.ok()?;
                process.spawn(exchange(process.clone(), peer, request, respond));
                process.world.with(|state| state.goaway_rngs[node as usize].f64()) < process.world.scenario.goaway_chance
            }
            _ = &mut told_to_leave, if !is_leaving => true,
            () = &mut idle => !http.has_streams(),
        };
        idle.as_mut().reset(Instant::now() + IDLE_LIMIT);
        if leaves && !std::mem::replace(&mut is_leaving, true) {
            http.graceful_shutdown();
        }
    }
    sleep(GOAWAY_LINGER).await;
    Some(())
}
