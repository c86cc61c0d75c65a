//! The metrics port: plain HTTP, read-only, and open to anyone who can reach it.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

const MAX_SCRAPERS: usize = 16;
const SCRAPE_LIMIT: Duration = Duration::from_secs(10);
const ACCEPT_PAUSE: Duration = Duration::from_millis(5);

/// The contents of `/metrics` and `/livez`.
pub trait AdminPages: Clone + Send + Sync + 'static {
    fn metrics(&self) -> anyhow::Result<String>;
    fn livez_path(&self) -> &str {
        "/livez"
    }
    fn livez(&self) -> impl Future<Output = anyhow::Result<()>> + Send;
}

pub async fn serve(listener: TcpListener, pages: impl AdminPages) {
    let mut scrapers = VecDeque::<AbortOnDropHandle<()>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        scrapers.retain(|scraper| !scraper.is_finished());
        // The oldest connection is closed, so that idle connections cannot keep the liveness probe out.
        scrapers.truncate(MAX_SCRAPERS - 1);
        let pages = pages.clone();
        scrapers.push_front(AbortOnDropHandle::new(tokio::spawn(async move {
            let service = hyper::service::service_fn(|request| page(&pages, request));
            let mut server = hyper::server::conn::http1::Builder::new();
            let serving =
                server.keep_alive(false).max_buf_size(16 << 10).serve_connection(TokioIo::new(stream), service);
            _ = timeout(SCRAPE_LIMIT, serving).await;
        })));
        tokio::task::yield_now().await;
    }
}

async fn page<B>(pages: &impl AdminPages, request: Request<B>) -> http::Result<Response<Full<Bytes>>> {
    let failed = |error: anyhow::Error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n"));
    let (status, text) = match request.uri().path() {
        _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
            (StatusCode::METHOD_NOT_ALLOWED, "this port is read-only\n".into())
        }
        "/metrics" => pages.metrics().map_or_else(failed, |text| (StatusCode::OK, text)),
        path if path == pages.livez_path() => {
            pages.livez().await.map_or_else(failed, |()| (StatusCode::OK, "ok\n".into()))
        }
        _ => (StatusCode::NOT_FOUND, "there are /metrics and /livez\n".into()),
    };
    Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")
        .body(text.into())
}
