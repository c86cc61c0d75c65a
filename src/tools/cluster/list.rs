//! Lists objects a page at a time.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::StatusCode;
use jiff::Timestamp;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::k8s::client::{ApiClient, ApiError, within};
use crate::policy::reply;

const PAGE_SIZE: &str = "500";
/// With the pauses that a full server asks for.
const PAGE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_PAGE_BYTES: usize = 1 << 30;
const MAX_RESTARTS: usize = 5;

#[derive(Default, Deserialize)]
#[serde(default)]
struct ListPage<'a> {
    metadata: PageMetadata,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

/// The fields of a list's metadata, and of an item's.
#[derive(Default, Deserialize)]
#[serde(default)]
struct PageMetadata {
    #[serde(rename = "continue")]
    next: String,
    namespace: String,
    name: String,
}

/// Hands each item to `visit` once, with the API server's time. `selectors` are pairs for the query.
pub async fn list<T: DeserializeOwned>(
    client: &kube::Client,
    path: &str,
    selectors: &[(&str, &str)],
    mut visit: impl FnMut(T, Timestamp),
) -> Result<()> {
    let client = ApiClient::from(client.clone()).with_body_limit(MAX_PAGE_BYTES);
    let mut next = String::new();
    let mut visited = HashSet::new();
    let mut restarts = 0;
    loop {
        let pairs = [("limit", PAGE_SIZE), ("continue", &next)];
        let given = pairs.iter().chain(selectors).filter(|(_, value)| !value.is_empty());
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
        let response = within(PAGE_TIMEOUT, client.get(&format!("{path}?{query}"))).await?;
        let page = serde_json::from_slice::<ListPage>(response.body());
        // The list has outlasted etcd's history. The refusal usually says where to go on.
        if response.status() == StatusCode::GONE && !next.is_empty() {
            next = page.unwrap_or_default().metadata.next;
            restarts += usize::from(next.is_empty());
            ensure!(restarts <= MAX_RESTARTS, "the list keeps expiring before it has been read");
            continue;
        }
        if !response.status().is_success() {
            return Err(ApiError::refused(&response).into());
        }
        let page = page.context("the answer is no list")?;
        let now = reply::date(response.headers()).unwrap_or_else(Timestamp::now);
        for item in page.items.unwrap_or_default() {
            let PageMetadata { namespace, name, .. } = serde_json::from_str::<ListPage>(item.get())?.metadata;
            if visited.insert((namespace, name)) {
                visit(serde_json::from_str(item.get())?, now);
            }
        }
        next = page.metadata.next;
        if next.is_empty() {
            return Ok(());
        }
    }
}

/// Words a failure to list `what`, with the advice that fits its cause.
pub fn cannot_list(what: &str, error: anyhow::Error) -> anyhow::Error {
    let advice = match error.downcast_ref().and_then(ApiError::status).map(|status| status.as_u16()) {
        Some(400) => "; check the selector",
        Some(401 | 403) => "; use an administrator's kubeconfig",
        Some(429) => "; the API servers are overloaded, so try again later",
        _ => "",
    };
    anyhow::anyhow!("cannot list {what}: {error:#}{advice}")
}
