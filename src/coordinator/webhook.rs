//! Serves the admission webhooks. It allows every change, but delays a cordon until the proxies have had its drain.

use std::cell::RefCell;
use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{FuturesUnordered, StreamExt};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Node;
use kube::core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview};
use kube::{Api, Client, Resource};
use prometheus::HistogramVec;
use serde::de::DeserializeOwned;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::cordons::{self, ControlPlaneHost};
use super::injector::Injector;
use super::publish;
use super::registration::{PODS_PATH, WebhookCredentials};
use crate::k8s::objects;

/// A review holds two copies of a Node.
const MAX_BODY: usize = 8 << 20;
const MAX_CONNECTIONS: usize = 512;
/// A connection carries one review, which the API server gives up on sooner.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(6);
/// With the hold, this stays within the webhook's timeout.
const PUBLISH_TIMEOUT: Duration = Duration::from_millis(2500);
/// Each write to a Node makes the API server ask again, so a cordon whose every review is slow might never land.
/// After a review that took this long to publish, the next one for that Node passes at once.
const SLOW_REVIEW: Duration = Duration::from_millis(500);
const REPEAT_WINDOW: Duration = Duration::from_secs(3);

pub struct Webhook {
    client: Client,
    credentials: watch::Receiver<Option<WebhookCredentials>>,
    injector: Option<Injector>,
    durations: HistogramVec,
    /// When a slow review ended, by Node and by whether it was a cordon.
    slow_reviews: RefCell<HashMap<(String, bool), Instant>>,
}

impl Webhook {
    pub fn new(
        client: Client,
        credentials: watch::Receiver<Option<WebhookCredentials>>,
        injector: Option<Injector>,
        durations: HistogramVec,
    ) -> Self {
        Self { client, credentials, injector, durations, slow_reviews: RefCell::default() }
    }

    /// Serves until `stop`, then finishes the reviews that it holds.
    pub async fn serve(&self, listener: TcpListener, stop: impl Future<Output = ()>) {
        let mut stop = std::pin::pin!(stop);
        let mut open = FuturesUnordered::new();
        loop {
            tokio::select! {
                () = &mut stop => break,
                Some(_) = open.next() => {}
                accepted = listener.accept() => match accepted {
                    // Closing the excess lets a cordon through at once, where a queue would hold it.
                    Ok(_) if open.len() >= MAX_CONNECTIONS => {}
                    Ok((stream, _)) => open.push(timeout(CONNECTION_TIMEOUT, self.connection(stream))),
                    Err(error) => {
                        tracing::warn!("cannot accept a connection: {error}");
                        sleep(Duration::from_millis(100)).await;
                    }
                },
            }
        }
        drop(listener);
        open.count().await;
    }

    async fn connection(&self, stream: TcpStream) -> anyhow::Result<()> {
        let Some(WebhookCredentials { tls, token, .. }) = self.credentials.borrow().clone() else { return Ok(()) };
        stream.set_nodelay(true)?;
        let stream = tokio_rustls::TlsAcceptor::from(tls).accept(stream).await?;
        let service = hyper::service::service_fn(|request| async {
            let (status, body) = self
                .route(request, &token)
                .await
                .map_or_else(|status| (status, Vec::new()), |body| (StatusCode::OK, body));
            let mut response = Response::new(Full::<Bytes>::from(body));
            *response.status_mut() = status;
            response
                .headers_mut()
                .insert(http::header::CONTENT_TYPE, http::HeaderValue::from_static("application/json"));
            Ok::<_, Infallible>(response)
        });
        let mut server = hyper::server::conn::http1::Builder::new();
        server.keep_alive(false).max_buf_size(16 << 10);
        Ok(server.serve_connection(TokioIo::new(stream), service).await?)
    }

