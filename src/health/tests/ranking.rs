use std::net::SocketAddr;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use crate::health::assessment::Assessment;
use crate::health::backends::BackendSet;
use crate::health::member::{self, ResolvedName};
use crate::health::output::StepOutput;
use crate::health::phase::HealthFinding::{self, FailedUnwitnessed, FailedWithAll, UnreadyAlone};
use crate::health::state::{BackendState, Cause};
use crate::health::{CheckFailure, ConnectionId, NodeIdentity};
use crate::policy::drain::Drain;
use crate::policy::skew::{Needs, ServerVersion};

const SECOND: Duration = Duration::from_secs(1);

fn at(n: u8) -> SocketAddr {
    ([192, 0, 2, n], 6443).into()
}

/// One node's table, with a clock of its own.
struct RankingRig {
    table: BackendSet,
    output: StepOutput,
}

impl RankingRig {
    fn new(name: &str, servers: &[u8]) -> Self {
        let identity = NodeIdentity { name: name.into(), is_local: Box::new(|ip| ip == at(99).ip()) };
        let mut node = Self {
            table: BackendSet::new(identity, Needs::default(), 1),
            output: StepOutput::new(Instant::now(), 1.0),
        };
        node.list(servers);
        node.table.bootstrapping = false;
        node
    }

    fn list(&mut self, servers: &[u8]) {
        let listed: Vec<_> = servers.iter().copied().map(at).collect();
        self.table.edit_members(&mut self.output, |members| member::apply_list(members, &listed));
        for address in &listed {
            self.pass(*address);
        }
    }

    fn pass(&mut self, address: SocketAddr) {
        self.table.passed(address, self.output.now, &mut self.output);
    }

    fn fail(&mut self, address: SocketAddr, finding: HealthFinding) -> bool {
        let failure = CheckFailure { blame: Cause::Unready.into(), detail: "unready".into() };
        self.table.failed(address, failure, finding, &mut self.output)
    }

    fn rank(&mut self) -> Vec<Assessment> {
        self.table.rerank(&mut self.output);
        self.table.ranking.clone()
    }

    fn drain(&mut self, address: SocketAddr) {
        let since = Timestamp::MIN;
        let until = Timestamp::MAX;
        self.table.drains.push(Drain {
            address: address.to_string(),
            source: "operator".into(),
            node: None,
            since,
            until,
        });
    }

    fn order(&mut self) -> Vec<SocketAddr> {
        self.rank().iter().map(|assessment| assessment.address).collect()
    }

    fn active(&mut self) -> SocketAddr {
        self.order()[0]
    }

    /// How long `address` must keep passing before it is active.
    fn wait_for(&mut self, address: SocketAddr) -> Duration {
        let start = self.output.now;
        while self.active() != address {
            assert!(self.output.now - start < 600 * SECOND, "{address} never became active");
            self.pass(address);
            self.output.now += SECOND;
        }
        self.output.now - start
    }
}

#[test]
fn the_order_follows_the_states_and_omits_nobody() {
    let mut node = RankingRig::new("n", &[1, 2, 3, 4, 99]);
    let entry = [ResolvedName { name: "vip:6443".into(), entry: true, addresses: Some(vec![at(5)]) }];
    node.table.edit_members(&mut node.output, |members| member::apply_names(members, &entry));
    node.pass(at(5));
    node.list(&[1, 2, 3, 6, 99]);
    node.drain(at(2));
    node.fail(at(3), FailedUnwitnessed);
    assert_eq!(node.order(), [99, 1, 6, 2, 5, 4, 3].map(at));
}

#[test]
fn an_older_server_ranks_after_a_drained_one_and_for_a_controller_after_a_failed_one_too() {
    let mut node = RankingRig::new("n", &[1, 2, 3, 99]);
    for (server, version) in [(1, "1.34"), (2, "1.34"), (3, "1.35"), (99, "1.33")] {
        let version = ServerVersion { text: version.into(), minor: version.parse().unwrap() };
        let record = node.table.records.get_mut(&at(server)).unwrap();
        record.version.record_answer(Some((ConnectionId(0), version)), node.output.now);
    }
    assert_eq!(node.active(), at(99));
    node.table.needs.version = "1.34".parse().ok();
    node.drain(at(2));
    node.fail(at(3), FailedUnwitnessed);
    assert_eq!(node.order(), [1, 2, 99, 3].map(at));
    let ranked = node.rank();
    assert!(ranked[2].should_migrate_to(&ranked[1]) && !ranked[1].should_migrate_to(&ranked[2]));
    node.table.needs.strict = true;
    assert_eq!(node.order(), [1, 2, 3, 99].map(at));
}

#[test]
fn an_overtaken_backend_loses_the_next_request_and_keeps_its_watches() {
    let mut node = RankingRig::new("n", &[1, 2, 3]);
    let order = node.order();
    node.table.overtaken(&[order[0]], order[1], &mut node.output);
    let ranked = node.rank();
    assert_eq!(ranked[0].address, order[1]);
    assert!(!ranked[2].should_migrate_to(&ranked[0]));
}

