//! TCP to an API server, through the kubeconfig's proxy if it has one.
//!
//! kube's own connector would use glibc's resolver, which can crash a static binary.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Uri;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::dns::Name;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use tokio::net::TcpStream;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt};

use crate::k8s::resolve;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Its stream is TLS only where the proxy's own URL is `https`.
pub type TcpConnector = BoxCloneSyncService<Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;

pub fn tcp_connector(proxy: Option<&Uri>, tls: &rustls::ClientConfig) -> Result<TcpConnector> {
    let lookup = |name: Name| async move { resolve::lookup(name.as_str(), 0).await.map(Vec::<SocketAddr>::into_iter) };
    let mut tcp = HttpConnector::new_with_resolver(tower::service_fn(lookup));
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let Some(proxy) = proxy else {
        return Ok(TcpConnector::new(tcp.map_response(MaybeHttpsStream::Http).map_err(BoxError::from)));
    };
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let login = proxy.authority().and_then(|authority| authority.as_str().rsplit_once('@'));
    let login = login.map(|(login, _)| login.split_once(':').unwrap_or((login, "")));
    let login = login.map(|(user, password)| (decode(user), decode(password)));
    Ok(match proxy.scheme_str() {
        Some("http" | "https") => {
            let mut tunnel = Tunnel::new(proxy.clone(), HttpsConnector::from((tcp, tls.clone())));
            if let Some((user, password)) = login {
                tunnel = tunnel.with_auth(format!("Basic {}", BASE64_STANDARD.encode(user + ":" + &password)).parse()?);
            }
            TcpConnector::new(tunnel.map_err(BoxError::from))
        }
        Some("socks5" | "socks5h") => {
            let mut socks = SocksV5::new(proxy.clone(), tcp);
            if let Some((user, password)) = login {
                socks = socks.with_auth(user, password);
            }
            TcpConnector::new(socks.map_response(MaybeHttpsStream::Http).map_err(BoxError::from))
        }
        _ => bail!("`proxy-url` or HTTPS_PROXY must begin with http://, https:// or socks5://"),
    })
}
