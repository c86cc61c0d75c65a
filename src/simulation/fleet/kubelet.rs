//! One node of a fleet: it renews every 10 s, holds five quiet watches, and reads once in 2 s.

use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::join_all;
use http::{Method, StatusCode};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::result::{FleetResult, TimedRead};
use crate::base::backoff::{backoff, jittered};
use crate::simulation::client::{LeaseController, RestClient};
use crate::simulation::clock::secs;
use crate::simulation::cluster::{LEASE, PODS, STATUS};

pub const WATCHES: usize = 5;
pub const REQUESTS_A_SECOND: f64 = 0.6;
const RENEWAL_PERIOD: Duration = secs(10);
const READ_PAUSE: Duration = secs(2);
const READ_TIMEOUT: Duration = secs(30);

pub async fn run(node: usize, client: RestClient, result: &Mutex<FleetResult>) {
    let watches = join_all((0..WATCHES).map(|_| watch(&client, result)));
    futures_util::join!(renew(node, &client, result), read(&client, result), watches);
}

async fn renew(node: usize, client: &RestClient, result: &Mutex<FleetResult>) {
    let mut lease = LeaseController::new(client, &format!("{LEASE}{node}"));
    loop {
        let next = Instant::now() + RENEWAL_PERIOD.mul_f64(1.0 + 0.04 * fastrand::f64());
        if lease.sync().await {
            result.lock().renewals[node].push(client.world.clock.now());
        }
        sleep_until(next).await;
    }
}

async fn read(client: &RestClient, result: &Mutex<FleetResult>) {
    loop {
        sleep(jittered(READ_PAUSE)).await;
        let index = {
            let reads = &mut result.lock().reads;
            reads.push(TimedRead { began: client.world.clock.now(), ended: None, ok: false });
            reads.len() - 1
        };
        let answer = timeout(READ_TIMEOUT, client.call(Method::GET, STATUS, Bytes::new())).await;
        let read = &mut result.lock().reads[index];
        read.ended = Some(client.world.clock.now());
        read.ok = matches!(answer, Ok(Ok((StatusCode::OK, _))));
    }
}

async fn watch(client: &RestClient, result: &Mutex<FleetResult>) {
    let path = format!("{PODS}?watch=true&resourceVersion=0");
    let mut failures = 0;
    loop {
        match client.open(Method::GET, &path, Bytes::new()).await {
            Ok((_, response)) if response.status().is_success() => {
                let mut events = response.into_body();
                while let Some(Ok(_)) = events.next().await {}
                result.lock().ended_watches += 1;
                failures = 0;
            }
            _ => {
                failures += 1;
                sleep(backoff(secs(1), failures, secs(30))).await;
            }
        }
    }
}
