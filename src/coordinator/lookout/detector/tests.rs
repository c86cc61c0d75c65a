//! The detector beside three modelled servers, on a clock that is moved by hand.

use super::*;

const STEP: u64 = 10;
/// The driver's limit on a check.
const TIMEOUT: u64 = 2000;

#[derive(Clone, Copy, PartialEq)]
enum ServerBehaviour {
    /// Answers after this many milliseconds.
    Answers(u64),
    NoStorage,
    Stalled,
    Erring,
    Refusing,
}
use ServerBehaviour::*;
const HEALTHY: ServerBehaviour = Answers(10);

struct DetectorRig {
    detector: Detector,
    start: Instant,
    ms: u64,
    behaviour: [ServerBehaviour; 3],
    /// Actions in flight, and when each began.
    pending: Vec<(u64, LookoutAction)>,
    checks: usize,
    /// When, which server, and for what.
    published: Vec<(u64, usize, LookoutCheck)>,
}

fn address(server: usize) -> SocketAddr {
    ([192, 0, 2, server as u8], 6443).into()
}

fn index(at: SocketAddr) -> usize {
    (0..3).find(|server| address(*server) == at).unwrap()
}

impl DetectorRig {
    /// Three healthy servers, watched for ten seconds and `phase` milliseconds.
    fn new(phase: u64) -> Self {
        let mut world = Self {
            detector: Detector::default(),
            start: Instant::now(),
            ms: 0,
            behaviour: [HEALTHY; 3],
            pending: Vec::new(),
            checks: 0,
            published: Vec::new(),
        };
        world.detector.list(&[0, 1, 2].map(address), world.start);
        world.run([HEALTHY; 3], 10_000 + phase);
        world
    }

    fn now(&self) -> Instant {
        self.start + Duration::from_millis(self.ms)
    }

    /// Returns what was published meanwhile, timed from the call.
    fn run(&mut self, behaviour: [ServerBehaviour; 3], ms: u64) -> Vec<(u64, usize, LookoutCheck)> {
        let began = self.ms;
        self.behaviour = behaviour;
        while self.ms < began + ms {
            self.ms += STEP;
            for (given, action) in std::mem::take(&mut self.pending) {
                match self.result(&action, self.ms - given) {
                    Some(event) => self.handle_event(event),
                    None => self.pending.push((given, action)),
                }
            }
            if self.ms.is_multiple_of(TICK.as_millis() as u64) {
                self.handle_event(LookoutEvent::Tick);
            }
        }
        self.published.drain(..).map(|(at, server, check)| (at - began, server, check)).collect()
    }

    fn result(&self, action: &LookoutAction, age: u64) -> Option<LookoutEvent> {
        let outcome = |at: SocketAddr, cached: bool| match self.behaviour[index(at)] {
            Answers(latency) if age >= latency || cached => Some(LookoutOutcome::Passed),
            Stalled if !cached => Some(LookoutOutcome::Passed),
            Erring => Some(LookoutOutcome::Failed),
            Refusing => Some(LookoutOutcome::Inconclusive),
            _ => (age >= TIMEOUT).then_some(LookoutOutcome::Failed),
        };
        match action {
            LookoutAction::Check(at, check) => {
                Some(LookoutEvent::Checked(*at, check.clone(), outcome(*at, matches!(check, LookoutCheck::Cache(_)))?))
            }
            LookoutAction::WriteLease { through } => Some(LookoutEvent::LeaseWritten(
                (outcome(*through, false)? == LookoutOutcome::Passed).then(|| self.ms.to_string()),
            )),
            LookoutAction::Publish { .. } => None,
        }
    }

    fn handle_event(&mut self, event: LookoutEvent) {
        for action in self.detector.handle_event(event, self.now()) {
            if let LookoutAction::Publish { suspect, check, through } = action {
                assert_ne!(suspect, through);
                self.published.push((self.ms, index(suspect), check));
            } else {
                self.checks += 1;
                self.pending.push((self.ms, action));
            }
        }
    }
}

/// Every way in which a fault can fall between ticks and writes of the Lease, on every server.
fn cases() -> impl Iterator<Item = (DetectorRig, usize)> {
    (0..500).step_by(50).flat_map(|phase| (0..3).map(move |server| (DetectorRig::new(phase), server)))
}

fn only(server: usize, fault: ServerBehaviour) -> [ServerBehaviour; 3] {
    std::array::from_fn(|index| if index == server { fault } else { HEALTHY })
}

