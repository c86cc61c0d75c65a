//! An open watch. However it is lost, the caller sees a clean end, which client-go resumes without a relist.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::Response;
use http_body::{Body, Frame};
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::attempt::Answer;
use crate::base::config::Config;
use crate::health::Leave;
use crate::k8s::transport::Download;
use crate::upstream::backend::Backend;

pub struct WatchBody {
    events: Option<Download>,
    ending: BoxFuture<'static, ()>,
    /// It does not end before this, because client-go lists again after a very short watch with no event.
    old_enough: Instant,
    had_event: bool,
    backend: Arc<Backend>,
}

impl WatchBody {
    pub(super) fn new(answer: Answer, config: &Config, stopping: CancellationToken) -> Response<Self> {
        let Answer { response, backend, leave_signals, conn, .. } = answer;
        let old_enough = Instant::now() + config.watch_min_age;
        let spread = config.drain_spread;
        let ending = async move {
            let drained = async {
                leave_signals.wait(Leave::Gradually).await;
                _ = timeout(spread.mul_f64(fastrand::f64()), leave_signals.wait(Leave::Now)).await;
            };
            tokio::select! { biased; () = drained => {}, () = conn.abandoned() => {}, () = stopping.cancelled() => {} }
            sleep_until(old_enough).await;
        };
        backend.watches.fetch_add(1, Relaxed);
        response.map(|events| Self {
            events: Some(events),
            ending: ending.boxed(),
            old_enough,
            had_event: false,
            backend,
        })
    }
}

impl Body for WatchBody {
    type Data = Bytes;
    type Error = std::convert::Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        loop {
            if self.ending.poll_unpin(cx).is_ready() {
                self.events = None;
                self.ending = std::future::ready(()).boxed();
                return Poll::Ready(None);
            }
            let Some(events) = &mut self.events else { return Poll::Pending };
            match ready!(Pin::new(events).poll_frame(cx)) {
                Some(Ok(frame)) => {
                    self.had_event |= frame.data_ref().is_some_and(|data| !data.is_empty());
                    return Poll::Ready(Some(Ok(frame)));
                }
                None if self.had_event => return Poll::Ready(None),
                None | Some(Err(_)) => {
                    self.events = None;
                    self.ending = sleep_until(self.old_enough).boxed();
                }
            }
        }
    }
}

impl Drop for WatchBody {
    fn drop(&mut self) {
        self.backend.watches.fetch_sub(1, Relaxed);
    }
}
