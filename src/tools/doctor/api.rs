//! The doctor's connections, and a read that any of several servers may answer. It only ever sends GETs.

use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout_at};

use crate::k8s::client::{ApiClient, ApiError, patiently, within};
use crate::k8s::resolve::HostPort;
use crate::tools::cluster::{ClusterAccess, ServerRole};

/// Room for the list of a large cluster's Nodes.
const MAX_BODY: usize = 1 << 30;

pub fn client(access: &ClusterAccess, address: &HostPort, role: ServerRole) -> Result<ApiClient, ApiError> {
    let client = access.client(address, role, true).map_err(|error| ApiError::Other(error.to_string()))?;
    Ok(ApiClient::from(client).with_body_limit(MAX_BODY))
}

/// Opens the connection, so that no handshake is in what is timed later. Any answer will do.
pub async fn connect(
    access: &ClusterAccess,
    address: &HostPort,
    role: ServerRole,
    limit: Duration,
) -> Result<ApiClient, ApiError> {
    let client = client(access, address, role)?;
    within(limit, client.get("/livez/ping")).await?;
    Ok(client)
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
        within(deadline.saturating_duration_since(Instant::now()), patiently(|| client.get_json(path))).await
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
