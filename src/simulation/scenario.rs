//! All that a run is made of, and how a seed draws it.

use std::ops::RangeInclusive;
use std::time::Duration;

use fastrand::Rng;
use jiff::SignedDuration;

use super::clock::{ms, secs};
use super::fault::{FaultTarget, ScheduledFault, SimFault};
use super::net::Bandwidth;
use super::state::ServerFault;

#[derive(Clone, Debug, PartialEq)]
pub struct Scenario {
    pub seed: u64,
    /// From the nodes to each server.
    pub round_trips: Vec<Duration>,
    pub pace: Pace,
    /// A coordinator publishes its suspicions.
    pub lookout: bool,
    /// The direct client starts on the same server as the proxied one.
    pub together: bool,
    /// It also follows the proxied one from server to server, between faults.
    pub same_server: Option<SameServer>,
    pub goaway_chance: f64,
    pub stranger: bool,
    /// Every server advertises the kubeconfig's address.
    pub lists_only_balancer: bool,
    /// This server has yet to be upgraded to the kubelets' release.
    pub older_server: Option<usize>,
    pub faults: Vec<ScheduledFault>,
    pub length: Duration,
}

/// The proxy may have its watch on one server, and send new requests to another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SameServer {
    AsWatch,
    AsRequests,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pace {
    pub renewal: Duration,
    /// Between changes of the watched object.
    pub event: Duration,
    pub writes: Option<Load>,
    /// How long a server works on a write, as it would behind a slow webhook.
    pub write_takes: Duration,
    pub lists: Option<Load>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Load {
    pub every: Duration,
    pub bytes: usize,
}

impl Pace {
    pub const KUBELET: Self =
        Self { renewal: secs(10), event: ms(100), writes: None, write_takes: Duration::ZERO, lists: None };
    /// The pace of the race against other proxies.
    pub const RACE: Self = Self { renewal: ms(50), ..Self::KUBELET };
}

/// By then both clients have their connections, and the proxy knows every server.
pub const WARM: Duration = secs(15);
/// The calm at the end of a drawn run at a slow pace, in which the proxy must come back to rest.
pub const CALM: Duration = secs(100);

/// A seed keeps its faults for good, so servers that half work, and two versions, are drawn only from this one on.
pub const SECOND_SERIES: u64 = 5000;

impl Scenario {
    /// Three near servers and no fault.
    pub fn calm(seed: u64, pace: Pace, length: Duration) -> Self {
        Self {
            seed,
            round_trips: vec![ms(2); 3],
            pace,
            lookout: false,
            together: true,
            same_server: None,
            goaway_chance: 0.0,
            stranger: false,
            lists_only_balancer: false,
            older_server: None,
            faults: Vec::new(),
            length,
        }
    }

    pub fn with(mut self, at: Duration, lasts: Duration, fault: SimFault) -> Self {
        self.faults.push(ScheduledFault { at, lasts, fault });
        self
    }

    pub fn draw(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        // A quick pace costs more for each second, so its runs are shorter.
        let (renewal, event, faults_until) = match rng.u8(..20) {
            0 => (ms(50), ms(100), secs(20)),
            1..4 => (ms(500), ms(500), secs(120)),
            4..7 => (secs(2), secs(1), secs(300)),
            _ => (secs(10), secs(2), secs(900)),
        };
        let writes = Load { every: between(rng, 15_000..=30_000), bytes: pick(rng, &[2_000, 2_000, 2_000, 200_000]) };
        let lists = Load { every: between(rng, 40_000..=80_000), bytes: pick(rng, &[20_000, 20_000, 500_000]) };
        let write_takes = pick(rng, &[Duration::ZERO, secs(1)]);
        let pace = Pace { renewal, event, writes: Some(writes), write_takes, lists: Some(lists) };
        let distances = pick(rng, &[2..=4, 2..=4, 2..=4, 2..=60, 100..=300, 2..=1000, 600..=1000]);
        let servers = pick(rng, &[1, 2, 3, 3, 3, 3, 3, 5]);
        let mut scenario = Self {
            round_trips: (0..servers).map(|_| between(rng, distances.clone())).collect(),
            lookout: rng.bool(),
            together: rng.bool(),
            goaway_chance: pick(rng, &[0.0, 0.0, 0.0, 0.001, 0.02]),
            stranger: rng.u8(..4) == 0,
            ..Self::calm(seed, pace, Duration::ZERO)
        };
        let mut at = WARM + between(rng, 0..=5000);
        while at <= faults_until {
            scenario.draw_episode(at, rng);
            scenario.length = scenario.faults.iter().map(|strike| strike.at + strike.lasts).max().unwrap_or_default();
            at = scenario.length + between(rng, 2_000..=90_000);
        }
        // With fewer servers, one fault would leave only the older, which no proxy could make up for.
        if seed >= SECOND_SERIES && servers >= 3 && rng.u8(..4) == 0 {
            scenario.older_server = Some(rng.usize(1..servers));
        }
        scenario.length += if renewal < secs(1) { CALM / 5 } else { CALM };
        scenario
    }

    /// One fault, and now and then another on top of it.
    fn draw_episode(&mut self, at: Duration, rng: &mut Rng) {
        let (fault, lasts) = self.draw_fault(rng);
        self.faults.push(ScheduledFault { at, lasts, fault });
        match (fault, rng.u8(..6)) {
            // With stacked etcd, one host in three has the leader.
            (SimFault::Server(_, ServerFault::PowerOff), 0 | 1) => {
                self.faults.push(ScheduledFault { at, lasts: between(rng, 1100..=1600), fault: SimFault::NoLeader });
            }
            // Every server has the same fault, and they return one by one.
            (SimFault::Server(FaultTarget::InUse, server_fault), 2) => {
                for steps in 1..self.round_trips.len() {
                    let fault = SimFault::Server(FaultTarget::Next(steps), server_fault);
                    self.faults.push(ScheduledFault { at, lasts: between(rng, 3_000..=40_000), fault });
                }
            }
            (_, 3) => {
                let (second, second_lasts) = self.draw_fault(rng);
                if matches!(second, SimFault::Server(..))
                    || std::mem::discriminant(&second) != std::mem::discriminant(&fault)
                {
                    self.faults.push(ScheduledFault {
                        at: at + lasts.mul_f64(rng.f64()),
                        lasts: second_lasts,
                        fault: second,
                    });
                }
            }
            _ => {}
        }
    }

    fn draw_fault(&self, rng: &mut Rng) -> (SimFault, Duration) {
        use ServerFault::*;
        let target = pick(
            rng,
            &[FaultTarget::InUse, FaultTarget::InUse, FaultTarget::InUse, FaultTarget::Next(1), FaultTarget::Next(2)],
        );
        let (fault, lasts) = match rng.u8(..if self.seed >= SECOND_SERIES { 26 } else { 24 }) {
            0..10 => (
                SimFault::Server(target, pick(rng, &[PowerOff, Freeze, Terminate, StorageLoss, WatchStall])),
                1000..=60_000,
            ),
            10 => (SimFault::Drain(target), 5000..=60_000),
            11 => (SimFault::WrongSuspicion(target), 1000..=30_000),
            12 => (SimFault::NoLeader, 1000..=2000),
            13 => (SimFault::NoLeader, 5000..=30_000),
            14 => (SimFault::SlowStorage(between(rng, 100..=3000)), 5000..=60_000),
            15 => (SimFault::FlappingList(between(rng, 3000..=10_000)), 30_000..=150_000),
            16 => (SimFault::Detour(between(rng, 200..=1000)), 10_000..=60_000),
            17 => (SimFault::Blink, 200..=4000),
            18 => (SimFault::Blink, 4000..=15_000),
            19 => (SimFault::Loss(pick(rng, &[0.01, 0.05, 0.15, 0.2])), 5000..=40_000),
            20 => {
                let bits_per_second = pick(rng, &[256_000, 1_000_000]);
                (SimFault::Narrow(Bandwidth { bits_per_second, queue: between(rng, 200..=4000) }), 10_000..=60_000)
            }
            21 => (pick(rng, &[SimFault::ForgottenFlows, SimFault::ResetFlows]), 0..=0),
            22 => (SimFault::GoAway, 0..=0),
            23 => (SimFault::ClockStep(SignedDuration::from_hours(pick(rng, &[-48, -48, -1, 48]))), 30_000..=150_000),
            // Nothing that a node may ask shows this one.
            24 if self.lookout => (SimFault::Server(target, PodsStall), 5000..=60_000),
            _ => (SimFault::DropsLargePackets(target), 20_000..=150_000),
        };
        (fault, between(rng, lasts))
    }
}

fn between(rng: &mut Rng, milliseconds: RangeInclusive<u64>) -> Duration {
    ms(rng.u64(milliseconds))
}

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}
