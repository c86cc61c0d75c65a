mod cluster;
mod ranking;

use std::time::Duration;

use self::cluster::{ServerMode, TestCluster, at};
use super::{HealthAction, HealthEvent, Leave};
use crate::health::state::{BackendState, Blame, Cause};
use crate::policy::classify::Lane;
use crate::policy::hedge::Outlook;
use crate::policy::load::BudgetState;

#[track_caller]
fn assert_within(when: Option<u128>, range: std::ops::Range<u128>) {
    assert!(when.is_some_and(|when| range.contains(&when)), "{when:?} ms is not within {range:?}");
}

#[test]
fn a_silent_server_loses_its_watches_within_two_and_a_half_seconds_and_its_writes_after_five() {
    for phase in (0..1000).step_by(130) {
        let mut cluster = TestCluster::streaming(3);
        cluster.advance(phase);
        let first = cluster.order()[0];
        cluster.inject(&[first], ServerMode::Silent);
        cluster.advance(8000);
        assert_within(cluster.when(&HealthAction::Leave(first, Leave::Now)), 1000..2400);
        assert_within(cluster.when(&HealthAction::Close(cluster.watched)), 4000..6500);
        assert_eq!(cluster.assessment(first).cause, Some(Cause::Silent));
    }
}

#[test]
fn a_canary_that_is_lost_with_its_server_delays_neither_the_cut_nor_the_next_check() {
    let mut cluster = TestCluster::new(3);
    let first = cluster.order()[0];
    cluster.renew(first);
    cluster.inject(&[first], ServerMode::Silent);
    cluster.advance(20_000);
    assert_within(cluster.when(&HealthAction::Close(cluster.watched)), 4000..6500);

    let mut cluster = TestCluster::new(3);
    cluster.renew(first);
    cluster.inject(&[first], ServerMode::Hung);
    cluster.send(HealthEvent::CheckRequested(first));
    cluster.advance(1500);
    cluster.inject(&[first], ServerMode::Hung);
    cluster.advance(6000);
    let is_next = |action: &HealthAction| matches!(action, HealthAction::Check(_, check) if check.address == first);
    assert_within(cluster.actions.iter().find(|(_, action)| is_next(action)).map(|(at, _)| at.as_millis()), 0..1200);
}

#[test]
fn survivors_that_are_far_away_are_witnesses_all_the_same() {
    let mut cluster = TestCluster::new(3);
    let order = cluster.order();
    cluster.round_trips.extend(order[1..].iter().map(|server| (*server, Duration::from_millis(1000))));
    cluster.advance(60_000);
    cluster.inject(&order[..1], ServerMode::Silent);
    cluster.advance(10_000);
    assert_within(cluster.when(&HealthAction::Leave(order[0], Leave::Now)), 1000..4500);
    assert_within(cluster.when(&HealthAction::Close(cluster.watched)), 4000..9000);
}

#[test]
fn a_hung_server_loses_its_watches_and_nothing_is_cut() {
    let mut cluster = TestCluster::streaming(3);
    let first = cluster.order()[0];
    cluster.inject(&[first], ServerMode::Hung);
    cluster.send(HealthEvent::CheckRequested(first));
    cluster.advance(60_000);
    assert_within(cluster.when(&HealthAction::Leave(first, Leave::Now)), 1000..1200);
    assert_eq!(
        (cluster.when(&HealthAction::Close(cluster.watched)), cluster.assessment(first).cause),
        (None, Some(Cause::Hung))
    );
}

#[test]
fn a_quiet_watch_waits_longer_for_its_server_and_outlasts_a_pause() {
    for (mode, pause, left) in [(ServerMode::Hung, 1900, 2000..2200), (ServerMode::Silent, 1300, 1400..1600)] {
        let mut cluster = TestCluster::new(3);
        let first = cluster.order()[0];
        for (length, is_left) in [(pause, false), (10_000, true)] {
            cluster.inject(&[first], mode);
            cluster.send(HealthEvent::LeaseOverdue(first));
            cluster.advance(length);
            cluster.set(&[first], ServerMode::Healthy);
            cluster.advance(30_000);
            assert_eq!(!cluster.harm().is_empty(), is_left, "{mode:?} for {length} ms");
        }
        assert_within(cluster.when(&HealthAction::Leave(first, Leave::Now)), left);
    }
}

