//! client-go's reflector: it lists, watches, and resumes or lists again according to how the watch ended.

use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use http::{Method, StatusCode};
use tokio::time::Instant;

use super::backoff::ClientBackoff;
use super::rest::RestClient;
use crate::simulation::clock::{ms, secs};
use crate::simulation::cluster::{EXPIRED, PODS};
use crate::simulation::history::ExpiredWatch;

/// client-go's 0.8 s with its mean jitter.
const FIRST_BACKOFF: Duration = ms(1200);
const LAST_BACKOFF: Duration = secs(30);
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
    let mut backoff = ClientBackoff::new(FIRST_BACKOFF, LAST_BACKOFF);
    let known = || client.world.history.lock().client_mut(client.caller).events.len();
    loop {
        if next != ReflectorStep::Resume {
            backoff.pause(&client.world).await;
        }
        let before = known();
        next = if next == ReflectorStep::BackOffAndList {
            client.world.history.lock().client_mut(client.caller).relists.push(client.world.clock.now());
            list(&client).await
        } else {
            watch(&client, &mut backoff).await
        };
        // client-go waits for two calm minutes, so its pause would depend on each client's luck in earlier faults.
        if known() > before {
            backoff.reached();
            backoff.reset();
        }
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

async fn watch(client: &RestClient, backoff: &mut ClientBackoff) -> ReflectorStep {
    let RestClient { world, caller, .. } = client;
    let known = world.history.lock().client_mut(*caller).events.len();
    let began = Instant::now();
    let could_resume = world.with(|state| state.servers.iter().any(|server| server.can_resume(known)));
    let mut body =
        match client.open(Method::GET, &format!("{PODS}?watch=true&resourceVersion={known}"), Bytes::new()).await {
            Ok((_, response)) if response.status().is_success() => response.into_body(),
            Err(broken) if broken.resumes => return ReflectorStep::BackOffAndResume,
            _ => return ReflectorStep::BackOffAndList,
        };
    backoff.reached();
    let server = world.history.lock().in_use;
    let was_on_older = world.with(|state| state.servers[server].is_older);
    let mut pending = Vec::new();
    let resumes = loop {
        match body.next().await {
            Some(Ok(data)) => pending.extend_from_slice(&data),
            Some(Err(broken)) => break broken.resumes,
            None => break true,
        }
        let mut history = world.history.lock();
        let client_mut = history.client_mut(*caller);
        if pending == EXPIRED.as_bytes() {
            world.clock.trace(format_args!("{caller:?} watch gets 410"));
            client_mut.expired_watches.push(ExpiredWatch { known, could_resume });
            return ReflectorStep::BackOffAndList;
        }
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
    if was_on_older {
        client_mut.left_older.push(world.clock.now());
    }
    let was_very_short = began.elapsed() < VERY_SHORT && client_mut.events.len() == known;
    if resumes && !was_very_short { ReflectorStep::Resume } else { ReflectorStep::BackOffAndList }
}

fn number(text: &[u8]) -> usize {
    str::from_utf8(text).unwrap().parse().unwrap()
}
