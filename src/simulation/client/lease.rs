//! A kubelet's lease controller: five tries, then reads with a backoff until one succeeds, then five more.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode};
use tokio::time::timeout;

use super::backoff::ClientBackoff;
use super::rest::RestClient;
use crate::policy::resource_version;
use crate::simulation::clock::{ms, secs};

pub const LEASE_TIMEOUT: Duration = secs(10);
const TRIES: usize = 5;
const FIRST_BACKOFF: Duration = ms(200);
const LAST_BACKOFF: Duration = secs(7);

pub struct LeaseController<'a> {
    client: &'a RestClient,
    path: String,
    version: String,
    pub failed_tries: u32,
}

impl<'a> LeaseController<'a> {
    pub fn new(client: &'a RestClient, path: &str) -> Self {
        Self { client, path: format!("{path}?timeout=10s"), version: "1".into(), failed_tries: 0 }
    }

    /// One turn. Returns whether it renewed the Lease.
    pub async fn sync(&mut self) -> bool {
        if self.update().await {
            return true;
        }
        self.ensure().await;
        self.update().await
    }

    async fn update(&mut self) -> bool {
        for _ in 0..TRIES {
            match self.call(Method::PUT, lease(&self.version)).await {
                Some(StatusCode::OK) => return true,
                Some(StatusCode::CONFLICT) => self.ensure().await,
                _ => self.failed_tries += 1,
            }
        }
        false
    }

    async fn ensure(&mut self) {
        let mut backoff = ClientBackoff::new(FIRST_BACKOFF, LAST_BACKOFF);
        while self.call(Method::GET, Bytes::new()).await != Some(StatusCode::OK) {
            self.failed_tries += 1;
            backoff.pause(&self.client.world).await;
        }
    }

    async fn call(&mut self, method: Method, body: Bytes) -> Option<StatusCode> {
        let (status, answer) = timeout(LEASE_TIMEOUT, self.client.call(method, &self.path, body)).await.ok()?.ok()?;
        if status == StatusCode::OK {
            self.version = resource_version::of(&answer).unwrap();
        }
        Some(status)
    }
}

pub fn lease(version: &str) -> Bytes {
    format!(r#"{{"kind":"Lease","metadata":{{"resourceVersion":"{version}"}}}}"#).into()
}