#[test]
fn a_server_that_throttles_is_no_witness_and_loses_no_watch() {
    let throttles = ServerMode::Failing(Cause::Throttled.into());
    for (in_use, others) in [(ServerMode::Hung, throttles), (throttles, ServerMode::Healthy)] {
        let mut cluster = TestCluster::streaming(3);
        let order = cluster.order();
        cluster.set(&order[1..], others);
        cluster.inject(&order[..1], in_use);
        cluster.send(HealthEvent::LeaseOverdue(order[0]));
        cluster.advance(60_000);
        assert_eq!((cluster.harm(), cluster.order()[0]), (vec![], order[0]), "{in_use:?}");
    }
}

#[test]
fn two_servers_that_fail_together_do_not_use_up_the_budget() {
    for mode in [ServerMode::Silent, ServerMode::Hung] {
        let mut cluster = TestCluster::streaming(5);
        let order = cluster.order();
        cluster.inject(&order[..2], mode);
        cluster.send(HealthEvent::LeaseOverdue(order[0]));
        cluster.advance(1500);
        assert_eq!((cluster.order()[0], cluster.core.budget().state()), (order[2], BudgetState::Available), "{mode:?}");
    }
}

#[test]
fn bytes_that_still_arrive_keep_a_response_from_being_cut() {
    let mut cluster = TestCluster::new(3);
    let first = cluster.order()[0];
    cluster.inject(&[first], ServerMode::Silent);
    for _ in 0..20 {
        cluster.advance(3000);
        cluster.conns.get_mut(&cluster.watched).unwrap().heard = cluster.now;
    }
    assert_eq!(cluster.when(&HealthAction::Close(cluster.watched)), None);
}

#[test]
fn a_fault_of_all_harms_nothing_whichever_server_is_last_to_recover() {
    for (mode, length) in
        [(ServerMode::Silent, 3000), (ServerMode::Silent, 20_000), (ServerMode::Hung, 1300), (ServerMode::Hung, 20_000)]
    {
        let mut cluster = TestCluster::new(3);
        let order = cluster.order();
        cluster.inject(&order, mode);
        cluster.send(HealthEvent::CheckRequested(order[0]));
        cluster.advance(length);
        cluster.set(&order[1..], ServerMode::Healthy);
        cluster.advance(300);
        cluster.set(&order[..1], ServerMode::Healthy);
        cluster.advance(10_000);
        assert_eq!((cluster.harm(), cluster.order()[0]), (vec![], order[0]), "{mode:?} for {length} ms");
    }
}

#[test]
fn when_all_hang_and_one_returns_the_watches_follow_it() {
    for length in (6000..40_000).step_by(1700) {
        let mut cluster = TestCluster::new(3);
        let order = cluster.order();
        cluster.inject(&order, ServerMode::Hung);
        cluster.send(HealthEvent::CheckRequested(order[0]));
        cluster.advance(length);
        assert_eq!(cluster.assessment(order[0]).outlook, Outlook::Hopeless);
        cluster.inject(&order[2..], ServerMode::Healthy);
        cluster.advance(60_000);
        assert_within(cluster.when(&HealthAction::Leave(order[0], Leave::Now)), 400..25_000);
        assert_eq!(cluster.order()[0], order[2]);
    }
}

#[test]
fn a_forgotten_flow_loses_its_watches_first_and_its_writes_later() {
    let mut cluster = TestCluster::new(3);
    let first = cluster.order()[0];
    cluster.conns.get_mut(&cluster.watched).unwrap().forgotten = true;
    cluster.advance(50_000);
    assert_within(cluster.when(&HealthAction::Abandon(cluster.watched)), 2000..6000);
    assert_within(cluster.when(&HealthAction::Close(cluster.watched)), 7000..12_000);
    assert_eq!((cluster.order()[0], cluster.assessment(first).state), (first, BackendState::Healthy));
}

