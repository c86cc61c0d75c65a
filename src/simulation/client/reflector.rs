//! client-go's reflector: it lists, watches, and resumes or lists again according to how the watch ended.

use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use http::{Method, StatusCode};
use tokio::time::{Instant, sleep};

use super::rest::RestClient;
use crate::simulation::clock::{ms, secs};
use crate::simulation::cluster::PODS;

/// client-go's 0.8 s with its mean jitter.
const FIRST_BACKOFF: Duration = ms(1200);
const LAST_BACKOFF: Duration = secs(30);
const BACKOFF_RESET: Duration = secs(120);
/// A watch that ends sooner, with no event, counts as an error.
const VERY_SHORT: Duration = secs(1);

#[derive(PartialEq)]
enum ReflectorStep {
    Resume,
    BackOffAndResume,
    BackOffAndList,
}

pub async fn reflect(client: RestClient) {
    let mut next = list(&client).await;
    let mut backoff = FIRST_BACKOFF;
    let mut backed_off = Instant::now();
    loop {
        if next != ReflectorStep::Resume {
            if backed_off.elapsed() > BACKOFF_RESET {
                backoff = FIRST_BACKOFF;
            }
            if !client.world.with(|state| (0..state.servers.len()).any(|server| state.is_ready(server))) {
                let now = client.world.clock.now();
                client.world.history.lock().client_mut(client.caller).forced_waits.push(now..now + backoff);
            }
            sleep(backoff).await;
            backoff = LAST_BACKOFF.min(backoff * 2);
            backed_off = Instant::now();
        }
        next = if next == ReflectorStep::BackOffAndList {
            client.world.history.lock().client_mut(client.caller).relists.push(client.world.clock.now());
            list(&client).await
        } else {
            watch(&client).await
        };
    }
}

async fn list(client: &RestClient) -> ReflectorStep {
    let Ok((StatusCode::OK, body)) = client.call(Method::GET, &format!("{PODS}?resourceVersion=0"), Bytes::new()).await
    else {
        return ReflectorStep::BackOffAndList;
    };
    let mut history = client.world.history.lock();
    let events = &mut history.client_mut(client.caller).events;
    events.resize(events.len().max(number(&body)), client.world.clock.now());
    ReflectorStep::Resume
}

async fn watch(client: &RestClient) -> ReflectorStep {
    let RestClient { world, caller, .. } = client;
    let known = world.history.lock().client_mut(*caller).events.len();
    let began = Instant::now();
    let mut body =
        match client.open(Method::GET, &format!("{PODS}?watch=true&resourceVersion={known}"), Bytes::new()).await {
            Ok((_, response)) if response.status().is_success() => response.into_body(),
            Err(broken) if broken.resumes => return ReflectorStep::BackOffAndResume,
            _ => return ReflectorStep::BackOffAndList,
        };
    let mut pending = Vec::new();
    let resumes = loop {
        match body.next().await {
            Some(Ok(data)) => pending.extend_from_slice(&data),
            Some(Err(broken)) => break broken.resumes,
            None => break true,
        }
        let mut history = world.history.lock();
        let client_mut = history.client_mut(*caller);
        while let Some(end) = pending.iter().position(|byte| *byte == b'\n') {
            client_mut.events.push(world.clock.now());
            if number(&pending[..end]) != client_mut.events.len() {
                client_mut.disorder.push(world.clock.now());
            }
            pending.drain(..=end);
        }
    };
    world.clock.trace(format_args!("{caller:?} watch ends"));
    let mut history = world.history.lock();
    let client_mut = history.client_mut(*caller);
    client_mut.ended_watches.push(world.clock.now());
    let was_very_short = began.elapsed() < VERY_SHORT && client_mut.events.len() == known;
    if resumes && !was_very_short { ReflectorStep::Resume } else { ReflectorStep::BackOffAndList }
}

fn number(text: &[u8]) -> usize {
    str::from_utf8(text).unwrap().parse().unwrap()
}
