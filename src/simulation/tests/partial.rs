//! Servers that half work, and faults that small requests do not show.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::join_all;
use http::{Method, StatusCode};
use tokio::time::{Instant, sleep, timeout};

use super::run_checked;
use crate::health::HealthEvent;
use crate::health::state::BackendState;
use crate::simulation::client::{DirectClient, RestClient, Transport};
use crate::simulation::clock::{ms, secs};
use crate::simulation::cluster::{LEASE, PODS, STATUS};
use crate::simulation::fault::FaultTarget::{InUse, Index, Next};
use crate::simulation::fault::SimFault;
use crate::simulation::history::{CallerKind, Work};
use crate::simulation::net::address;
use crate::simulation::run::{ScriptContext, run, run_with};
use crate::simulation::scenario::{Load, Pace, Scenario, WARM};
use crate::simulation::state::ServerFault::*;

const QUIET: Pace = Pace { event: secs(1), ..Pace::KUBELET };
const CACHED_PODS: &str = "/api/v1/pods?resourceVersion=0";

impl ScriptContext<'_> {
    /// A client whose requests no invariant looks at.
    pub(super) fn client(&self, transport: Arc<dyn Transport>) -> RestClient {
        RestClient { world: self.world.clone(), caller: CallerKind::Direct, transport }
    }

    fn states(&self) -> Vec<BackendState> {
        self.proxy.backends.monitor.snapshot.ranking().iter().map(|backend| backend.assessment().state).collect()
    }
}

#[test]
fn a_server_whose_path_drops_large_packets_is_left_until_they_pass_again() {
    let large = Some(Load { every: secs(4), bytes: 60_000 });
    for (work, pace) in [(Work::List, Pace { lists: large, ..QUIET }), (Work::Write, Pace { writes: large, ..QUIET })] {
        let struck = secs(19);
        let healed = struck + secs(300);
        let scenario =
            Scenario::calm(0, pace, healed).with(struck, healed - struck, SimFault::DropsLargePackets(InUse));
        let history = run_with(&scenario, async |stage| {
            stage.world.clock.sleep_until(healed).await;
            assert!(stage.states().contains(&BackendState::Degraded), "{:?}", stage.states());
            sleep(secs(100)).await;
            assert!(!stage.states().contains(&BackendState::Degraded));
        });
        for ((began, _), job) in &history.proxied.jobs {
            let is_in_time = (job.result.is_ok() && job.at < *began + secs(1)) || job.at <= struck + secs(15);
            assert!(is_in_time, "the {work:?} at {began:?}: {job:?}");
        }
        assert!(history.proxied.longest_silence(WARM, healed) <= secs(6));
    }
}

#[test]
fn when_every_path_drops_large_packets_a_list_is_not_sent_to_every_server() {
    let pace = Pace { lists: Some(Load { every: secs(20), bytes: 60_000 }), ..QUIET };
    let drop = |scenario: Scenario, server| scenario.with(WARM, secs(300), SimFault::DropsLargePackets(Index(server)));
    let history = run(&(0..3).fold(Scenario::calm(0, pace, secs(300)), drop));
    let later = history.requests.iter().filter(|request| request.at > secs(60));
    assert_eq!(later.map(|request| request.arrivals.len()).max(), Some(2));
    assert_eq!(history.proxied.failed_tries(), 0);
}

#[test]
fn when_all_are_down_and_the_kubeconfigs_server_refuses_a_call_fails_as_soon_as_directly() {
    for (seed, other) in [(0, PowerOff), (1, PowerOff), (2, Freeze), (3, Freeze), (4, StorageLoss), (5, StorageLoss)] {
        let scenario = Scenario { round_trips: vec![ms(2); 2], together: false, ..Scenario::calm(seed, QUIET, WARM) }
            .with(WARM, secs(300), SimFault::Server(Index(1), other))
            .with(WARM, secs(300), SimFault::Server(Index(0), Terminate));
        run_with(&scenario, async |stage| {
            stage.world.clock.sleep_until(secs(120)).await;
            let calls = [(Method::GET, STATUS), (Method::PATCH, STATUS), (Method::GET, LEASE)];
            // A server that answers pings still gets lease requests, in case its etcd is only slow.
            for (method, path) in calls.into_iter().filter(|(_, path)| other != StorageLoss || *path != LEASE) {
                for transport in [DirectClient::new(stage.world, stage.pki) as Arc<dyn Transport>, stage.proxy.clone()]
                {
                    let result =
                        timeout(ms(100), stage.client(transport).call(method.clone(), path, Bytes::new())).await;
                    assert!(matches!(result, Ok(Err(_))), "{method} {path} beside {other:?}: {result:?}");
                }
            }
        });
    }
}

