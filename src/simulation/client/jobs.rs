//! A kubelet's renewals, writes and lists, and a stranger's tries at the same.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode};
use tokio::time::{sleep, timeout};

use super::lease::{LEASE_TIMEOUT, LeaseController, lease};
use super::rest::RestClient;
use crate::simulation::clock::secs;
use crate::simulation::cluster::{LEASE, PODS, STATUS, filler};
use crate::simulation::history::{JobError, JobResult, RenewalResult, Work};
use crate::simulation::scenario::Load;

const WRITE_TIMEOUT: Duration = secs(60);
const LIST_TIMEOUT: Duration = secs(120);

pub async fn renew(client: RestClient) {
    let clock = client.world.clock;
    let period = client.world.scenario.pace.renewal;
    let mut lease = LeaseController::new(&client, LEASE);
    loop {
        let began = clock.now();
        let due = period * began.div_duration_f64(period) as u32;
        while !lease.sync().await {
            sleep(period).await;
        }
        let failed_tries = std::mem::take(&mut lease.failed_tries);
        let renewal = RenewalResult { due, began, done: clock.now(), failed_tries };
        client.world.history.lock().client_mut(client.caller).renewals.push(renewal);
        clock.sleep_until(due + period).await;
    }
}

/// Each is tried once, whether or not the one before has finished.
pub async fn repeat(client: RestClient, work: Work, load: Load) {
    for turn in 1.. {
        let began = load.every * turn;
        client.world.clock.sleep_until(began).await;
        let client = client.clone();
        tokio::spawn(async move {
            let answer = match work {
                Work::Write => timeout(WRITE_TIMEOUT, client.call(Method::PATCH, STATUS, filler(load.bytes))).await,
                Work::List => timeout(LIST_TIMEOUT, client.call(Method::GET, PODS, Bytes::new())).await,
            };
            let result = match answer {
                Ok(Ok((StatusCode::OK, _))) => Ok(()),
                Ok(Ok((status, _))) => Err(JobError::Broke(status.to_string())),
                Ok(Err(broken)) if client.world.clock.now() < began + WRITE_TIMEOUT => Err(JobError::Broke(broken.why)),
                _ => Err(JobError::TimedOut),
            };
            let finish = JobResult { at: client.world.clock.now(), result };
            client.world.history.lock().client_mut(client.caller).jobs.insert((began, work), finish);
        });
    }
}

/// Tries each kind of request that only the kubelet may make.
pub async fn try_kubelet_requests(client: RestClient) {
    let watch = format!("{PODS}?watch=true&resourceVersion=0");
    let tries =
        [(Method::PUT, LEASE, lease("1")), (Method::PATCH, STATUS, filler(100)), (Method::GET, &watch, Bytes::new())];
    for (method, path, body) in tries.into_iter().cycle() {
        sleep(secs(23)).await;
        _ = timeout(LEASE_TIMEOUT, client.call(method, path, body)).await;
    }
}
