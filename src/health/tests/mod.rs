mod scene;

use std::time::Duration;

use self::scene::{Mode, Scene, at};
use super::{Action, HealthEvent, Leave};
use crate::health::state::{BackendState, Blame, Cause};
use crate::policy::classify::Lane;
use crate::policy::hedge::Outlook;

#[track_caller]
fn assert_within(when: Option<u128>, range: std::ops::Range<u128>) {
    assert!(when.is_some_and(|when| range.contains(&when)), "{when:?} ms is not within {range:?}");
}

#[test]
fn a_silent_server_loses_its_watches_within_two_and_a_half_seconds_and_its_writes_after_five() {
    for phase in (0..1000).step_by(130) {
        let mut scene = Scene::new(3);
        scene.pass(phase);
        let first = scene.order()[0];
        scene.strike(&[first], Mode::Silent);
        scene.pass(8000);
        assert_within(scene.when(&Action::Leave(first, Leave::Now)), 1000..2400);
        assert_within(scene.when(&Action::Close(scene.watched)), 4000..6500);
        assert_eq!(scene.standing(first).cause, Some(Cause::Silent));
    }
}

#[test]
fn a_canary_that_is_lost_with_its_server_delays_neither_the_cut_nor_the_next_check() {
    let mut scene = Scene::new(3);
    let first = scene.order()[0];
    scene.renew(first);
    scene.strike(&[first], Mode::Silent);
    scene.pass(20_000);
    assert_within(scene.when(&Action::Close(scene.watched)), 4000..6500);

    let mut scene = Scene::new(3);
    scene.renew(first);
    scene.strike(&[first], Mode::Hung);
    scene.tell(HealthEvent::Complaint(first));
    scene.pass(1500);
    scene.strike(&[first], Mode::Hung);
    scene.pass(6000);
    let is_next = |order: &Action| matches!(order, Action::Check(_, check) if check.address == first);
    assert_within(scene.orders.iter().find(|(_, order)| is_next(order)).map(|(at, _)| at.as_millis()), 0..1200);
}

#[test]
fn survivors_that_are_far_away_are_witnesses_all_the_same() {
    let mut scene = Scene::new(3);
    let order = scene.order();
    scene.round_trips.extend(order[1..].iter().map(|server| (*server, Duration::from_millis(1000))));
    scene.pass(60_000);
    scene.strike(&order[..1], Mode::Silent);
    scene.pass(10_000);
    assert_within(scene.when(&Action::Leave(order[0], Leave::Now)), 1000..4500);
    assert_within(scene.when(&Action::Close(scene.watched)), 4000..9000);
}

#[test]
fn a_hung_server_loses_its_watches_and_nothing_is_cut() {
    let mut scene = Scene::new(3);
    let first = scene.order()[0];
    scene.strike(&[first], Mode::Hung);
    scene.tell(HealthEvent::Complaint(first));
    scene.pass(60_000);
    assert_within(scene.when(&Action::Leave(first, Leave::Now)), 1000..1200);
    assert_eq!((scene.when(&Action::Close(scene.watched)), scene.standing(first).cause), (None, Some(Cause::Hung)));
}

#[test]
fn bytes_that_still_arrive_keep_a_response_from_being_cut() {
    let mut scene = Scene::new(3);
    let first = scene.order()[0];
    scene.strike(&[first], Mode::Silent);
    for _ in 0..20 {
        scene.pass(3000);
        scene.links.get_mut(&scene.watched).unwrap().heard = scene.now;
    }
    assert_eq!(scene.when(&Action::Close(scene.watched)), None);
}

#[test]
fn a_fault_of_all_harms_nothing_whichever_server_is_last_to_recover() {
    for (mode, length) in [(Mode::Silent, 3000), (Mode::Silent, 20_000), (Mode::Hung, 1300), (Mode::Hung, 20_000)] {
        let mut scene = Scene::new(3);
        let order = scene.order();
        scene.strike(&order, mode);
        scene.tell(HealthEvent::Complaint(order[0]));
        scene.pass(length);
        scene.set(&order[1..], Mode::Sound);
        scene.pass(300);
        scene.set(&order[..1], Mode::Sound);
        scene.pass(10_000);
        assert_eq!((scene.harm(), scene.order()[0]), (vec![], order[0]), "{mode:?} for {length} ms");
    }
}

