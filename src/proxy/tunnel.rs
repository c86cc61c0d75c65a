//! WebSocket and SPDY upgrades, each on an HTTP/1.1 connection of its own.

use http::{Response, StatusCode};
use http_body_util::Either;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio_util::sync::CancellationToken;

use super::Proxy;
use super::errors::Refusal;
use super::request::{Admitted, Body};
use crate::health::Leave;
use crate::k8s::transport::Payload;
use crate::upstream::routing::Answer;

impl Proxy {
    pub(super) async fn tunnel(
        &self,
        request: Admitted<'_>,
        payload: Payload,
        caller: OnUpgrade,
        closed: CancellationToken,
    ) -> Result<Response<Body>, Refusal> {
        let route = request.identity.route.fresh();
        let answer = self.backends.router.forward(request.call(&route, payload)).await;
        let Answer { mut response, notices, .. } =
            answer.map_err(|why| Refusal::unanswered(why, request.attempt_log))?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let server = hyper::upgrade::on(&mut response);
            let copy = async move {
                let (caller, server) = tokio::try_join!(caller, server).ok()?;
                tokio::io::copy_bidirectional(&mut TokioIo::new(caller), &mut TokioIo::new(server)).await.ok()
            };
            // A server that has lost its etcd, or is drained, still carries a session well.
            self.connections.spawn(closed.run_until_cancelled_owned(async move {
                tokio::select! { _ = copy => {}, () = notices.wait(Leave::Severed) => {} }
            }));
        }
        Ok(response.map(Either::Left))
    }
}
