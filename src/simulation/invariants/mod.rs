//! Holds a run against the six promises.

mod comparison;
pub mod figures;
mod margin;
mod promises;

use super::history::Ledger;
use super::plan::Plan;

/// Begins each sentence about the first promise.
pub const WORSE_THAN_DIRECT: &str = "worse than direct";

/// One sentence for each time that a promise was broken.
pub fn judge(plan: &Plan, ledger: &Ledger) -> Vec<String> {
    let promises = [
        (WORSE_THAN_DIRECT, comparison::compare(plan, ledger)),
        ("an invented answer", promises::invented_answers(ledger)),
        ("a repeated write", promises::repeated_writes(ledger)),
        ("a lent identity", promises::lent_identities(ledger)),
        ("a trapped node", promises::traps(plan, ledger)),
        ("off the record", promises::unrecorded(ledger)),
    ];
    promises
        .into_iter()
        .flat_map(|(name, found)| found.into_iter().map(move |what| format!("{name}: {what}")))
        .collect()
}
