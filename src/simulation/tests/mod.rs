mod figures;
mod fleet;
mod invariants;
mod model;
mod partial;
mod relay;
mod scenarios;
mod seeds;

use super::history::History;
use super::invariants::violations;
use super::run::run;
use super::scenario::Scenario;

/// Runs a scenario, in which every promise must be kept.
#[track_caller]
fn run_checked(scenario: &Scenario) -> History {
    let history = run(scenario);
    let broken = violations(scenario, &history);
    assert!(broken.is_empty(), "{scenario:?}\n{}", summary(&broken));
    history
}

fn summary(broken: &[String]) -> String {
    const SHOWN: usize = 3;
    let rest = (broken.len() > SHOWN).then(|| format!("and {} more", broken.len() - SHOWN));
    broken.iter().take(SHOWN).cloned().chain(rest).map(|line| format!("  {line}\n")).collect()
}
