//! Links that drop out, lose packets, are slow or are long, under lists and writes as well as renewals and watches.

use std::thread::{self, sleep};
use std::time::Duration;

use crate::lab::{Client, Fault, KUBELET_CONF, Lab, RepeatedRequest, Shape, Tally, Twins, secs, tick, wait_until};

/// The pause between a client's renewals.
pub const PACE: Duration = Duration::from_millis(500);
/// Which of two clients meets a fault first, and how far its retransmissions have backed off, is chance. A request that
/// the proxy loses costs a timeout of 10 s.
pub const MARGIN_SECONDS: f64 = 5.0;
const FAULT_DURATION: Duration = secs(30);
const FAR: Shape = Shape::far(Duration::from_millis(600));
/// One node gets through few requests under loss, so four are counted together.
const LOSSES: [f64; 4] = [0.15, 0.15, 0.2, 0.2];
/// Loss can silence one server for seconds while another answers, which is what its death looks like. That is rare,
/// whereas a proxy that takes loss for death fails about one in five of the fifty or so requests.
const SPARE_FAILURES: usize = 4;
/// With a short queue in the modem only the write's own connection waits. With a long one they all do.
const QUEUES: [Duration; 3] = [Duration::from_millis(200), Duration::from_millis(600), secs(2)];

#[test]
fn a_link_that_drops_out_for_seconds_fails_no_write_and_ends_no_watch() {
    let lab = start_lab();
    let _ticking = tick(&lab.servers()[0]);
    let slow_write = lab.repeated_slow_write();
    let twins = start_twins(&lab, "flapping");
    // TCP sends again about 3 and 6 s after a loss, so the link stays up for long enough to pass the second try.
    let [[direct], [proxied]] = twins.work([&slow_write], FAULT_DURATION, || {
        for _ in 0..3 {
            twins.set_links(Shape::DOWN);
            sleep(secs(3));
            twins.set_links(Shape::CLEAN);
            sleep(secs(7));
        }
    });
    let summary = summarize(&twins, &[&direct], &[&proxied]);
    let experience = twins.proxied.client.experience();
    assert!(experience.worst_silence >= 2.0, "the link did not drop out: {summary}");
    assert_eq!((experience.watches_ended, experience.failures, proxied.failures.len()), (0, 0, 0), "{summary}");
}

