//! The metrics port: plain HTTP, read-only, and open to anyone who can reach it.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

const MAX_SCRAPERS: usize = 16;
const SCRAPE_LIMIT: Duration = Duration::from_secs(10);
const LARGEST_PAGE: u64 = 1 << 20;
const ACCEPT_PAUSE: Duration = Duration::from_millis(5);

/// The contents of `/metrics` and `/livez`.
pub trait AdminPages: Clone + Send + Sync + 'static {
    fn metrics(&self) -> anyhow::Result<String>;
    /// The JSON of `/status`, which only callers on this host get.
    fn status(&self) -> Option<String> {
        None
    }
    fn livez_path(&self) -> &str {
        "/livez"
    }
    fn livez(&self) -> impl Future<Output = anyhow::Result<()>> + Send;
}

pub async fn serve(listener: TcpListener, pages: impl AdminPages) {
    let mut scrapers = VecDeque::<AbortOnDropHandle<()>>::new();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        scrapers.retain(|scraper| !scraper.is_finished());
        // The oldest connection is closed, so that idle connections cannot keep the liveness probe out.
        scrapers.truncate(MAX_SCRAPERS - 1);
        let pages = pages.clone();
        scrapers.push_front(AbortOnDropHandle::new(tokio::spawn(async move {
            let service = hyper::service::service_fn(|request| page(&pages, request, peer.ip()));
            let mut server = hyper::server::conn::http1::Builder::new();
            let serving =
                server.keep_alive(false).max_buf_size(16 << 10).serve_connection(TokioIo::new(stream), service);
            _ = timeout(SCRAPE_LIMIT, serving).await;
        })));
        tokio::task::yield_now().await;
    }
}

/// The body of a page on such a port.
pub async fn fetch(address: SocketAddr, path: &str) -> anyhow::Result<String> {
    let exchange = async {
        let mut stream = TcpStream::connect(address).await?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        let mut answer = String::new();
        stream.take(LARGEST_PAGE).read_to_string(&mut answer).await?;
        Ok(answer.split_once("\r\n\r\n").unwrap_or_default().1.to_owned())
    };
    timeout(SCRAPE_LIMIT, exchange).await?
}

async fn page<B>(pages: &impl AdminPages, request: Request<B>, peer: IpAddr) -> http::Result<Response<Full<Bytes>>> {
    let failed = |error: anyhow::Error| (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n"));
    let (status, text) = match request.uri().path() {
        _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
            (StatusCode::METHOD_NOT_ALLOWED, "this port is read-only\n".into())
        }
        "/metrics" => pages.metrics().map_or_else(failed, |text| (StatusCode::OK, text)),
        "/status"
            if peer.to_canonical().is_loopback()
                && let Some(json) = pages.status() =>
        {
            (StatusCode::OK, json)
        }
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
