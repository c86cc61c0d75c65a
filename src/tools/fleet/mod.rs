//! `status --fleet` and `report --fleet`: a whole cluster, seen with an administrator's kubeconfig.
//!
//! [`inventory`] reads each Node's condition, and [`coverage`] sums those up for `status --fleet`. For
//! `report --fleet`, [`collect`] fetches each node's report, [`node_report`] keeps what matters of it, and [`merge`]
//! makes one incident of what many nodes saw. Whatever a node says is outside input.

mod charts;
pub mod collect;
pub mod coverage;
mod html;
pub mod inventory;
mod leader_report;
mod merge;
mod node_report;
pub mod node_status;
pub mod report;
mod text;

/// Lists the first few names, as in `a, b, c and 4 more`.
pub fn list_names<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    const SHOWN: usize = 8;
    let mut names = names.into_iter();
    let shown = names.by_ref().take(SHOWN).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

fn truncate(text: &str, longest: usize) -> String {
    text.chars().take(longest).collect()
}
