//! Holds a run against the promises that one node can keep.

pub mod comparison;
pub mod figures;
pub mod margin;
mod promises;

use super::history::History;
use super::scenario::Scenario;

/// Begins each sentence about the first promise.
pub const WORSE_THAN_DIRECT: &str = "worse than direct";

/// One sentence for each time that a promise was broken.
pub fn violations(scenario: &Scenario, history: &History) -> Vec<String> {
    let promises = [
        (
            WORSE_THAN_DIRECT,
            comparison::compare(scenario, history).into_iter().map(|shortfall| shortfall.text).collect(),
        ),
        ("an invented answer", promises::invented_answers(history)),
        ("a repeated write", promises::repeated_writes(history)),
        ("a lent identity", promises::lent_identities(history)),
        ("a trapped node", promises::traps(scenario, history)),
        ("off the record", promises::unrecorded(history)),
    ];
    promises
        .into_iter()
        .flat_map(|(name, found)| found.into_iter().map(move |what| format!("{name}: {what}")))
        .collect()
}
