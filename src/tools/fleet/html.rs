//! The fleet's report as a page.

use maud::html;

use super::charts::FleetCharts;
use super::report::FleetReport;
use crate::tools::report::date;
use crate::tools::report::draw::{self, page};

impl FleetReport {
    pub fn html(&self) -> String {
        let body = html! {
            (draw::figures(self.figures()))
            @if let Some(charts) = FleetCharts::of(self) {
                h2 { "API servers, as the nodes saw them" }
                (charts.servers())
                h2 { "Nodes, those that suffered most first" }
                (charts.nodes())
            }
            h2 { "Incidents" }
            @if self.incidents.is_empty() { p { "None." } }
            @for (incident, number) in self.incidents.iter().zip(1..) {
                article id={ "incident-" (number) } {
                    h3 { span.number { (number) } (incident.summary) }
                    time datetime=(incident.start) { (incident.when()) }
                    ul { @for line in incident.evidence() { li { (line) } } }
                    p.advice { (incident.advice) }
                }
            }
            @if !self.leaders.is_empty() { h2 { "Controllers and operators" } }
            @for leader in &self.leaders {
                article {
                    h3 { (leader.name) }
                    p { (leader.summary) }
                    @for incident in &leader.incidents {
                        p { time datetime=(incident.start) { (date(incident.start)) } " " b { (incident.summary) } }
                        ul { @for line in &incident.evidence { li { (line) } } }
                        p.advice { (incident.advice) }
                    }
                }
            }
            @if self.late_nodes > 0 {
                h2 { "Time between renewals" }
                (draw::table(self.worst_table()))
            }
            @if !self.unanswered.is_empty() {
                h2 { "Journals that could not be read" }
                ul { @for node in &self.unanswered { li { b { (node.name) } ": " (node.reason) } } }
            }
        };
        let is_known = self.late_nodes > 0 || (!self.worst_nodes.is_empty() && self.unobserved_nodes == 0);
        let good = is_known.then_some(self.late_nodes == 0);
        page("leasegate fleet report", &self.scope(), (&self.summary, good), body, &self.notes)
    }
}
