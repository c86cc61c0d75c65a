//! GETs with a time limit, which are all that the doctor ever sends.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{FuturesUnordered, StreamExt};
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use kube::core::Status;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::base::terminal::span;
use crate::k8s::credentials::Credentials;
use crate::k8s::direct::Direct;

const MAX_BODY: usize = 1 << 30;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{why}")]
pub struct Failed {
    pub status: Option<StatusCode>,
    pub why: String,
}

impl Failed {
    fn because(why: impl ToString) -> Self {
        Self { status: None, why: why.to_string() }
    }

    pub fn unexpected() -> Self {
        Self::because("the answer is not what was asked for")
    }

    pub fn is_denial(&self) -> bool {
        matches!(self.status, Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN))
    }
}

pub async fn open(credentials: &Arc<Credentials>, address: SocketAddr, limit: Duration) -> Result<Direct, Failed> {
    within(limit, Direct::open(credentials.clone(), address)).await
}

/// Asks `servers` in turn, each `stagger` after the last, and takes the first good answer.
pub async fn any<T: DeserializeOwned>(
    servers: &[Direct],
    path: &str,
    stagger: Duration,
    deadline: Instant,
) -> Result<T, Failed> {
    let ask = async |(server, turn): (&Direct, u32)| {
        sleep(stagger * turn).await;
        json(server, path, deadline.saturating_duration_since(Instant::now())).await
    };
    let mut asked: FuturesUnordered<_> = servers.iter().zip(0..).map(ask).collect();
    let mut first_failure = None;
    while let Ok(Some(answer)) = timeout_at(deadline, asked.next()).await {
        match answer {
            Ok(object) => return Ok(object),
            Err(failed) => first_failure.get_or_insert(failed),
        };
    }
    Err(first_failure.unwrap_or(Failed::because("no server answered in time")))
}

pub async fn json<T: DeserializeOwned>(server: &Direct, path: &str, limit: Duration) -> Result<T, Failed> {
    serde_json::from_slice(&body(server, path, limit).await?).map_err(|_| Failed::unexpected())
}

/// The body of a successful answer.
pub async fn body(server: &Direct, path: &str, limit: Duration) -> Result<Bytes, Failed> {
    let response = get(server, path, limit).await?;
    let status = response.status();
    if status.is_success() {
        return Ok(response.into_body());
    }
    let message = serde_json::from_slice::<Status>(response.body()).ok().map(|status| status.message);
    Err(Failed { status: Some(status), why: message.filter(|text| !text.is_empty()).unwrap_or(status.to_string()) })
}

pub async fn get(server: &Direct, path: &str, limit: Duration) -> Result<Response<Bytes>, Failed> {
    // `Direct::get` is for small answers, and a large cluster's Nodes are not one.
    let read = async {
        let (head, body) = server.send(Request::get(path).body(Bytes::new())?).await?.into_parts();
        let body = Limited::new(body, MAX_BODY).collect().await.map_err(anyhow::Error::from_boxed)?;
        anyhow::Ok(Response::from_parts(head, body.to_bytes()))
    };
    within(limit, read).await
}

async fn within<T, E: ToString>(limit: Duration, work: impl Future<Output = Result<T, E>>) -> Result<T, Failed> {
    let result = timeout(limit, work).await.map_err(|_| Failed::because(format!("no answer in {}", span(limit))))?;
    result.map_err(Failed::because)
}
