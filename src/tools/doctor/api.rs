//! The doctor's connections, and a read that any of several servers may answer. It only ever sends GETs.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout_at};

use crate::k8s::client::{ApiClient, ApiError, within};
use crate::k8s::credentials::Credentials;

/// Room for the list of a large cluster's Nodes.
const MAX_BODY: usize = 1 << 30;

pub async fn connect(
    credentials: &Arc<Credentials>,
    address: SocketAddr,
    limit: Duration,
) -> Result<ApiClient, ApiError> {
    Ok(within(limit, ApiClient::connect(credentials.clone(), address)).await?.with_body_limit(MAX_BODY))
}

/// Sends the GET on each of `clients`, `stagger` apart, and takes the first good answer.
pub async fn get_from_any<T: DeserializeOwned>(
    clients: &[ApiClient],
    path: &str,
    stagger: Duration,
    deadline: Instant,
) -> Result<T, ApiError> {
    let attempt = async |(client, turn): (&ApiClient, u32)| {
        sleep(stagger * turn).await;
        within(deadline.saturating_duration_since(Instant::now()), client.get_json(path)).await
    };
    let mut attempts: FuturesUnordered<_> = clients.iter().zip(0..).map(attempt).collect();
    let mut first_error = None;
    while let Ok(Some(answer)) = timeout_at(deadline, attempts.next()).await {
        match answer {
            Ok(object) => return Ok(object),
            Err(error) => first_error.get_or_insert(error),
        };
    }
    Err(first_error.unwrap_or(ApiError::Other("no server answered in time".into())))
}
