//! Requests that the proxy makes for itself, as the client.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::Response;

use crate::health::ConnectionId;
use crate::health::assessment::Assessment;
use crate::k8s::credentials::Reloader;
use crate::k8s::transport::{Checkout, ConnHandle, Download, Failure, Head, Payload, Pool};
use crate::policy::classify::Lane;

pub struct InternalClient {
    /// The client's connections, which these requests share and keep warm.
    pub pool: Pool,
    pub(super) reloader: Arc<Reloader>,
    made: AtomicU64,
}

impl InternalClient {
    pub(super) fn new(pool: Pool, reloader: Arc<Reloader>) -> Self {
        Self { pool, reloader, made: AtomicU64::new(0) }
    }

    /// How many requests it has sent.
    pub fn count(&self) -> u64 {
        self.made.load(Relaxed)
    }

    pub(super) async fn head(&self, path: &str) -> Result<Head, Failure> {
        Head::get(path, &self.reloader.current()).await
    }

    /// Reads a small answer from the backend's lease lane, and says which connection carried it.
    pub(super) async fn get(
        &self,
        backend: &Assessment,
        path: &str,
    ) -> Result<(Response<Bytes>, ConnectionId), Failure> {
        self.fetch(&self.pool, backend, Lane::Lease, &self.head(path).await?).await
    }

    /// Reads a small answer on any pool and lane.
    pub(super) async fn fetch(
        &self,
        pool: &Pool,
        backend: &Assessment,
        lane: Lane,
        head: &Head,
    ) -> Result<(Response<Bytes>, ConnectionId), Failure> {
        self.fetch_on(pool, || pool.acquire(backend, lane), backend, lane, head).await
    }

    /// Reads a small answer on a connection that `choose` gives.
    pub(super) async fn fetch_on<Chosen: Future<Output = Result<Checkout, Failure>>>(
        &self,
        pool: &Pool,
        choose: impl Fn() -> Chosen,
        backend: &Assessment,
        lane: Lane,
        head: &Head,
    ) -> Result<(Response<Bytes>, ConnectionId), Failure> {
        let once = || async {
            let (response, conn) = self.send(pool, choose().await?, backend, lane, head).await?;
            Ok::<_, Failure>((Download::whole(response).await?, conn.id))
        };
        match once().await {
            // One broken connection says little about the server.
            Err(failure) if failure.may_have_run() => once().await,
            result => result,
        }
    }

    /// Sends a request, and returns when the response's headers have arrived.
    pub(super) async fn open(
        &self,
        pool: &Pool,
        backend: &Assessment,
        lane: Lane,
        head: &Head,
    ) -> Result<(Response<Download>, Arc<ConnHandle>), Failure> {
        self.send(pool, pool.acquire(backend, lane).await?, backend, lane, head).await
    }

    async fn send(
        &self,
        pool: &Pool,
        checkout: Checkout,
        backend: &Assessment,
        lane: Lane,
        head: &Head,
    ) -> Result<(Response<Download>, Arc<ConnHandle>), Failure> {
        let mut payload = Payload::EMPTY;
        self.made.fetch_add(1, Relaxed);
        pool.send(backend, lane, checkout, head, &mut payload, true).await
    }
}
