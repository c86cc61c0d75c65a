//! WebSocket and SPDY upgrades, each on an HTTP/1.1 connection of its own.

use std::sync::Arc;

use http::{Response, StatusCode};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use crate::health::Leave;
use crate::upstream::LeaveSignals;

/// If `response` accepts the upgrade, returns the task that copies bytes between the caller and the server.
pub fn join<B>(caller: OnUpgrade, response: &mut Response<B>) -> Option<impl Future<Output = ()> + use<B>> {
    let leave_signals = response.extensions_mut().remove::<Arc<LeaveSignals>>()?;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        return None;
    }
    let server = hyper::upgrade::on(response);
    let copy = async move {
        let (caller, server) = tokio::try_join!(caller, server).ok()?;
        tokio::io::copy_bidirectional(&mut TokioIo::new(caller), &mut TokioIo::new(server)).await.ok()
    };
    // A server that has lost its etcd, or is drained, still carries a session well.
    Some(async move {
        tokio::select! { _ = copy => {}, () = leave_signals.wait(Leave::Severed) => {} }
    })
}
