//! All that a run is made of, and how a seed draws it.

use std::ops::RangeInclusive;
use std::time::Duration;

use fastrand::Rng;
use jiff::SignedDuration;

use super::clock::{ms, secs};
use super::fault::{Fault, Strike, Target};
use super::net::Narrow;
use super::state::Ailment;

#[derive(Clone, Debug)]
pub struct Plan {
    pub seed: u64,
    /// From the nodes to each server.
    pub round_trips: Vec<Duration>,
    pub pace: Pace,
    /// A coordinator publishes its suspicions.
    pub lookout: bool,
    /// The direct client starts on the same server as the proxied one.
    pub together: bool,
    pub goaway_chance: f64,
    pub stranger: bool,
    pub strikes: Vec<Strike>,
    pub length: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct Pace {
    pub renewal: Duration,
    /// Between changes of the watched object.
    pub event: Duration,
    pub writes: Option<Load>,
    /// How long a server works on a write, as it would behind a slow webhook.
    pub write_takes: Duration,
    pub lists: Option<Load>,
}

#[derive(Clone, Copy, Debug)]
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

impl Plan {
    /// Three near servers and no fault.
    pub fn calm(seed: u64, pace: Pace, length: Duration) -> Self {
        Self {
            seed,
            round_trips: vec![ms(2); 3],
            pace,
            lookout: false,
            together: true,
            goaway_chance: 0.0,
            stranger: false,
            strikes: Vec::new(),
            length,
        }
    }

    pub fn with(mut self, at: Duration, lasts: Duration, fault: Fault) -> Self {
        self.strikes.push(Strike { at, lasts, fault });
        self
    }

    pub fn draw(seed: u64) -> Self {
        let luck = &mut Rng::with_seed(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        // A quick pace costs more for each second, so its runs are shorter.
        let (renewal, event, faults_until) = match luck.u8(..20) {
            0 => (ms(50), ms(100), secs(20)),
            1..4 => (ms(500), ms(500), secs(120)),
            4..7 => (secs(2), secs(1), secs(300)),
            _ => (secs(10), secs(2), secs(900)),
        };
        let writes = Load { every: between(luck, 15_000..=30_000), bytes: pick(luck, &[2_000, 2_000, 2_000, 200_000]) };
        let lists = Load { every: between(luck, 40_000..=80_000), bytes: pick(luck, &[20_000, 20_000, 500_000]) };
        let write_takes = pick(luck, &[Duration::ZERO, secs(1)]);
        let pace = Pace { renewal, event, writes: Some(writes), write_takes, lists: Some(lists) };
        let distances = pick(luck, &[2..=4, 2..=4, 2..=4, 2..=60, 100..=300, 2..=1000, 600..=1000]);
        let servers = pick(luck, &[1, 2, 3, 3, 3, 3, 3, 5]);
        let mut plan = Self {
            round_trips: (0..servers).map(|_| between(luck, distances.clone())).collect(),
            lookout: luck.bool(),
            together: luck.bool(),
            goaway_chance: pick(luck, &[0.0, 0.0, 0.0, 0.001, 0.02]),
            stranger: luck.u8(..4) == 0,
            ..Self::calm(seed, pace, Duration::ZERO)
        };
        let mut at = WARM + between(luck, 0..=5000);
        while at <= faults_until {
            plan.draw_episode(at, luck);
            plan.length = plan.strikes.iter().map(|strike| strike.at + strike.lasts).max().unwrap_or_default();
            at = plan.length + between(luck, 2_000..=90_000);
        }
        plan.length += if renewal < secs(1) { CALM / 5 } else { CALM };
        plan
    }

    /// One fault, and now and then another on top of it.
    fn draw_episode(&mut self, at: Duration, luck: &mut Rng) {
        let (fault, lasts) = draw_fault(luck);
        self.strikes.push(Strike { at, lasts, fault });
        match (fault, luck.u8(..6)) {
            // With stacked etcd, one host in three has the leader.
            (Fault::Server(_, Ailment::PowerOff), 0 | 1) => {
                self.strikes.push(Strike { at, lasts: between(luck, 1100..=1600), fault: Fault::NoLeader });
            }
            // Every server has the same fault, and they return one by one.
            (Fault::Server(Target::InUse, ailment), 2) => {
                for steps in 1..self.round_trips.len() {
                    let fault = Fault::Server(Target::Next(steps), ailment);
                    self.strikes.push(Strike { at, lasts: between(luck, 3_000..=40_000), fault });
                }
            }
            (_, 3) => {
                let (second, second_lasts) = draw_fault(luck);
                if matches!(second, Fault::Server(..))
                    || std::mem::discriminant(&second) != std::mem::discriminant(&fault)
                {
                    self.strikes.push(Strike {
                        at: at + lasts.mul_f64(luck.f64()),
                        lasts: second_lasts,
                        fault: second,
                    });
                }
            }
            _ => {}
        }
    }
}

fn draw_fault(luck: &mut Rng) -> (Fault, Duration) {
    use Ailment::*;
    let target = pick(luck, &[Target::InUse, Target::InUse, Target::InUse, Target::Next(1), Target::Next(2)]);
    let (fault, lasts) = match luck.u8(..24) {
        0..10 => {
            (Fault::Server(target, pick(luck, &[PowerOff, Freeze, Terminate, StorageLoss, WatchStall])), 1000..=60_000)
        }
        10 => (Fault::Drain(target), 5000..=60_000),
        11 => (Fault::WrongSuspicion(target), 1000..=30_000),
        12 => (Fault::NoLeader, 1000..=2000),
        13 => (Fault::NoLeader, 5000..=30_000),
        14 => (Fault::SlowStorage(between(luck, 100..=3000)), 5000..=60_000),
        15 => (Fault::FlappingList(between(luck, 3000..=10_000)), 30_000..=150_000),
        16 => (Fault::Detour(between(luck, 200..=1000)), 10_000..=60_000),
        17 => (Fault::Blink, 200..=4000),
        18 => (Fault::Blink, 4000..=15_000),
        19 => (Fault::Loss(pick(luck, &[0.01, 0.05, 0.15, 0.2])), 5000..=40_000),
        20 => {
            let bits_per_second = pick(luck, &[256_000, 1_000_000]);
            (Fault::Narrow(Narrow { bits_per_second, queue: between(luck, 200..=4000) }), 10_000..=60_000)
        }
        21 => (pick(luck, &[Fault::ForgottenFlows, Fault::ResetFlows]), 0..=0),
        22 => (Fault::GoAway, 0..=0),
        _ => (Fault::ClockStep(SignedDuration::from_hours(pick(luck, &[-48, -48, -1, 48]))), 30_000..=150_000),
    };
    (fault, between(luck, lasts))
}

fn between(luck: &mut Rng, milliseconds: RangeInclusive<u64>) -> Duration {
    ms(luck.u64(milliseconds))
}

fn pick<T: Clone>(luck: &mut Rng, choices: &[T]) -> T {
    choices[luck.usize(..choices.len())].clone()
}
