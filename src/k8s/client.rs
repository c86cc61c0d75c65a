//! The lookout's own connection to one server. Unlike the coordinator's client, it never fails over.

use std::net::SocketAddr;
use std::sync::Arc;

use http::Request;
use kube::Client;
use kube::client::Body;
use tokio::sync::OnceCell;

use crate::k8s::credentials::Credentials;
use crate::k8s::direct::Direct;

/// Dials on first use, and only once: replace it when it breaks.
pub fn open(credentials: Arc<Credentials>, address: SocketAddr) -> Client {
    let connection = Arc::new(OnceCell::new());
    let service = tower::service_fn(move |request: Request<Body>| {
        let connection = connection.clone();
        let credentials = credentials.clone();
        async move {
            let (head, body) = request.into_parts();
            let request = Request::from_parts(head, body.collect_bytes().await?);
            let direct = connection.get_or_try_init(|| Direct::open(credentials, address)).await?;
            anyhow::Ok(direct.send(request).await?)
        }
    });
    Client::new(service, "default")
}