    async fn route(&self, request: Request<Incoming>, token: &str) -> Result<Vec<u8>, StatusCode> {
        if request.uri().path() == "/healthz" {
            return Ok(b"{}".into());
        }
        let (prefix, given) = request.uri().path().rsplit_once('/').unwrap_or_default();
        let is_pod = prefix.ends_with(PODS_PATH);
        let genuine = aws_lc_rs::constant_time::verify_slices_are_equal(given.as_bytes(), token.as_bytes()).is_ok();
        if !genuine || request.method() != Method::POST {
            return Err(StatusCode::NOT_FOUND);
        }
        let _timer = self.durations.with_label_values(&[if is_pod { "inject" } else { "cordon" }]).start_timer();
        let response = match &self.injector {
            _ if !is_pod => self.answer_cordon(&read_review(request).await?).await,
            Some(injector) => injector.review(&read_review(request).await?).await,
            None => return Err(StatusCode::NOT_FOUND),
        };
        serde_json::to_vec(&response.into_review()).or(Err(StatusCode::INTERNAL_SERVER_ERROR))
    }

    async fn answer_cordon(&self, review: &AdmissionRequest<Node>) -> AdmissionResponse {
        let mut response = AdmissionResponse::from(review);
        if let Err(error) = self.review(review).await {
            tracing::warn!(node = ?review.name, "let a change through without updating the drains: {error:#}");
            response.warnings = Some(vec!["leasegate could not update its drains; see the coordinator's log".into()]);
        }
        response
    }

    async fn review(&self, review: &AdmissionRequest<Node>) -> anyhow::Result<()> {
        let cordoned =
            |node: &Option<Node>| node.as_ref().and_then(|node| node.spec.as_ref()?.unschedulable) == Some(true);
        let cordons = cordoned(&review.object);
        if review.dry_run || cordons == cordoned(&review.old_object) {
            return Ok(());
        }
        let key = (review.name.clone(), cordons);
        self.slow_reviews.borrow_mut().retain(|(node, was_cordon), ended| {
            ended.elapsed() < REPEAT_WINDOW && (*node != review.name || *was_cordon == cordons)
        });
        if self.slow_reviews.borrow().contains_key(&key) {
            return Ok(());
        }

        let began = Instant::now();
        let published = timeout(PUBLISH_TIMEOUT, self.publish(&review.name, cordons)).await;
        let was_slow = began.elapsed() >= SLOW_REVIEW;
        if let Ok(Ok(release)) = published {
            sleep_until(release).await;
        }
        if was_slow {
            self.slow_reviews.borrow_mut().insert(key, Instant::now());
        }
        published.map_err(|_| anyhow::anyhow!("the API server took over {PUBLISH_TIMEOUT:?}"))?.map(drop)
    }

    /// Returns when the change may go through. Of the review, only the Node's name is trusted.
    async fn publish(&self, name: &str, cordons: bool) -> anyhow::Result<Instant> {
        anyhow::ensure!(objects::is_name(name), "that is not the name of a Node");
        let (node, _) = objects::read(&Api::<Node>::all(self.client.clone()), name).await?;
        let Some(host) = node.as_ref().and_then(ControlPlaneHost::of) else { return Ok(Instant::now()) };
        let hold = publish::edit(&self.client, async |drains, now| {
            if cordons {
                return Ok(cordons::announce(drains, &host, now));
            }
            cordons::lift(drains, name);
            Ok(Duration::ZERO)
        })
        .await?;
        let what = if cordons { "draining" } else { "drain lifted" };
        tracing::info!(node = name, addresses = ?host.addresses, ?hold, "{what}");
        Ok(Instant::now() + hold)
    }
}

async fn read_review<K: Resource + DeserializeOwned>(
    request: Request<Incoming>,
) -> Result<AdmissionRequest<K>, StatusCode> {
    let body = Limited::new(request.into_body(), MAX_BODY).collect().await.or(Err(StatusCode::PAYLOAD_TOO_LARGE))?;
    let review: AdmissionReview<K> = serde_json::from_slice(&body.to_bytes()).or(Err(StatusCode::BAD_REQUEST))?;
    review.try_into().or(Err(StatusCode::BAD_REQUEST))
}
