//! Runs that seeds draw.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Instant;

use super::summary;
use crate::simulation::invariants::judge;
use crate::simulation::plan::Plan;
use crate::simulation::run::{TRACE, run};

const FIXED_SEEDS: std::ops::Range<u64> = 0..10;
const HOURS: &str = "SIMULATION_HOURS";
const SEED: &str = "SIMULATION_SEED";

#[test]
fn the_fixed_seeds_keep_every_promise() {
    let failures: String = FIXED_SEEDS.filter_map(|seed| failure(&Plan::draw(seed))).collect();
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn a_seed_replays_exactly() {
    let elsewhere = std::thread::spawn(|| run(&Plan::draw(1)));
    assert!(run(&Plan::draw(1)) == elsewhere.join().unwrap(), "it took another course the second time");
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
            let plan = Plan::draw(next.fetch_add(1, Relaxed));
            simulated.fetch_add(plan.length.as_secs(), Relaxed);
            if let Some(failure) = failure(&plan) {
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
    println!("{hours} simulated hours in {:.0?}: seeds {first} to {last}, of which {failed} failed", began.elapsed());
    assert_eq!(failed, 0);
}

#[test]
#[ignore = "needs a seed"]
fn one_seed() {
    if let Some(failure) = failure(&Plan::draw(setting(SEED).unwrap_or(0))) {
        panic!("{failure}");
    }
}

fn failure(plan: &Plan) -> Option<String> {
    let broken = std::panic::catch_unwind(|| judge(plan, &run(plan))).unwrap_or_else(|_| vec!["it panicked".into()]);
    let seed = plan.seed;
    let replay = format!("{SEED}={seed} {TRACE}=1 cargo test --lib seeds::one_seed -- --ignored --nocapture");
    (!broken.is_empty()).then(|| format!("seed {seed}:\n{}  replay: {replay}\n", summary(&broken)))
}

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, not `{text}`")))
}
