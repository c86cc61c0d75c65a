//! A caller on the relay's port, whose requests the proxy can neither see nor repeat.

use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::join_all;
use http::{Method, StatusCode};
use tokio::time::{sleep, timeout};

use crate::simulation::client::{DirectClient, RestClient};
use crate::simulation::clock::{ms, secs};
use crate::simulation::cluster::{PODS, STATUS, filler};
use crate::simulation::fault::FaultTarget::InUse;
use crate::simulation::fault::SimFault;
use crate::simulation::run::run_with;
use crate::simulation::scenario::{Pace, Scenario};
use crate::simulation::state::ServerFault::*;

const STRUCK: Duration = ms(29_900);
const END: Duration = secs(100);

struct RelayedResult {
    broken_writes: usize,
    longest_silence: Duration,
    ended_watches: Vec<Duration>,
}

/// One connection has a watch, and a write that begins at each of `writes`.
fn relayed(pace: Pace, fault: SimFault, lasts: Duration, writes: impl Iterator<Item = Duration>) -> RelayedResult {
    let mut result = RelayedResult { broken_writes: 0, longest_silence: Duration::ZERO, ended_watches: Vec::new() };
    run_with(&Scenario::calm(0, pace, END).with(STRUCK, lasts, fault), async |stage| {
        let client = stage.client(DirectClient::through(Some(stage.proxy.clone()), stage.world, stage.pki));
        let writes = join_all(writes.map(async |at| {
            stage.world.clock.sleep_until(at).await;
            matches!(client.call(Method::PATCH, STATUS, filler(200)).await, Ok((StatusCode::OK, _)))
        }));
        let (written, _) = tokio::join!(biased; writes, timeout(END, watch(&client, &mut result)));
        result.broken_writes = written.iter().filter(|is_ok| !**is_ok).count();
    });
    result
}

async fn watch(client: &RestClient, result: &mut RelayedResult) {
    let clock = client.world.clock;
    let mut heard = clock.now();
    loop {
        let path = format!("{PODS}?watch=true&resourceVersion={}", client.world.with(|state| state.stored.events));
        let Ok((_, response)) = client.open(Method::GET, &path, Bytes::new()).await else {
            sleep(secs(1)).await;
            continue;
        };
        let mut events = response.into_body();
        while let Some(Ok(_)) = events.next().await {
            result.longest_silence = result.longest_silence.max(clock.now() - heard);
            heard = clock.now();
        }
        result.ended_watches.push(clock.now());
    }
}

#[test]
fn a_drain_or_a_brief_fault_breaks_no_write() {
    let faults = [
        (SimFault::Drain(InUse), secs(70)),
        (SimFault::Server(InUse, StorageLoss), ms(2500)),
        (SimFault::Server(InUse, Freeze), ms(3500)),
        (SimFault::Server(InUse, WatchStall), secs(8)),
    ];
    for (fault, lasts) in faults {
        for (event, write_takes, every) in [(ms(100), 3, ms(700)), (secs(5), 3, ms(3050)), (ms(330), 20, secs(9))] {
            let pace = Pace { event, write_takes: secs(write_takes), ..Pace::KUBELET };
            let writes = (0..).map(|turn| secs(20) + every * turn).take_while(|at| *at < secs(50));
            let result = relayed(pace, fault, lasts, writes);
            assert_eq!(result.broken_writes, 0, "{fault:?}, {pace:?}");
            assert!(!matches!(fault, SimFault::Drain(_)) || result.ended_watches.len() == 1, "it never left");
        }
    }
}

#[test]
fn a_caller_with_nothing_but_a_watch_leaves_at_once() {
    for (fault, limit) in [(SimFault::Drain(InUse), secs(5)), (SimFault::Server(InUse, PowerOff), secs(3))] {
        let ended = relayed(Pace::KUBELET, fault, secs(70), std::iter::empty()).ended_watches;
        assert!(matches!(ended[..], [at] if at <= STRUCK + limit), "{fault:?}: {ended:?}");
    }
}

#[test]
fn a_caller_that_always_waits_still_leaves_a_server_that_stays_failed() {
    for (fault, limit) in [(PowerOff, 7), (Freeze, 7), (StorageLoss, 7), (WatchStall, 18)] {
        let pace = Pace { write_takes: secs(3), ..Pace::KUBELET };
        let writes = (20..80).map(secs);
        let silence = relayed(pace, SimFault::Server(InUse, fault), secs(60), writes).longest_silence;
        assert!(silence <= secs(limit), "{fault:?}: deaf for {silence:?}");
    }
}