#[test]
fn when_all_hang_and_one_returns_the_watches_follow_it_at_once() {
    for length in (6000..40_000).step_by(1700) {
        let mut scene = Scene::new(3);
        let order = scene.order();
        scene.strike(&order, Mode::Hung);
        scene.tell(HealthEvent::Complaint(order[0]));
        scene.pass(length);
        assert_eq!(scene.standing(order[0]).outlook, Outlook::Hopeless);
        scene.strike(&order[2..], Mode::Sound);
        scene.pass(3000);
        assert_within(scene.when(&Action::Leave(order[0], Leave::Now)), 400..1500);
        assert_eq!(scene.order()[0], order[2]);
    }
}

#[test]
fn a_forgotten_flow_loses_its_watches_and_its_writes_wait_as_long_as_client_gos() {
    let mut scene = Scene::new(3);
    let first = scene.order()[0];
    scene.links.get_mut(&scene.watched).unwrap().forgotten = true;
    scene.pass(50_000);
    assert_within(scene.when(&Action::Abandon(scene.watched)), 3000..6000);
    assert_within(scene.when(&Action::Close(scene.watched)), 45_000..46_500);
    assert_eq!((scene.order()[0], scene.standing(first).state), (first, BackendState::Healthy));
}

#[test]
fn an_idle_connection_that_leads_to_a_sound_server_is_a_witness_against_a_silent_one() {
    let mut scene = Scene::new(1);
    let sound = scene.watched;
    scene.watched = scene.open(at(1), Lane::Main);
    for (id, link) in &mut scene.links {
        (link.forgotten, link.idle) = (*id != sound, *id != scene.watched);
    }
    scene.pass(50_000);
    assert_within(scene.when(&Action::Abandon(scene.watched)), 3000..6000);
}

#[test]
fn a_witness_that_was_outrun_is_not_next_in_line_and_not_called_overtaken() {
    let mut scene = Scene::new(5);
    let order = scene.order();
    scene.strike(&order[..2], Mode::Hung);
    scene.tell(HealthEvent::Complaint(order[0]));
    scene.pass(1200);
    assert_eq!((scene.order()[0], scene.standing(order[1]).state), (order[2], BackendState::Healthy));
    scene.pass(6000);
    assert_eq!(scene.standing(order[1]).cause, Some(Cause::Hung));
}

#[test]
fn our_own_want_of_descriptors_is_no_servers_fault_and_a_broken_stream_no_refusal() {
    for (blame, cause) in [(Blame::Ourselves, None), (Blame::Exchange, Some(Cause::Unready))] {
        let mut scene = Scene::new(3);
        let first = scene.order()[0];
        scene.strike(&[first], Mode::Failing(blame));
        scene.pass(40_000);
        assert_eq!(scene.standing(first).cause, cause);
        assert!(scene.orders.iter().filter(|(_, order)| matches!(order, Action::Check(..))).count() < 60);
    }
}

#[test]
fn a_server_that_stays_silent_is_left_for_one_that_is_merely_unready() {
    let mut scene = Scene::new(2);
    let order = scene.order();
    scene.set(&order[1..], Mode::Failing(Cause::Unready.into()));
    scene.strike(&order[..1], Mode::Silent);
    scene.pass(5000);
    assert_within(scene.when(&Action::Leave(order[0], Leave::Now)), 1000..4000);
    assert_eq!(scene.order()[0], order[1]);
}

#[test]
fn absence_from_the_list_moves_watches_only_when_it_lasts_and_the_list_is_steady() {
    let mut scene = Scene::new(3);
    let order = scene.order();
    scene.tell(HealthEvent::Listed(order[1..].to_vec(), "/list"));
    scene.pass(20_000);
    assert_within(scene.when(&Action::Leave(order[0], Leave::Gradually)), 15_000..16_000);

    let mut scene = Scene::new(3);
    for turn in (1..=3).cycle().take(200) {
        scene.tell(HealthEvent::Listed(vec![at(turn)], "/list"));
        scene.pass(10_000);
    }
    assert_eq!(scene.harm(), Vec::<&(Duration, Action)>::new());
}

#[test]
fn a_coordinator_that_suspects_without_cause_or_pause_costs_only_a_check_in_two_seconds() {
    let mut scene = Scene::new(3);
    let first = scene.order()[0];
    for _ in 0..100 {
        scene.tell(HealthEvent::Suspected(first, None));
        scene.pass(100);
    }
    let checks = scene.orders.iter().filter(|(_, order)| matches!(order, Action::Check(..))).count();
    assert_eq!((checks, scene.harm().len(), scene.order()[0]), (5, 0, first));
}