#[test]
fn an_idle_connection_that_leads_to_a_healthy_server_is_a_witness_against_a_silent_one() {
    let mut cluster = TestCluster::new(1);
    let healthy = cluster.watched;
    cluster.watched = cluster.open(at(1), Lane::Main);
    for (id, conn) in &mut cluster.conns {
        conn.forgotten = *id != healthy;
        conn.idle = *id != cluster.watched;
    }
    cluster.advance(50_000);
    assert_within(cluster.when(&HealthAction::Abandon(cluster.watched)), 2000..6000);
}

#[test]
fn a_witness_that_was_outrun_is_not_next_in_line_and_not_called_overtaken() {
    let mut cluster = TestCluster::streaming(5);
    let order = cluster.order();
    cluster.inject(&order[..2], ServerMode::Hung);
    cluster.send(HealthEvent::CheckRequested(order[0]));
    cluster.advance(1200);
    assert_eq!((cluster.order()[0], cluster.assessment(order[1]).state), (order[2], BackendState::Healthy));
    cluster.advance(6000);
    assert_eq!(cluster.assessment(order[1]).cause, Some(Cause::Hung));
}

#[test]
fn our_own_lack_of_descriptors_is_no_servers_fault_and_a_broken_stream_no_refusal() {
    for (blame, cause) in [(Blame::Ourselves, None), (Blame::Exchange, Some(Cause::Unready))] {
        let mut cluster = TestCluster::new(3);
        let first = cluster.order()[0];
        cluster.inject(&[first], ServerMode::Failing(blame));
        cluster.advance(40_000);
        assert_eq!(cluster.assessment(first).cause, cause);
        assert!(cluster.actions.iter().filter(|(_, action)| matches!(action, HealthAction::Check(..))).count() < 60);
    }
}

#[test]
fn a_server_that_stays_silent_is_left_for_one_that_is_merely_unready() {
    let mut cluster = TestCluster::new(2);
    let order = cluster.order();
    cluster.set(&order[1..], ServerMode::Failing(Cause::Unready.into()));
    cluster.inject(&order[..1], ServerMode::Silent);
    cluster.advance(5000);
    assert_within(cluster.when(&HealthAction::Leave(order[0], Leave::Now)), 1000..4000);
    assert_eq!(cluster.order()[0], order[1]);
}

#[test]
fn absence_from_the_list_moves_watches_only_when_it_lasts_and_the_list_is_steady() {
    let mut cluster = TestCluster::new(3);
    let order = cluster.order();
    for _ in 0..10 {
        cluster.send(HealthEvent::Listed(order[1..].to_vec(), "/list"));
        cluster.advance(2000);
    }
    assert_within(cluster.when(&HealthAction::Leave(order[0], Leave::Gradually)), 15_000..16_000);

    let mut cluster = TestCluster::new(3);
    cluster.send(HealthEvent::Listed(order[1..].to_vec(), "/list"));
    cluster.advance(60_000);
    assert_eq!(cluster.harm().len(), 0, "one read is not enough");

    let mut cluster = TestCluster::new(3);
    for turn in (1..=3).cycle().take(200) {
        cluster.send(HealthEvent::Listed(vec![at(turn)], "/list"));
        cluster.advance(10_000);
    }
    assert_eq!(cluster.harm(), Vec::<&(Duration, HealthAction)>::new());
}

#[test]
fn a_coordinator_that_suspects_without_cause_or_pause_costs_only_a_check_in_two_seconds() {
    let mut cluster = TestCluster::new(3);
    let first = cluster.order()[0];
    for _ in 0..100 {
        cluster.send(HealthEvent::Suspected(first, None));
        cluster.advance(100);
    }
    let checks = cluster.actions.iter().filter(|(_, action)| matches!(action, HealthAction::Check(..))).count();
    assert_eq!((checks, cluster.harm().len(), cluster.order()[0]), (5, 0, first));
}
