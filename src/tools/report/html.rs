//! The report as a page.

use maud::html;

use super::draw::{self, page};
use super::format::date;
use super::model::{OverallVerdict, Report};
use super::text::AUDIT_ADVICE;

impl Report {
    pub fn html(&self) -> String {
        let body = html! {
            (draw::figures(self.figures()))
            h2 { "Latency of lease requests, and the state of each backend" }
            (self.chart)
            h2 { "Incidents" }
            @if self.incidents.is_empty() { p { "None." } }
            @for (incident, number) in self.incidents.iter().zip(1..) {
                article id={ "incident-" (number) } {
                    h3 { span.number { (number) } (incident.summary) }
                    time datetime=(incident.start) { (date(incident.start)) }
                    ul { @for line in &incident.evidence { li { (line) } } }
                    p.advice { (incident.advice) }
                }
            }
            h2 { "Backends" }
            (draw::table(self.backend_table()))
            @if !self.longest_gaps.is_empty() {
                h2 { "Time between renewals" }
                (draw::table(self.gap_table()))
            }
            @if !self.slow_requests.is_empty() {
                h2 { "Slow requests" }
                (draw::table(self.slow_table()))
                p { (AUDIT_ADVICE) }
            }
        };
        let good = match self.verdict {
            OverallVerdict::RenewalsFine => Some(true),
            OverallVerdict::RenewalsLate => Some(false),
            OverallVerdict::NoRenewals | OverallVerdict::RenewalsUnknown => None,
        };
        page("leasegate report", &self.scope(), (&self.summary, good), body, &self.notes)
    }
}