#[test]
fn lost_storage_is_published_once_and_within_a_second() {
    for fault in [NoStorage, Erring] {
        for (mut world, server) in cases() {
            let published = world.run(only(server, fault), 30_000);
            assert!(matches!(published[..], [(..=800, at, LookoutCheck::Storage)] if at == server), "{published:?}");
        }
    }
}

#[test]
fn a_stall_is_published_once_and_within_two_seconds_with_a_version_from_after_it() {
    for (mut world, server) in cases() {
        let stalled_at = world.ms;
        let published = world.run(only(server, Stalled), 30_000);
        let [(..=1600, suspect, LookoutCheck::Cache(version))] = &published[..] else { panic!("{published:?}") };
        assert!(*suspect == server && version.parse::<u64>().unwrap() > stalled_at);
    }
}

#[test]
fn one_witness_is_enough() {
    let published = DetectorRig::new(0).run([NoStorage, HEALTHY, NoStorage], 5000);
    assert_eq!(published.iter().map(|(_, server, _)| *server).collect::<Vec<_>>(), [0, 2]);
}

#[test]
fn none_is_suspected_when_all_fail_together_though_not_at_the_same_moment() {
    for fault in [NoStorage, Erring, Stalled, Answers(400), Answers(900), Answers(3000)] {
        for (mut world, first) in cases() {
            let mut published = world.run(only(first, fault), 300);
            published.extend(world.run([fault; 3], 15_000));
            published.extend(world.run(std::array::from_fn(|at| if at == first { HEALTHY } else { fault }), 300));
            published.extend(world.run([HEALTHY; 3], 5000));
            assert_eq!(published, []);
        }
    }
}

#[test]
fn after_an_election_only_the_dead_leader_is_suspected() {
    for (mut world, leader) in cases() {
        assert_eq!(world.run([NoStorage; 3], 1500), []);
        let published = world.run(only(leader, NoStorage), 10_000);
        assert!(matches!(published[..], [(..=1000, at, LookoutCheck::Storage)] if at == leader), "{published:?}");
    }
}

#[test]
fn a_server_that_refuses_is_neither_suspect_nor_witness() {
    assert_eq!(DetectorRig::new(0).run(only(0, Refusing), 10_000), []);
    assert_eq!(DetectorRig::new(0).run([Refusing, NoStorage, Refusing], 10_000), []);
}

#[test]
fn a_flapping_server_is_suspected_at_a_bounded_rate_and_does_not_shield_another() {
    let mut world = DetectorRig::new(0);
    let flap = |_| world.run(only(0, NoStorage), 1000).len() + world.run([HEALTHY; 3], 1000).len();
    assert_eq!((0..100).map(flap).sum::<usize>(), 12);
    assert!(matches!(world.run(only(1, NoStorage), 1000)[..], [(_, 1, _)]));
}

#[test]
fn a_suspicion_that_was_not_published_is_tried_again() {
    let mut world = DetectorRig::new(0);
    assert_eq!(world.run(only(0, NoStorage), 1000).len(), 1);
    world.handle_event(LookoutEvent::PublishFailed(address(0), LookoutCheck::Storage));
    assert_eq!(world.run(only(0, NoStorage), 5000).len(), 1);
}

#[test]
fn a_server_is_cleared_when_it_has_been_healthy_for_a_while_or_has_gone() {
    for fault in [NoStorage, Stalled] {
        let mut world = DetectorRig::new(0);
        world.run(only(0, fault), 1600);
        assert_eq!([0, 1].map(|server| world.detector.is_cleared(address(server))), [false, true]);
        world.run([HEALTHY; 3], 4000);
        assert!(!world.detector.is_cleared(address(0)));
        world.run([HEALTHY; 3], 2000);
        assert!(world.detector.is_cleared(address(0)));
    }
    let mut world = DetectorRig::new(0);
    for (wait, cleared) in [(20_000, false), (40_000, true)] {
        world.run(only(0, NoStorage), wait);
        world.detector.list(&[1, 2].map(address), world.now());
        assert_eq!(world.detector.is_cleared(address(0)), cleared);
    }
}

#[test]
fn each_server_gets_six_reads_a_second_and_a_lone_one_gets_none() {
    let mut world = DetectorRig::new(100);
    world.checks = 0;
    world.run([HEALTHY; 3], 10_000);
    assert_eq!(world.checks, 10 * (3 * 8 + 2));

    world.detector.forget_servers();
    world.detector.list(&[address(0)], world.now());
    world.checks = 0;
    world.run([HEALTHY; 3], 10_000);
    assert_eq!(world.checks, 0);
}