#[test]
fn a_server_that_loses_an_etcd_that_is_slow_for_all_loses_its_watches() {
    for (seed, slowness, limit) in [(0, ms(2000), secs(15)), (1, ms(1200), secs(15)), (2, ms(2900), secs(21))] {
        for pace in [QUIET, Pace { renewal: ms(500), ..QUIET }] {
            for struck in (0..10).map(|phase| secs(60 + phase) + ms(50)) {
                let end = struck + secs(40);
                let scenario = Scenario::calm(seed, Pace { event: ms(200), ..pace }, end)
                    .with(WARM, secs(200), SimFault::SlowStorage(slowness))
                    .with(struck, secs(90), SimFault::Server(InUse, StorageLoss));
                let silence = run_checked(&scenario).proxied.longest_silence(WARM, end);
                assert!(silence <= limit, "deaf for {silence:?} in {scenario:?}");
            }
        }
    }
}

#[test]
fn a_server_that_serves_only_reads_is_left_when_its_cache_stalls() {
    let struck = ms(120_500);
    // The watch leaves the preferred server as that restarts, and stays away when requests return to it.
    let scenario = Scenario { round_trips: vec![ms(2); 2], ..Scenario::calm(0, QUIET, struck) }
        .with(WARM, secs(10), SimFault::Server(InUse, Terminate))
        .with(struck, secs(60), SimFault::Server(Next(1), WatchStall));
    run_with(&scenario, async |stage| {
        let client = stage.client(stage.proxy.clone());
        for (after, is_fresh) in [(secs(0), true), (secs(1), false), (secs(13), true), (secs(40), true)] {
            stage.world.clock.sleep_until(struck + after + ms(300)).await;
            let (_, body) = client.call(Method::GET, CACHED_PODS, Bytes::new()).await.unwrap();
            assert_eq!(body == stage.world.with(|state| state.stored.events.to_string()), is_fresh, "after {after:?}");
        }
    });
}

#[test]
fn the_lookout_sees_a_cache_of_pods_that_stalls_alone() {
    for (seed, struck) in (0..).zip([ms(20_050), ms(20_900), ms(21_500)]) {
        let end = struck + secs(60);
        let calm = Scenario { lookout: true, ..Scenario::calm(seed, Pace::KUBELET, end) };
        let stall =
            |scenario: Scenario, steps| scenario.with(struck, secs(40), SimFault::Server(Next(steps), PodsStall));
        let proxied = run_checked(&stall(calm.clone(), 0)).proxied;
        let silence = proxied.longest_silence(WARM, end);
        assert!(silence <= secs(10) && proxied.ended_watches.len() == 1, "deaf for {silence:?}");
        assert_eq!(run_checked(&(0..3).fold(calm, stall)).proxied.ended_watches.first(), None);
    }
}

#[test]
fn under_heavy_loss_the_proxy_gets_about_as_much_done_as_a_direct_client() {
    let lossy = secs(200);
    let mut totals = [[0usize; 3]; 2];
    for (seed, round_trip) in (0..12).zip([ms(2), ms(40)].into_iter().cycle()) {
        let pace = Pace { event: ms(500), lists: Some(Load { every: secs(3600), bytes: 60_000 }), ..QUIET };
        let scenario = Scenario { round_trips: vec![round_trip; 3], ..Scenario::calm(seed, pace, WARM) };
        let history = run_with(&scenario.with(WARM, lossy, SimFault::Loss(0.2)), async |stage| {
            stage.world.clock.sleep_until(WARM).await;
            let clients = [stage.direct.clone() as Arc<dyn Transport>, stage.proxy.clone()].map(|it| stage.client(it));
            let lists = clients.iter().zip(&mut totals).map(async |(client, [done, cut, _])| {
                loop {
                    let answer = client.call(Method::GET, PODS, Bytes::new()).await;
                    *if matches!(answer, Ok((StatusCode::OK, _))) { &mut *done } else { &mut *cut } += 1;
                    sleep(ms(100)).await;
                }
            });
            _ = timeout(lossy, join_all(lists)).await;
        });
        totals[0][2] += history.direct.ended_watches.len();
        totals[1][2] += history.proxied.ended_watches.len();
    }
    let [direct, proxied] = totals;
    println!("lists done, lists cut and watches ended: {proxied:?}, and {direct:?} directly");
    assert!(proxied[0] * 4 >= direct[0] * 3);
    // Directly these can be none at all, so one in four runs is spared.
    assert!((1..3).all(|count| proxied[count] <= direct[count] * 5 / 4 + 3));
}