#[test]
fn the_winner_takes_over_even_when_every_backend_has_failed() {
    let mut node = RankingRig::new("n", &[1, 2, 3]);
    let order = node.order();
    for address in &order {
        node.fail(*address, FailedWithAll);
    }
    node.table.overtaken(&[order[0]], order[2], &mut node.output);
    assert_eq!(node.active(), order[2]);
}

#[test]
fn nothing_moves_when_all_fail_together_whoever_returns_first() {
    let mut node = RankingRig::new("n", &[1, 2, 3]);
    let order = node.order();
    assert!(!node.fail(order[0], FailedWithAll));
    assert_eq!(node.active(), order[0]);
    node.fail(order[1], FailedUnwitnessed);
    node.fail(order[2], FailedUnwitnessed);
    for returning in [2, 1, 0] {
        node.pass(order[returning]);
        assert_eq!(node.active(), order[0]);
    }
    assert_eq!(node.rank()[0].state, BackendState::Healthy);
}

#[test]
fn watches_leave_at_the_first_witness_but_at_the_second_after_a_shared_fault() {
    let mut node = RankingRig::new("n", &[1, 2]);
    assert!(node.fail(at(1), UnreadyAlone));
    assert!(!node.fail(at(2), FailedWithAll));
    assert!(!node.fail(at(2), UnreadyAlone));
    assert!(node.fail(at(2), UnreadyAlone));
}

#[test]
fn a_return_is_damped_and_more_so_after_each_relapse() {
    let mut node = RankingRig::new("n", &[1, 2, 3]);
    let preferred = node.active();
    let waits = [(); 3].map(|()| {
        node.fail(preferred, UnreadyAlone);
        node.wait_for(preferred).as_secs()
    });
    assert!((20..=62).contains(&waits[0]), "{waits:?}");
    assert!(waits[1] > waits[0] * 3 / 2 && waits[2] > waits[1] * 3 / 2, "{waits:?}");
}

#[test]
fn a_flapping_backend_never_gets_traffic_back() {
    let mut node = RankingRig::new("n", &[1, 2, 3]);
    let flapping = node.active();
    for second in 0..600 {
        if second % 10 < 3 {
            node.fail(flapping, UnreadyAlone);
        } else {
            node.pass(flapping);
        }
        node.output.now += SECOND;
        assert_ne!(node.active(), flapping);
    }
}

#[test]
fn draining_every_backend_moves_nothing_further() {
    let mut node = RankingRig::new("n", &[1, 2]);
    let order = node.order();
    node.drain(order[0]);
    let ranked = node.rank();
    assert!(ranked[1].should_migrate_to(&ranked[0]));
    node.drain(order[1]);
    let ranked = node.rank();
    assert_eq!(ranked[0].address, order[1]);
    assert!(!ranked[0].should_migrate_to(&ranked[1]) && !ranked[1].should_migrate_to(&ranked[0]));
}

#[test]
fn a_list_of_unreachable_addresses_does_not_take_the_traffic() {
    let mut node = RankingRig::new("n", &[1]);
    node.table.edit_members(&mut node.output, |members| member::apply_list(members, &[at(2)]));
    assert_eq!(node.active(), at(1));
}

#[test]
fn five_thousand_nodes_stay_even_through_a_rollout_and_arrive_gradually() {
    let mut servers = vec![1, 2, 3];
    let mut fleet: Vec<_> = (0..5000).map(|n| RankingRig::new(&format!("system:node:worker-{n}"), &servers)).collect();
    let loads = |fleet: &mut [RankingRig], servers: &[u8]| {
        let active: Vec<_> = fleet.iter_mut().map(RankingRig::active).collect();
        servers.iter().map(|n| active.iter().filter(|address| **address == at(*n)).count()).collect::<Vec<_>>()
    };
    let assert_even = |loads: Vec<usize>| {
        let even = 5000 / loads.len();
        assert!(loads.iter().all(|load| load.abs_diff(even) * 10 <= even), "{loads:?}");
    };
    assert_even(loads(&mut fleet, &servers));
    for new in [4, 5, 6] {
        servers.push(new);
        for node in &mut fleet {
            node.list(&servers);
        }
        let mut arrived = 0;
        for _ in 0..6 {
            for node in &mut fleet {
                node.output.now += 10 * SECOND;
                node.pass(at(new));
            }
            let now = loads(&mut fleet, &[new])[0];
            assert!(now - arrived < 1250 / 3, "{arrived} to {now} in ten seconds");
            arrived = now;
        }
        assert_even(loads(&mut fleet, &servers));
        let old = servers.remove(0);
        for node in &mut fleet {
            node.drain(at(old));
        }
        assert_even(loads(&mut fleet, &servers));
    }
}
