//! `status --fleet`: how much of the cluster is protected.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use serde::Serialize;

use super::inventory::{Inventory, InventoryNode};
use super::list_names;
use crate::base::terminal::{count, plain, table};
use crate::node::installer::turns::RolloutStop;
use crate::telemetry::standing::Protection;
use crate::tools::drain::notices::Notices;

/// Limits the lists of reasons, versions and servers, since every node could report a different one.
const MAX_ROWS: usize = 20;

/// The JSON of `leasegate status --fleet --json`.
#[derive(Serialize)]
pub struct Coverage {
    version: u32,
    workers: usize,
    protected_workers: usize,
    /// `states`, `versions` and `api_servers` count all nodes, not only workers.
    states: BTreeMap<Protection, usize>,
    versions: BTreeMap<String, usize>,
    api_servers: BTreeMap<String, usize>,
    /// The pods that have a sidecar, by its image.
    sidecars: BTreeMap<String, usize>,
    stopped_rollouts: Vec<RolloutStop>,
    problems: Vec<String>,
    #[serde(flatten)]
    notices: Notices,
    notes: Vec<String>,
    nodes: Vec<InventoryNode>,
}

fn count_by_key<K: Ord>(keys: impl Iterator<Item = K>) -> BTreeMap<K, usize> {
    let mut counts = BTreeMap::new();
    for key in keys {
        *counts.entry(key).or_default() += 1;
    }
    counts
}

impl Coverage {
    pub fn of(Inventory { nodes, sidecars, stopped_rollouts, problems, notices, notes }: Inventory) -> Self {
        let workers = nodes.iter().filter(|node| node.worker);
        Self {
            version: 1,
            workers: workers.clone().count(),
            protected_workers: workers.filter(|node| node.state == Protection::Protected).count(),
            states: count_by_key(nodes.iter().map(|node| node.state)),
            versions: count_by_key(nodes.iter().filter_map(|node| node.version.clone())),
            api_servers: count_by_key(nodes.iter().filter_map(|node| node.api_server.clone())),
            sidecars: count_by_key(sidecars.into_iter().map(|sidecar| sidecar.image)),
            stopped_rollouts,
            problems,
            notices,
            notes,
            nodes,
        }
    }

    pub fn has_problems(&self) -> bool {
        !self.stopped_rollouts.is_empty() || !self.problems.is_empty()
    }

    pub fn worst(&self) -> Protection {
        self.expected().map(|node| node.state).max().unwrap_or(Protection::Absent)
    }

    /// The nodes that should be protected: workers, and any other node on which leasegate is installed.
    fn expected(&self) -> impl Iterator<Item = &InventoryNode> {
        self.nodes.iter().filter(|node| node.worker || node.state != Protection::Absent)
    }
}

impl Display for Coverage {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let verb = if self.protected_workers == 1 { "is" } else { "are" };
        write!(f, "{} of {} {verb} protected.", self.protected_workers, count(self.workers as u64, "Linux worker"))?;
        let others = self.nodes.iter().filter(|node| !node.worker);
        if self.nodes.len() > self.workers {
            let protected = others.clone().filter(|node| node.state == Protection::Protected).count();
            write!(f, " Control-plane and other nodes: {protected} of {}.", others.count())?;
        }
        if !self.sidecars.is_empty() {
            write!(f, " Sidecars: {}.", self.sidecars.values().sum::<usize>())?;
        }
        writeln!(f)?;
        for problem in &self.problems {
            writeln!(f, "\n{}", plain(problem))?;
        }
        for stop in &self.stopped_rollouts {
            writeln!(f, "\n{}", stop.lines().join("\n  "))?;
        }
        for (heading, counts) in [
            (["VERSION", "NODES"], &self.versions),
            (["SIDECAR", "PODS"], &self.sidecars),
            (["API SERVER IN USE", "NODES"], &self.api_servers),
        ] {
            let mut rows: Vec<_> = counts.iter().collect();
            rows.sort_by_key(|(_, nodes)| std::cmp::Reverse(**nodes));
            let rows = rows.into_iter().take(MAX_ROWS).map(|(key, nodes)| [key.clone(), nodes.to_string()]);
            if !counts.is_empty() {
                writeln!(f, "\n{}", table(&heading, rows))?;
            }
        }
        if let Some(notices) = self.notices.table() {
            writeln!(f, "\n{notices}")?;
        }

        let mut groups = BTreeMap::<_, Vec<&str>>::new();
        for node in self.expected().filter(|node| node.state != Protection::Protected) {
            groups.entry((node.state, node.reason.as_deref())).or_default().push(&node.name);
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|(_, names)| std::cmp::Reverse(names.len()));
        for ((state, reason), names) in groups.iter().take(MAX_ROWS) {
            writeln!(f, "\n{}: {}", state.label(), plain(&list_names(names.iter().copied())))?;
            if let Some(reason) = reason {
                writeln!(f, "  Reason: {}", plain(reason))?;
            }
        }
        if [groups.len(), self.versions.len(), self.api_servers.len()].into_iter().any(|rows| rows > MAX_ROWS) {
            writeln!(f, "\nOnly the {MAX_ROWS} most common of each are shown; --json has every node.")?;
        }
        for note in &self.notes {
            writeln!(f, "\n{}", plain(note))?;
        }
        Ok(())
    }
}
