//! Links that blink, lose packets, are slow or are long, under lists and writes as well as renewals and watches.

use std::thread::{Scope, sleep};
use std::time::Duration;

use super::{MARGIN_SECONDS, PACE};
use crate::lab::{Chore, Client, Fault, KUBELET_CONF, Lab, Server, Shape, Tally, Twins, secs, wait_until};

const FAULT_DURATION: Duration = secs(30);
const FAR: Shape = Shape::far(Duration::from_millis(600));
const LOSSES: [f64; 4] = [0.15, 0.15, 0.2, 0.2];
/// Loss can silence a server for seconds while another is heard, which is what its death looks like. That is rare,
/// whereas a proxy that takes loss for death fails about one in five of the fifty or so requests.
const SPARE_FAILURES: usize = 3;
/// With a short queue in the modem only the write's own connection waits. With a long one they all do.
const QUEUES: [Duration; 3] = [Duration::from_millis(200), Duration::from_millis(600), secs(2)];

/// The scenes that harm nobody else in the lab.
pub struct BadLinks {
    blinking: Twins,
    lossy: Vec<Twins>,
    narrow: Vec<Twins>,
    list: Chore,
    slow_write: Chore,
}

impl BadLinks {
    pub fn new(lab: &Lab) -> BadLinks {
        BadLinks {
            blinking: start(lab, "blinking"),
            lossy: (0..LOSSES.len()).map(|number| start(lab, &format!("lossy-{number}"))).collect(),
            narrow: (0..QUEUES.len()).map(|number| start(lab, &format!("narrow-{number}"))).collect(),
            list: lab.list_chore("listed", 5, 100_000),
            slow_write: lab.slow_write_chore(),
        }
    }

    pub fn endure<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>) {
        scope.spawn(|| self.blink());
        scope.spawn(|| self.lose_packets());
        for (twins, queue) in self.narrow.iter().zip(QUEUES) {
            scope.spawn(move || narrow_the_uplink(twins, queue));
        }
    }

    /// TCP sends again about 3 and 6 s after a loss, so the link stays up for long enough to pass the second try.
    fn blink(&self) {
        let twins = &self.blinking;
        let [[direct], [proxied]] = twins.work([&self.slow_write], FAULT_DURATION, || {
            for _ in 0..3 {
                twins.set_links(Shape::DOWN);
                sleep(secs(3));
                twins.set_links(Shape::CLEAN);
                sleep(secs(7));
            }
        });
        let summary = summarize(twins, &[&direct], &[&proxied]);
        let seen = twins.proxied.client.experience();
        assert!(seen.worst_silence >= 2.5, "the link did not blink: {summary}");
        assert_eq!((seen.watches_ended, seen.failures, proxied.failures.len()), (0, 0, 0), "{summary}");
    }

    /// One node gets through few requests, so several are counted together.
    fn lose_packets(&self) {
        let endure = |twins: &Twins, loss| {
            twins.set_links(Shape::lossy(loss));
            let [direct, proxied] = twins.work([&self.list, &self.slow_write], FAULT_DURATION, || {
                sleep(FAULT_DURATION);
                twins.set_links(Shape::CLEAN);
            });
            summarize(twins, &direct.each_ref(), &proxied.each_ref());
            assert!(direct[0].longest_gap > 0.5, "the link lost nothing");
            [direct, proxied].map(|tallies| tallies.iter().map(|tally| tally.failures.len()).sum::<usize>())
        };
        let failures: Vec<_> = std::thread::scope(|scope| {
            let scenes = self.lossy.iter().zip(LOSSES).map(|(twins, loss)| scope.spawn(move || endure(twins, loss)));
            scenes.collect::<Vec<_>>().into_iter().map(|scene| scene.join().unwrap()).collect()
        });
        let [direct, proxied] = [0, 1].map(|twin| failures.iter().map(|pair| pair[twin]).sum::<usize>());
        assert!(proxied <= direct + SPARE_FAILURES, "under loss {proxied} requests failed, and {direct} directly");
    }
}

/// Each write takes over 6 s to send, and every ping waits behind it.
fn narrow_the_uplink(twins: &Twins, queue: Duration) {
    twins.set_links(Shape { uplink: Some(256_000), queue, ..Shape::CLEAN });
    let [[direct], [proxied]] = twins.work([&Chore::write(200_000)], FAULT_DURATION - secs(5), || {});
    let summary = summarize(twins, &[&direct], &[&proxied]);
    assert!(direct.longest_gap > 6.0, "the uplink was not slow: {summary}");
    assert!(proxied.failures.is_empty() && !proxied.times.is_empty(), "{summary}");
    assert_eq!(twins.proxied.client.experience().watches_ended, 0, "{summary}");
}

/// The server in use is near, and all the others are 600 ms away.
pub struct FarSurvivors {
    twins: Twins,
    pub survivor: Server,
}

impl FarSurvivors {
    /// The direct client uses the floating address, which this moves to the near server.
    pub fn new(lab: &Lab) -> FarSurvivors {
        let mut twins = Twins::start(lab, "far-survivors", Shape::CLEAN);
        lab.float_to(&twins.server);
        let node = &twins.direct.node;
        twins.direct.client = Client::start(node, &node.name, &["--kubeconfig", KUBELET_CONF]);
        let survivors: Vec<_> = lab.servers().into_iter().filter(|server| server.ip != twins.server.ip).collect();
        for twin in twins.both() {
            survivors.iter().for_each(|server| twin.link.set_towards(server.ip, FAR));
        }
        twins.keep_busy(PACE);
        FarSurvivors { twins, survivor: survivors[0].clone() }
    }

    pub fn endure(&self, lab: &Lab) {
        let twins = &self.twins;
        // On a busy machine a hedge may have led it elsewhere, but its watch has not moved.
        assert!(twins.proxy.watches_on(lab, &twins.server) > 0, "the fault would miss");
        let [[direct], [proxied]] = twins.work([&Chore::write(0)], secs(10), || {
            lab.strike(Fault::PowerOff, std::slice::from_ref(&twins.server));
            // The floating address will be far away too.
            twins.set_links(FAR);
        });
        wait_until("both clients to recover", secs(90), || {
            twins.both().iter().map(|twin| twin.client.experience()).all(|seen| seen.waiting.max(seen.silent) < 2.0)
        });
        let summary = summarize(twins, &[&direct], &[&proxied]);
        assert!(proxied.longest_gap <= direct.longest_gap + MARGIN_SECONDS, "{summary}");
        // The direct client cannot recover before the address moves, after 5 s, and it then has to connect.
        let [direct, proxied] = twins.both().map(|twin| twin.client.experience());
        assert!(proxied.worst_delay <= direct.worst_delay, "{summary}");
        assert!(proxied.worst_silence <= direct.worst_silence + MARGIN_SECONDS, "{summary}");
        assert!(proxied.relists <= direct.relists, "{summary}");
    }
}

fn start(lab: &Lab, name: &str) -> Twins {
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
