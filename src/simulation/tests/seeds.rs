//! Runs that seeds draw.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Instant;

use super::summary;
use crate::simulation::invariants::{WORSE_THAN_DIRECT, violations};
use crate::simulation::run::{TRACE, run};
use crate::simulation::scenario::Scenario;

const FIXED_SEEDS: std::ops::Range<u64> = 0..10;
const HOURS: &str = "SIMULATION_HOURS";
const SEED: &str = "SIMULATION_SEED";

#[test]
fn the_fixed_seeds_keep_every_promise() {
    let failures: String =
        FIXED_SEEDS.filter_map(|seed| failure(seed, &broken_promises(&Scenario::draw(seed)))).collect();
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn a_seed_replays_exactly() {
    let elsewhere = std::thread::spawn(|| run(&Scenario::draw(1)));
    assert!(run(&Scenario::draw(1)) == elsewhere.join().unwrap(), "it took another course the second time");
}

#[test]
fn a_known_seed_is_excused_only_for_being_worse_than_direct() {
    let late = format!("{WORSE_THAN_DIRECT}: the renewal took too long");
    let repeated = "a repeated write: request 1 reached two handlers".to_owned();
    let known = *known_seeds().first().unwrap();
    let is_expected = |seed, broken: &[String]| unexpected_result(seed, broken).is_none();
    assert!(is_expected(known, std::slice::from_ref(&late)));
    assert!(!is_expected(known, &[late.clone(), repeated]));
    assert!(!is_expected(known, &[]));
    assert!(!is_expected(FIXED_SEEDS.start, &[late]));
    assert!(is_expected(FIXED_SEEDS.start, &[]));
}

#[test]
#[ignore = "takes minutes, even when optimised"]
fn soak() {
    let seconds = setting(HOURS).unwrap_or(1000) * 3600;
    let first = setting(SEED).unwrap_or(0);
    let next = AtomicU64::new(first);
    let simulated = AtomicU64::new(0);
    let failed = AtomicUsize::new(0);
    let began = Instant::now();
    let work = || {
        while simulated.load(Relaxed) < seconds {
            let scenario = Scenario::draw(next.fetch_add(1, Relaxed));
            simulated.fetch_add(scenario.length.as_secs(), Relaxed);
            if let Some(failure) = unexpected_result(scenario.seed, &broken_promises(&scenario)) {
                failed.fetch_add(1, Relaxed);
                print!("{failure}");
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(work);
        }
    });
    let hours = simulated.into_inner() / 3600;
    let last = next.into_inner() - 1;
    let failed = failed.into_inner();
    let known = known_seeds().range(first..=last).count();
    println!(
        "{hours} simulated hours in {:.0?}: seeds {first} to {last}, {known} known, {failed} failed",
        began.elapsed()
    );
    assert_eq!(failed, 0);
}

#[test]
#[ignore = "needs a seed"]
fn one_seed() {
    let seed = setting(SEED).unwrap_or(0);
    if let Some(failure) = failure(seed, &broken_promises(&Scenario::draw(seed))) {
        panic!("{failure}");
    }
}

fn broken_promises(scenario: &Scenario) -> Vec<String> {
    std::panic::catch_unwind(|| violations(scenario, &run(scenario))).unwrap_or_else(|_| vec!["it panicked".into()])
}

fn known_seeds() -> BTreeSet<u64> {
    let lines = include_str!("known_seeds.txt").lines().filter(|line| !line.starts_with('#'));
    lines.flat_map(str::split_whitespace).map(|seed| seed.parse().unwrap()).collect()
}

/// How a seed's result differs from what the list of known seeds expects. A mended seed must leave the list, where it
/// would hide its next regression.
fn unexpected_result(seed: u64, broken: &[String]) -> Option<String> {
    if !known_seeds().contains(&seed) {
        return failure(seed, broken);
    }
    if broken.is_empty() {
        return Some(format!("seed {seed} keeps every promise now: remove it from known_seeds.txt\n"));
    }
    let others: Vec<_> = broken.iter().filter(|line| !line.starts_with(WORSE_THAN_DIRECT)).cloned().collect();
    failure(seed, &others)
}

fn failure(seed: u64, broken: &[String]) -> Option<String> {
    let replay = format!("{SEED}={seed} {TRACE}=1 cargo test --lib seeds::one_seed -- --ignored --nocapture");
    (!broken.is_empty()).then(|| format!("seed {seed}:\n{}  replay: {replay}\n", summary(broken)))
}

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, not `{text}`")))
}