#[test]
fn a_longer_route_to_the_other_servers_is_not_taken_for_loss() {
    for struck in [secs(27), secs(32), secs(37)] {
        let end = struck + secs(30);
        let scenario = Scenario::calm(0, Pace { event: ms(200), ..QUIET }, end)
            .with(secs(20), secs(60), SimFault::Detour(ms(600)))
            .with(struck, secs(60), SimFault::Server(InUse, PowerOff));
        let silence = run_checked(&scenario).proxied.longest_silence(WARM, end);
        assert!(silence <= secs(7), "deaf for {silence:?} from {struck:?}");
    }
}

#[test]
fn the_list_is_read_elsewhere_when_its_server_goes_silent_under_the_read() {
    for fault in [PowerOff, Freeze] {
        let struck = secs(25);
        let scenario = Scenario::calm(0, QUIET, struck).with(struck, secs(60), SimFault::Server(InUse, fault));
        run_with(&scenario, async |stage| {
            stage.world.clock.sleep_until(struck + ms(1)).await;
            stage.proxy.backends.monitor.refresh_list.notify_one();
            sleep(secs(3)).await;
            assert!(stage.proxy.backends.list.age() < Some(secs(3)), "{fault:?}");
        });
    }
}

#[test]
fn behind_one_address_every_connection_with_watches_is_checked() {
    for (seed, fault) in (0..6).zip([WatchStall, StorageLoss].into_iter().cycle()) {
        let struck = secs(25);
        let scenario = Scenario { lists_only_balancer: true, ..Scenario::calm(seed, QUIET, struck) };
        run_with(&scenario.with(struck, secs(300), SimFault::Server(Index(1), fault)), async |stage| {
            let client = stage.client(stage.proxy.clone());
            let end = struck + secs(60);
            let silences = join_all((0..450).map(|_| silence_at(end, &client))).await;
            let deaf = silences.iter().filter(|silence| **silence > secs(2)).count();
            assert_eq!(deaf, 0, "seed {seed}, {fault:?}");
        });
    }
}

/// Keeps a watch open until `end`, and returns how long it has then had no event.
async fn silence_at(end: Duration, client: &RestClient) -> Duration {
    let mut heard = Instant::now();
    let watching = async {
        loop {
            let path = format!("{PODS}?watch=true&resourceVersion={}", client.world.with(|state| state.stored.events));
            let mut events = client.open(Method::GET, &path, Bytes::new()).await.unwrap().1.into_body();
            while let Some(Ok(_)) = events.next().await {
                heard = Instant::now();
            }
        }
    };
    _ = timeout(end - client.world.clock.now(), watching).await;
    heard.elapsed()
}

#[test]
fn an_address_on_which_the_proxy_listens_is_no_backend() {
    run_with(&Scenario::calm(0, QUIET, secs(200)), async |stage| {
        let monitor = &stage.proxy.backends.monitor;
        monitor.send(HealthEvent::Listening(address(1)));
        // The list has been read again by then.
        sleep(secs(100)).await;
        let ranking = monitor.snapshot.ranking();
        assert!(ranking.len() == 3 && ranking.iter().all(|backend| backend.address != address(1)));
    });
}

#[test]
fn an_api_that_the_older_server_lacks_is_asked_of_a_newer_one_even_when_that_has_failed() {
    let calm = Scenario { round_trips: vec![ms(2); 2], older_server: Some(1), ..Scenario::calm(0, QUIET, WARM) };
    run_with(&calm.with(WARM, secs(60), SimFault::Server(Index(0), WatchStall)), async |stage| {
        sleep(secs(45)).await;
        assert_eq!(stage.proxy.backends.monitor.snapshot.ranking()[0].address, address(1));
        let answer = stage.client(stage.proxy.clone()).call(Method::GET, PODS, Bytes::new()).await;
        assert_eq!(answer.unwrap().0, StatusCode::OK);
    });
}

#[test]
fn a_write_outlasts_a_pause_of_its_server() {
    let pace = Pace { writes: Some(Load { every: secs(1), bytes: 2000 }), write_takes: secs(1), ..Pace::KUBELET };
    for (seed, pause) in [(0, ms(2500)), (1, ms(4500))] {
        let scenario = Scenario::calm(seed, pace, secs(35)).with(ms(20_500), pause, SimFault::Server(InUse, Freeze));
        assert_eq!(run_checked(&scenario).proxied.tally(Work::Write).1, 0);
    }
}