#[test]
fn heavy_loss_is_not_taken_for_the_death_of_a_server() {
    let lab = start_lab();
    let _ticking = tick(&lab.servers()[0]);
    let list = lab.repeated_list("listed", 5, 100_000);
    let slow_write = lab.repeated_slow_write();
    let all: Vec<_> = (0..LOSSES.len()).map(|number| start_twins(&lab, &format!("lossy-{number}"))).collect();
    let count_failures = |twins: &Twins, loss| {
        twins.set_links(Shape::lossy(loss));
        let [direct, proxied] = twins.work([&list, &slow_write], FAULT_DURATION, || {
            sleep(FAULT_DURATION);
            twins.set_links(Shape::CLEAN);
        });
        summarize(twins, &direct.each_ref(), &proxied.each_ref());
        assert!(direct[0].longest_gap > 0.5, "the link lost nothing");
        [direct, proxied].map(|tallies| tallies.iter().map(|tally| tally.failures.len()).sum::<usize>())
    };
    let failures: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> =
            all.iter().zip(LOSSES).map(|(twins, loss)| scope.spawn(move || count_failures(twins, loss))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let direct: usize = failures.iter().map(|[direct, _]| direct).sum();
    let proxied: usize = failures.iter().map(|[_, proxied]| proxied).sum();
    assert!(proxied <= direct + SPARE_FAILURES, "under loss {proxied} requests failed, and {direct} directly");
}

#[test]
fn a_narrow_uplink_fails_no_large_write_and_ends_no_watch() {
    let lab = start_lab();
    let _ticking = tick(&lab.servers()[0]);
    let all: Vec<_> = (0..QUEUES.len()).map(|number| start_twins(&lab, &format!("narrow-{number}"))).collect();
    thread::scope(|scope| {
        for (twins, queue) in all.iter().zip(QUEUES) {
            scope.spawn(move || write_through_a_narrow_uplink(twins, queue));
        }
    });
}

/// Each write takes over 6 s to send, and every ping waits behind it.
fn write_through_a_narrow_uplink(twins: &Twins, queue: Duration) {
    twins.set_links(Shape { uplink: Some(256_000), queue, ..Shape::CLEAN });
    let [[direct], [proxied]] = twins.work([&RepeatedRequest::write(200_000)], secs(25), || {});
    let summary = summarize(twins, &[&direct], &[&proxied]);
    assert!(direct.longest_gap > 6.0, "the uplink was not slow: {summary}");
    assert!(proxied.failures.is_empty() && !proxied.times.is_empty(), "{summary}");
    assert_eq!(twins.proxied.client.experience().watches_ended, 0, "{summary}");
}

#[test]
fn losing_the_only_near_server_is_no_worse_than_direct() {
    let lab = start_lab();
    let mut twins = Twins::start(&lab, "far", Shape::CLEAN);
    // The direct client must be able to recover too, so it uses the floating address.
    lab.float_to(&twins.server);
    let node = &twins.direct.node;
    twins.direct.client = Client::start(node, &node.name, &["--kubeconfig", KUBELET_CONF]);
    let survivor = lab.servers().into_iter().find(|server| server.ip != twins.server.ip).unwrap();
    for twin in twins.both() {
        twin.link.set_towards(survivor.ip, FAR);
    }
    let _ticking = tick(&survivor);
    twins.keep_busy(PACE);
    // Time for the proxy to measure the survivor's new round trip.
    sleep(secs(15));

    // On a busy machine a hedge may have led new requests elsewhere, but the watch has not moved.
    assert!(twins.proxy.watches_on(&lab, &twins.server) > 0, "the fault would miss");
    let [[direct], [proxied]] = twins.work([&RepeatedRequest::write(0)], secs(10), || {
        lab.strike(Fault::PowerOff, std::slice::from_ref(&twins.server));
        // The floating address will be far away too.
        twins.set_links(FAR);
    });
    wait_until("both clients to recover", secs(90), || {
        let mut experiences = twins.both().into_iter().map(|twin| twin.client.experience());
        experiences.all(|experience| experience.waiting.max(experience.silent) < 2.0)
    });
    let summary = summarize(&twins, &[&direct], &[&proxied]);
    assert!(proxied.longest_gap <= direct.longest_gap + MARGIN_SECONDS, "{summary}");
    let [direct, proxied] = twins.both().map(|twin| twin.client.experience());
    // This needs no margin: the direct client cannot recover before the address moves, after 5 s, and must then connect.
    assert!(proxied.worst_delay <= direct.worst_delay, "{summary}");
    assert!(proxied.worst_silence <= direct.worst_silence + MARGIN_SECONDS, "{summary}");
    assert!(proxied.relists <= direct.relists, "{summary}");
}

fn start_lab() -> Lab {
    let lab = Lab::start(2);
    lab.allow_writes();
    lab
}

fn start_twins(lab: &Lab, name: &str) -> Twins {
    let mut twins = Twins::start(lab, name, Shape::CLEAN);
    twins.keep_busy(PACE);
    twins
}

/// Prints what both clients went through, and returns it.
fn summarize(twins: &Twins, direct: &[&Tally], proxied: &[&Tally]) -> String {
    let mut summary = format!("{}:", twins.proxied.node.name);
    for (name, twin, tallies) in [("proxied", &twins.proxied, proxied), ("direct", &twins.direct, direct)] {
        summary += &format!("\n  {name} {:.2?}", twin.client.experience());
        for tally in tallies {
            let done = tally.times.len();
            let gap = tally.longest_gap;
            summary += &format!("\n    {done} done, at most {gap:.1} s apart; failed: {:?}", tally.failures);
        }
    }
    eprintln!("{summary}");
    summary
}
