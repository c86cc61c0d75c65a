//! Waits until proxies have left a drained server. Each is asked, so no node writes anything for it.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use crate::base::terminal::count;
use crate::health::state::BackendState;
use crate::telemetry::status::Status;

const CONCURRENCY: usize = 100;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// Asks each of `proxies`, and then again those that have not left, until none is left or `limit` has passed. Returns
/// why each that remains does, by its name.
pub async fn until_left<P>(
    server: &str,
    mut proxies: Vec<(String, P)>,
    ask: impl AsyncFn(&P) -> Result<Status>,
    limit: Duration,
) -> BTreeMap<String, String> {
    let began = Instant::now();
    let mut pause = FIRST_PAUSE;
    loop {
        let answers = stream::iter(&proxies).map(async |(name, proxy)| {
            let why =
                ask(proxy).await.map_or_else(|error| Some(format!("{error:#}")), |status| why_not(&status, server));
            Some((name.clone(), why?))
        });
        let remaining: BTreeMap<_, _> = answers.buffer_unordered(CONCURRENCY).filter_map(async |it| it).collect().await;
        if remaining.is_empty() || began.elapsed() >= limit {
            return remaining;
        }
        if remaining.len() < proxies.len() || pause == FIRST_PAUSE {
            _ = writeln!(
                std::io::stderr(),
                "Waiting for {} to leave {server}.",
                count(remaining.len() as u64, "client")
            );
        }
        proxies.retain(|(name, _)| remaining.contains_key(name));
        sleep(pause.min(limit.saturating_sub(began.elapsed()))).await;
        pause = pause.mul_f64(1.5).min(LONGEST_PAUSE);
    }
}

/// `None` once the proxy has left `server`, and will not return to it.
fn why_not(status: &Status, server: &str) -> Option<String> {
    if status.waiting_for_port || status.bypassed {
        return Some("it does not go through its proxy, so no drain moves it".into());
    }
    let in_use = status.backends.iter().find(|backend| backend.active);
    if in_use.is_some_and(|backend| backend.address != server && backend.sources == ["kubeconfig"]) {
        return Some("it uses only the kubeconfig's address, which may lead to that server".into());
    }
    let backend = status.backends.iter().find(|backend| backend.address == server)?;
    let relayed = status.relay.as_ref().and_then(|relay| relay.connections.get(server)).copied().unwrap_or(0);
    Some(match backend.state {
        BackendState::Healthy | BackendState::Recovering => {
            "it has not heard of the drain; the chart, or deploy/coordinator/readers.yaml, lets it read drains".into()
        }
        _ if backend.active => "it has no better server".into(),
        _ if backend.watches > 0 => "it still has watches there".into(),
        _ if relayed > 0 => "the node's other clients are still connected there".into(),
        _ => return None,
    })
}
