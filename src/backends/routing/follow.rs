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
use tokio::time::{Instant, sleep, sleep_until};

use super::Answer;
use crate::backends::{Backend, Backends, Download, Leave};

pub struct Followed {
    events: Option<Download>,
    ending: BoxFuture<'static, ()>,
    old_enough: Instant,
    had_event: bool,
    counted_on: Option<Arc<Backend>>,
}

impl Backends {
    /// Only callers' watches are `counted`.
    pub fn follow(&self, answer: Answer, counted: bool) -> Response<Followed> {
        let Answer { response, backend, mut notices, .. } = answer;
        let (config, stopping) = (self.config.load(), self.stopping.clone());
        let (old_enough, spread) = (Instant::now() + config.watch_min_age, config.drain_spread);
        let leaving = async move {
            if notices.next().await == Leave::Gradually {
                tokio::select! { () = sleep(spread.mul_f64(fastrand::f64())) => {}, _ = notices.failure(|_| true) => {} }
            }
        };
        let ending = async move {
            stopping.run_until_cancelled_owned(leaving).await;
            sleep_until(old_enough).await;
        };
        backend.watches.fetch_add(usize::from(counted), Relaxed);
        let (ending, counted_on) = (ending.boxed(), counted.then_some(backend));
        response.map(|events| Followed { events: Some(events), ending, old_enough, had_event: false, counted_on })
    }
}

impl Body for Followed {
    type Data = Bytes;
    type Error = std::convert::Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        loop {
            if self.ending.poll_unpin(cx).is_ready() {
                (self.events, self.ending) = (None, std::future::ready(()).boxed());
                return Poll::Ready(None);
            }
            let Some(events) = &mut self.events else { return Poll::Pending };
            match ready!(Pin::new(events).poll_frame(cx)) {
                Some(Ok(frame)) => {
                    self.had_event |= frame.data_ref().is_some_and(|data| !data.is_empty());
                    return Poll::Ready(Some(Ok(frame)));
                }
                None if self.had_event => return Poll::Ready(None),
                None | Some(Err(_)) => (self.events, self.ending) = (None, sleep_until(self.old_enough).boxed()),
            }
        }
    }
}

impl Drop for Followed {
    fn drop(&mut self) {
        if let Some(backend) = &self.counted_on {
            backend.watches.fetch_sub(1, Relaxed);
        }
    }
}
