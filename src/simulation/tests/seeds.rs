//! Runs that seeds draw.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Instant;

use super::summary;
use crate::simulation::clock::secs;
use crate::simulation::invariants::comparison::{Shortfall, compare};
use crate::simulation::invariants::{WORSE_THAN_DIRECT, violations};
use crate::simulation::luck::with_same_luck;
use crate::simulation::run::{TRACE, run};
use crate::simulation::scenario::{SECOND_SERIES, Scenario};

/// Seed 0 breaks a write if that is cut too soon.
const FIXED_SEEDS: [u64; 14] = [0, 1, 2, 3, 4, 5, 6, 7, 1305, 3498, 4663, 5001, 5002, 6878];
const HOURS: &str = "SIMULATION_HOURS";
const SEED: &str = "SIMULATION_SEED";

#[test]
fn the_fixed_seeds_keep_every_promise() {
    let failures: String =
        FIXED_SEEDS.into_iter().filter_map(|seed| failure(seed, &broken_promises(&Scenario::draw(seed)))).collect();
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn a_seed_replays_exactly() {
    let elsewhere = std::thread::spawn(|| run(&Scenario::draw(1)));
    assert!(run(&Scenario::draw(1)) == elsewhere.join().unwrap(), "it took another course the second time");
}

#[test]
fn only_being_worse_than_direct_can_be_luck_and_only_in_a_listed_seed() {
    let lucky = *lucky_seeds().first().unwrap();
    assert_eq!(judge(&Scenario::draw(lucky)), SeedResult::Lucky);
    let is_expected = |seed, result| unexpected_result(seed, result).is_none();
    assert!(is_expected(lucky, SeedResult::Lucky) && is_expected(FIXED_SEEDS[0], SeedResult::Sound));
    assert!(!is_expected(lucky, SeedResult::Sound) && !is_expected(FIXED_SEEDS[0], SeedResult::Lucky));
    assert!(!is_expected(lucky, SeedResult::Broken(vec!["a repeated write".into()])));
}

#[test]
#[ignore = "takes minutes, even when optimised"]
fn soak() {
    let firsts = setting(SEED).map_or(vec![0, SECOND_SERIES], |first| vec![first]);
    assert_eq!(firsts.into_iter().map(soak_from).sum::<usize>(), 0);
}

/// Returns how many seeds failed.
fn soak_from(first: u64) -> usize {
    let mut left = secs(setting(HOURS).unwrap_or(1000) * 3600);
    let drawn = (first..).map(Scenario::draw).take_while(|scenario| {
        let more = !left.is_zero();
        left = left.saturating_sub(scenario.length);
        more
    });
    let last = drawn.last().map_or(first, |scenario| scenario.seed);
    let next = AtomicU64::new(first);
    let failed = AtomicUsize::new(0);
    let began = Instant::now();
    let work = || {
        for seed in std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|seed| *seed <= last) {
            if let Some(failure) = unexpected_result(seed, judge(&Scenario::draw(seed))) {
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
    let failed = failed.into_inner();
    let lucky = lucky_seeds().range(first..=last).count();
    println!("seeds {first} to {last} in {:.0?}: {lucky} need the same luck, {failed} failed", began.elapsed());
    failed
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

#[derive(Debug, PartialEq)]
enum SeedResult {
    Sound,
    /// The direct client did better only by its luck.
    Lucky,
    Broken(Vec<String>),
}

fn judge(scenario: &Scenario) -> SeedResult {
    let broken = broken_promises(scenario);
    if broken.is_empty() {
        return SeedResult::Sound;
    }
    if !broken.iter().all(|line| line.starts_with(WORSE_THAN_DIRECT)) {
        return SeedResult::Broken(broken);
    }
    let shortfalls_in = |scenario: &Scenario| compare(scenario, &run(scenario));
    let mut replays: Vec<(Scenario, Vec<Shortfall>)> = Vec::new();
    let mut shortfalls = shortfalls_in(scenario);
    shortfalls.retain(|shortfall| {
        with_same_luck(scenario, shortfall).into_iter().all(|replay| {
            let index = replays.iter().position(|(played, _)| *played == replay).unwrap_or_else(|| {
                replays.push((replay.clone(), shortfalls_in(&replay)));
                replays.len() - 1
            });
            replays[index].1.iter().any(|again| again.item == shortfall.item)
        })
    });
    match shortfalls.is_empty() {
        true => SeedResult::Lucky,
        false => SeedResult::Broken(
            shortfalls.iter().map(|shortfall| format!("{WORSE_THAN_DIRECT}: {}", shortfall.text)).collect(),
        ),
    }
}

fn lucky_seeds() -> BTreeSet<u64> {
    let lines = include_str!("lucky_seeds.txt").lines().filter(|line| !line.starts_with('#'));
    lines.flat_map(str::split_whitespace).map(|seed| seed.parse().unwrap()).collect()
}

/// The list must be exact. Otherwise a proxy that had become slower would pass for an unlucky one.
fn unexpected_result(seed: u64, result: SeedResult) -> Option<String> {
    match (result, lucky_seeds().contains(&seed)) {
        (SeedResult::Sound, false) | (SeedResult::Lucky, true) => None,
        (SeedResult::Sound, true) => Some(format!("seed {seed} needs no luck now: remove it from lucky_seeds.txt\n")),
        (SeedResult::Lucky, false) => {
            Some(format!("seed {seed} passes only with the same luck, and is not in lucky_seeds.txt\n"))
        }
        (SeedResult::Broken(broken), _) => failure(seed, &broken),
    }
}

fn failure(seed: u64, broken: &[String]) -> Option<String> {
    let replay = format!("{SEED}={seed} {TRACE}=1 cargo test --lib seeds::one_seed -- --ignored --nocapture");
    (!broken.is_empty()).then(|| format!("seed {seed}:\n{}  replay: {replay}\n", summary(broken)))
}

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, not `{text}`")))
}
