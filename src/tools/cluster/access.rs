//! An administrator's identity, made once and used for every server.
//!
//! The client is put together from kube's layers, since kube's own builder runs a login plugin three times for each.

use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderValue, Uri, header};
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::rt::TokioExecutor;
use kube::client::middleware::{AuthLayer, BaseUriLayer, ExtraHeadersLayer};
use kube::client::{AuthError, Body, ConfigExt};
use kube::config::AuthInfo;
use rustls::pki_types::ServerName;
use rustls::sign::SingleCertAndKey;
use secrecy::ExposeSecret;
use tower::{BoxError, Service, ServiceBuilder, ServiceExt};

use super::connector::{TcpConnector, tcp_connector};
use super::kubeconfig;
use crate::k8s::credentials::{CertificatePair, SERVICE_NAME};
use crate::k8s::resolve::HostPort;

pub struct ClusterAccess {
    url: Uri,
    tls_server_name: Option<ServerName<'static>>,
    tls: rustls::ClientConfig,
    tcp: TcpConnector,
    auth: Option<AuthLayer>,
    headers: ExtraHeadersLayer,
    /// Names are resolved by a proxy, and may mean nothing here.
    pub has_proxy: bool,
    /// Without verification, the credentials go to no server that the user has not named.
    pub verifies: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ServerRole {
    /// An address of the kubeconfig's own server, which may be a gateway.
    Entry,
    ApiServer,
}

impl ClusterAccess {
    /// Runs the kubeconfig's plugin, if it has one, for as long as that takes.
    pub async fn load(file: Option<&Path>, context: Option<&str>) -> Result<Self> {
        let mut config = kubeconfig::load(file, context).await?;
        _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let agent = HeaderValue::from_static(concat!("leasegate/", env!("CARGO_PKG_VERSION")));
        config.headers.push((header::USER_AGENT, agent));
        let describe = |error: kube::Error| anyhow!("cannot use the kubeconfig's user: {}", describe(&error));
        let headers = config.extra_headers_layer().map_err(describe)?;
        let auth = config.auth_layer().map_err(describe)?;

        // kube looks for a plugin's certificate by running it again, which is needed only if it gave no token.
        let user = std::mem::take(&mut config.auth_info);
        config.auth_info.exec = user.exec.clone().filter(|_| auth.is_none());
        let mut tls = config.rustls_client_config().map_err(describe)?;
        if let Some(pair) = certificate(&user).context("cannot use the kubeconfig's user")? {
            tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(pair.key));
        }
        let tls_server_name = config.tls_server_name.map(ServerName::try_from).transpose();
        Ok(Self {
            tcp: tcp_connector(config.proxy_url.as_ref(), &tls)?,
            has_proxy: config.proxy_url.is_some(),
            verifies: !config.accept_invalid_certs && config.cluster_url.scheme_str() == Some("https"),
            tls_server_name: tls_server_name.context("the kubeconfig's `tls-server-name` is no host name")?,
            url: config.cluster_url,
            tls,
            auth,
            headers,
        })
    }

    /// The kubeconfig's server.
    pub fn entry(&self) -> HostPort {
        let host = self.url.host().unwrap_or_default().trim_matches(['[', ']']).into();
        let usual = if self.url.scheme_str() == Some("http") { 80 } else { 443 };
        HostPort { host, port: self.url.port_u16().unwrap_or(usual) }
    }

    /// A client of one server, with no retries. Only HTTP/1.1 can carry an `exec`.
    pub fn client(&self, address: &HostPort, role: ServerRole, allows_http2: bool) -> Result<kube::Client> {
        let target: Uri = format!("https://{address}").parse()?;
        let tcp = self.tcp.clone().map_request(move |_: Uri| target.clone());
        let with_name = |name: Option<ServerName<'static>>| {
            let mut builder = HttpsConnectorBuilder::new().with_tls_config(self.tls.clone()).https_or_http();
            if let Some(name) = name {
                builder = builder.with_server_name_resolver(FixedServerNameResolver::new(name));
            }
            match allows_http2 {
                true => builder.enable_all_versions().wrap_connector(tcp.clone()),
                false => builder.enable_http1().wrap_connector(tcp.clone()),
            }
        };
        let usual = with_name(self.tls_server_name.clone());
        // A server's certificate may lack the kubeconfig's host, which may be another server's own address.
        let may_differ = role == ServerRole::ApiServer && self.tls_server_name.is_none();
        let other = may_differ.then(|| with_name(ServerName::try_from(SERVICE_NAME).ok()));
        let connector = tower::service_fn(move |uri: Uri| {
            let first = usual.clone().call(uri.clone());
            let mut other = other.clone();
            Box::pin(async move {
                match (first.await, &mut other) {
                    (Err(error), Some(other)) if error.to_string().contains("certificate") => other.call(uri).await,
                    (result, _) => result,
                }
            })
        });

        // A prefix belongs to a gateway, never to an API server.
        let mut base = self.url.clone().into_parts();
        if role == ServerRole::ApiServer {
            base.path_and_query = Some(http::uri::PathAndQuery::from_static("/"));
        }
        let service = ServiceBuilder::new()
            .map_err(|error: BoxError| BoxError::from(describe(&*error)))
            .layer(BaseUriLayer::new(Uri::from_parts(base)?))
            .option_layer(self.auth.as_ref())
            .layer(&self.headers)
            .map_err(BoxError::from)
            .service(hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build::<_, Body>(connector));
        Ok(kube::Client::new(service, "default"))
    }
}

/// kube would refuse an X.509 v1 certificate, which is what MicroK8s issues.
fn certificate(user: &AuthInfo) -> Result<Option<CertificatePair>> {
    let read = |field: &str, data: Option<&str>, path: &Option<String>| match (data, path) {
        (Some(data), _) => {
            BASE64_STANDARD.decode(data).map(Some).map_err(|_| anyhow!("its `{field}-data` is not base64"))
        }
        (None, Some(path)) => {
            std::fs::read(path).map(Some).with_context(|| format!("cannot read its `{field}` {path}"))
        }
        (None, None) => Ok(None),
    };
    let chain = read("client-certificate", user.client_certificate_data.as_deref(), &user.client_certificate)?;
    let key = read("client-key", user.client_key_data.as_ref().map(ExposeSecret::expose_secret), &user.client_key)?;
    chain.map(|chain| CertificatePair::parse(&chain, key.as_ref().unwrap_or(&chain))).transpose()
}

/// The innermost cause, which is the one that says something. kube would quote a plugin's output, token and all.
fn describe(error: &(dyn Error + 'static)) -> String {
    let causes = || std::iter::successors(Some(error), |error| (*error).source());
    let is_connect = error.downcast_ref().is_some_and(hyper_util::client::legacy::Error::is_connect);
    let cause = causes().last().map(ToString::to_string).unwrap_or_default();
    match causes().find_map(|cause| cause.downcast_ref()) {
        Some(AuthError::AuthExecRun { cmd, out }) => format!("its plugin `{cmd}` ended with {}", out.status),
        Some(AuthError::AuthExecParse(_)) => "its plugin printed no ExecCredential; run it by hand to see why".into(),
        Some(AuthError::AuthExecStart(cause)) => format!("its plugin cannot be started: {cause}"),
        Some(other) => other.to_string(),
        None if is_connect => format!("cannot connect: {cause}"),
        None => cause,
    }
}
