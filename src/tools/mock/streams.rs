//! Streamed responses: watches, logs, large bodies and upgrades.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderValue, Request};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::sync::watch::Receiver;
use tokio::time::sleep;

use super::reply::{JSON, MockResponse, TEXT, full, reply, status, streamed};
use super::state::{FaultState, MockConnection, MockServerState};
use super::store::{MockStore, MockTarget};

/// A server's view of the store, which may be stale.
pub struct MockWatchCache {
    store: Receiver<MockStore>,
    fault_state: Receiver<FaultState>,
}

impl MockWatchCache {
    pub fn of(server: &MockServerState) -> Self {
        Self { store: server.cluster.store.subscribe(), fault_state: server.fault_state.subscribe() }
    }

    /// Waits until `find` finds something.
    pub async fn wait_for<T>(&mut self, mut find: impl FnMut(&MockStore) -> Option<T>) -> T {
        loop {
            {
                let store = self.store.borrow_and_update();
                let fault_state = self.fault_state.borrow_and_update();
                if let Some(found) = find(fault_state.stale.as_ref().unwrap_or(&store)) {
                    return found;
                }
            }
            tokio::select! {
                _ = self.store.changed() => {}
                _ = self.fault_state.changed() => {}
            }
        }
    }
}

struct MockWatch {
    server: Arc<MockServerState>,
    cache: MockWatchCache,
    target: MockTarget,
    /// The last revision sent; `None` until the objects that exist at the start have been sent.
    revision: Option<u64>,
    /// Whether it counts in the server's `watches`.
    counted: bool,
    expired: bool,
}

pub fn watch(server: &Arc<MockServerState>, target: MockTarget, counted: bool) -> MockResponse {
    server.watches.fetch_add(counted.into(), Ordering::Relaxed);
    let seconds = target.query.get("timeoutSeconds").and_then(|seconds| seconds.parse().ok()).unwrap_or(3600);
    let revision = target.resource_version().filter(|revision| *revision > 0);
    let watch = MockWatch {
        server: server.clone(),
        cache: MockWatchCache::of(server),
        target,
        revision,
        counted,
        expired: false,
    };
    let events = stream::unfold(watch, |mut watch| async { Some((Ok(watch.next().await?), watch)) });
    reply(200, JSON, streamed(events.take_until(sleep(Duration::from_secs(seconds)))))
}

impl MockWatch {
    async fn next(&mut self) -> Option<Bytes> {
        if self.expired {
            return None;
        }
        let events = self.cache.wait_for(|store| {
            let added = |object| json!({"type": "ADDED", "object": object});
            let events = match self.revision {
                Some(revision) => store.events(&self.target, revision),
                None => Some(store.list(&self.target).into_iter().map(added).collect()),
            };
            self.revision = self.revision.max(Some(store.revision));
            self.expired = events.is_none();
            let gone = || vec![json!({"type": "ERROR", "object": status(410, "Expired", "too old resource version")})];
            Some(events.unwrap_or_else(gone)).filter(|events| !events.is_empty())
        });
        Some(events.await.iter().map(|event| format!("{event}\n")).collect::<String>().into())
    }
}

impl Drop for MockWatch {
    fn drop(&mut self) {
        self.server.watches.fetch_sub(self.counted.into(), Ordering::Relaxed);
    }
}

/// A line every 50 ms, for ever.
pub fn log() -> MockResponse {
    let lines = stream::iter(0_u64..).then(|number| async move {
        sleep(Duration::from_millis(50)).await;
        Ok(format!("line {number}\n").into())
    });
    reply(200, TEXT, streamed(lines))
}

/// `length` bytes, made as fast as they are taken. The byte at offset `n` is `n % 251`.
pub fn bytes(server: &MockServerState, length: usize) -> MockResponse {
    const CHUNK: usize = 251 * 256;
    let chunk = (0..251).cycle().take(CHUNK).collect::<Bytes>();
    let cluster = server.cluster.clone();
    let chunks = stream::iter((0..length).step_by(CHUNK)).map(move |offset| {
        let part = chunk.slice(..CHUNK.min(length - offset));
        cluster.streamed.fetch_add(part.len() as u64, Ordering::Relaxed);
        Ok(part)
    });
    reply(200, TEXT, streamed(chunks))
}

/// A 200 whose body is reset after `start`.
pub fn broken(start: Bytes, reason: h2::Reason) -> MockResponse {
    let reset = stream::once(async move {
        // A reset discards whatever has not been written yet.
        sleep(Duration::from_millis(300)).await;
        Err(h2::Error::from(reason).into())
    });
    reply(200, JSON, streamed(stream::iter([Ok(start)]).chain(reset)))
}

/// A 200 whose body stops after `start`.
pub fn stalled(start: Bytes) -> MockResponse {
    reply(200, JSON, streamed(stream::iter([Ok(start)]).chain(stream::pending())))
}

/// Switches to whichever protocol was asked for, and echoes.
pub fn upgrade(connection: &MockConnection, request: Request<Incoming>) -> MockResponse {
    let mut reply = reply(101, TEXT, full(""));
    reply.headers_mut().insert("connection", HeaderValue::from_static("Upgrade"));
    if let Some(protocol) = request.headers().get("upgrade") {
        reply.headers_mut().insert("upgrade", protocol.clone());
    }
    tokio::spawn(connection.reset.clone().run_until_cancelled_owned(async move {
        let (mut from, mut to) = tokio::io::split(TokioIo::new(hyper::upgrade::on(request).await?));
        tokio::io::copy(&mut from, &mut to).await?;
        anyhow::Ok(to.shutdown().await?)
    }));
    reply
}
