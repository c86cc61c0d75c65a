//! Requests that the proxy makes for itself, as the client.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::Response;

use crate::health::LinkId;
use crate::health::rank::Standing;
use crate::k8s::credentials::Keeper;
use crate::k8s::transport::{Download, Failure, Head, Payload, Pulse, Route};
use crate::policy::classify::Lane;

pub struct Own {
    /// The client's connections, which these requests share and keep warm.
    pub route: Route,
    pub(super) keeper: Arc<Keeper>,
    made: AtomicU64,
}

impl Own {
    pub(super) fn new(route: Route, keeper: Arc<Keeper>) -> Self {
        Self { route, keeper, made: AtomicU64::new(0) }
    }

    /// How many there have been.
    pub fn count(&self) -> u64 {
        self.made.load(Relaxed)
    }

    pub(super) async fn head(&self, path: &str) -> Result<Head, Failure> {
        Head::get(path, &self.keeper.current()).await
    }

    /// Reads a small answer from the backend's lease lane, and says which connection carried it.
    pub(super) async fn get(&self, backend: &Standing, path: &str) -> Result<(Response<Bytes>, LinkId), Failure> {
        self.fetch(&self.route, backend, Lane::Lease, &self.head(path).await?, |_| {}).await
    }

    /// The same on any route and lane. `sent` is told each connection that the request goes out on.
    pub(super) async fn fetch(
        &self,
        route: &Route,
        backend: &Standing,
        lane: Lane,
        head: &Head,
        sent: impl Fn(LinkId),
    ) -> Result<(Response<Bytes>, LinkId), Failure> {
        let once = || async {
            let (response, link) = self.open(route, backend, lane, head, &sent).await?;
            Ok::<_, Failure>((Download::whole(response).await?, link.id))
        };
        match once().await {
            // One broken connection says little about the server.
            Err(failure) if failure.may_have_run() => once().await,
            result => result,
        }
    }

    /// Returns at the response's headers.
    pub(super) async fn open(
        &self,
        route: &Route,
        backend: &Standing,
        lane: Lane,
        head: &Head,
        sent: impl Fn(LinkId),
    ) -> Result<(Response<Download>, Arc<Pulse>), Failure> {
        let (line, mut payload) = (route.acquire(backend, lane).await?, Payload::EMPTY);
        self.made.fetch_add(1, Relaxed);
        sent(line.link.id);
        route.send(backend, lane, line, head, &mut payload, true).await
    }
}
