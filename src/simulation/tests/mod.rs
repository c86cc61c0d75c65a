mod figures;
mod judges;
mod model;
mod scenarios;
mod seeds;

use super::history::Ledger;
use super::invariants::judge;
use super::plan::Plan;
use super::run::run;

/// Runs a plan, in which every promise must be kept.
#[track_caller]
fn kept(plan: &Plan) -> Ledger {
    let ledger = run(plan);
    let broken = judge(plan, &ledger);
    assert!(broken.is_empty(), "{plan:?}\n{}", summary(&broken));
    ledger
}

fn summary(broken: &[String]) -> String {
    const SHOWN: usize = 3;
    let rest = (broken.len() > SHOWN).then(|| format!("and {} more", broken.len() - SHOWN));
    broken.iter().take(SHOWN).cloned().chain(rest).map(|line| format!("  {line}\n")).collect()
}
