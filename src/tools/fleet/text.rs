//! The fleet's report for a terminal, and the words that it shares with the page.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use super::list_names;
use super::merge::{FleetIncident, describe_verdict};
use super::report::FleetReport;
use crate::base::terminal::{count, plain, table};
use crate::tools::report::{IncidentKind, date, seconds};

/// More incidents or reasons would scroll the summary off the screen.
const SHOWN: usize = 20;

impl Display for FleetReport {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "{}\n\n{}\n", self.scope(), plain(&self.summary))?;
        for (name, value) in self.figures() {
            writeln!(f, "{name:<17}{value}")?;
        }
        if self.late_nodes > 0 {
            let (header, rows) = self.worst_table();
            writeln!(f, "\n{}", table(&header, rows))?;
        }
        if self.incidents.len() > SHOWN {
            writeln!(f, "\nThe {SHOWN} incidents that touched most nodes follow; --json and --html have the others.")?;
        }
        for (incident, number) in self.largest(SHOWN) {
            writeln!(f, "\nIncident {number}, {}\n  {}", incident.when(), plain(&incident.summary))?;
            for line in incident.evidence() {
                writeln!(f, "  - {}", plain(&line))?;
            }
            writeln!(f, "  {}", incident.advice)?;
        }
        for leader in &self.leaders {
            writeln!(f, "\n{}: {}", plain(&leader.name), plain(&leader.summary))?;
            for incident in &leader.incidents {
                writeln!(f, "  {}  {}", date(incident.start), plain(&incident.summary))?;
                for line in &incident.evidence {
                    writeln!(f, "  - {}", plain(line))?;
                }
            }
        }

        let mut reasons = BTreeMap::<&str, Vec<&str>>::new();
        for node in &self.unanswered {
            reasons.entry(&node.reason).or_default().push(&node.name);
        }
        let mut reasons = Vec::from_iter(reasons);
        reasons.sort_by_key(|(_, names)| Reverse(names.len()));
        for (reason, names) in reasons.iter().take(SHOWN) {
            writeln!(f, "\nNo answer: {}\n  Reason: {}", plain(&list_names(names.iter().copied())), plain(reason))?;
        }
        if reasons.len() > SHOWN {
            writeln!(f, "\n--json and --html list the other nodes that did not answer.")?;
        }
        for note in &self.notes {
            writeln!(f, "\n{}", plain(note))?;
        }
        Ok(())
    }
}

impl FleetReport {
    pub(super) fn scope(&self) -> String {
        let nodes = count(self.nodes.len() as u64, "node");
        self.from.zip(self.to).map_or(nodes.clone(), |(from, to)| format!("{nodes}, {} to {}", date(from), date(to)))
    }

    pub(super) fn figures(&self) -> [(&'static str, String); 4] {
        [
            ("Nodes", format!("{} answered", self.nodes.len())),
            ("Renewals", self.renewals.to_string()),
            ("Failed requests", self.failed_requests.to_string()),
            ("Incidents", (self.incidents.len() + self.omitted_incidents).to_string()),
        ]
    }

    pub(super) fn worst_table(&self) -> (Vec<&'static str>, Vec<Vec<String>>) {
        let rows = self.worst_nodes.iter().map(|node| vec![node.name.clone(), seconds(node.gap_seconds)]);
        (vec!["Nodes that suffered most", "Longest gap"], rows.collect())
    }

    /// The `most` incidents that touched most nodes, oldest first, with their numbers.
    pub(super) fn largest(&self, most: usize) -> Vec<(&FleetIncident, usize)> {
        let mut numbered: Vec<_> = self.incidents.iter().zip(1..).collect();
        numbered.sort_by_key(|(incident, number)| Reverse((incident.nodes, *number)));
        numbered.truncate(most);
        numbered.sort_by_key(|(_, number)| *number);
        numbered
    }
}

impl FleetIncident {
    pub(super) fn when(&self) -> String {
        // The summary says how long the server failed.
        if self.is_about_one_server() {
            return date(self.start);
        }
        let lasted = seconds(self.end.duration_since(self.start).as_secs_f64());
        format!("{}, for {lasted}{}", date(self.start), if self.ongoing { " so far" } else { "" })
    }

    pub(super) fn evidence(&self) -> Vec<String> {
        let nodes = |number: usize| count(number as u64, "node");
        let servers = self.servers.iter().filter(|_| !self.is_about_one_server());
        let servers = servers.map(|server| format!("For {}, {}.", nodes(server.nodes), server.describe()));
        let others = self.verdicts.iter().filter(|(verdict, _)| **verdict != self.verdict);
        let others =
            others.map(|(verdict, number)| format!("{}, as {} saw it.", describe_verdict(*verdict), nodes(*number)));
        let worst = self.worst_nodes.iter().map(|node| format!("{} on {}", seconds(node.gap_seconds), node.name));
        let worst = Some(worst.collect::<Vec<_>>().join(", ")).filter(|list| !list.is_empty());
        let late = if self.late_nodes == 0 { "none".into() } else { self.late_nodes.to_string() };
        let cost =
            worst.map(|list| format!("Nodes that are known to have renewed late: {late}. The longest gaps: {list}."));
        servers.chain(others).chain(cost).collect()
    }

    fn is_about_one_server(&self) -> bool {
        matches!(self.verdict, IncidentKind::BackendFailed | IncidentKind::BackendDrained) && self.servers.len() == 1
    }
}
