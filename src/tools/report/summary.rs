//! The report's verdict and its headline.

use super::format::seconds;
use super::incident::IncidentKind;
use super::model::{OverallVerdict, Report};

/// What the analysis found besides the figures in the report.
pub struct Findings {
    pub is_node: bool,
    pub late: bool,
    /// The longest late interval that began with no recorded renewal.
    pub longest_wait: f64,
}

pub fn of(report: &Report, Findings { is_node, late, longest_wait }: Findings) -> (OverallVerdict, String) {
    let client = if is_node { "kubelet" } else { "client" };
    let is_partial = report.unobserved_seconds > 0.0;
    let longest = match report.longest_gaps.first().map(|gap| gap.seconds) {
        gap if longest_wait > gap.unwrap_or_default() => {
            format!(" The longest gap was at least {}.", seconds(longest_wait))
        }
        Some(gap) if is_partial => format!(" The longest gap on record was {}.", seconds(gap)),
        Some(gap) => format!(" The longest gap was {}.", seconds(gap)),
        None => String::new(),
    };
    let elsewhere = [(report.relayed_seconds, "was relayed"), (report.direct_seconds, "connected directly")];
    let elsewhere = elsewhere.iter().filter(|(time, _)| *time > 0.0);
    let elsewhere: String =
        elsewhere.map(|(time, how)| format!(" For {} the {client} {how}.", seconds(*time))).collect();
    let lacks_records = report.incidents.iter().any(|incident| incident.verdict == IncidentKind::RecordsMissing);
    let unobserved = match (is_partial, lacks_records) {
        (true, true) => {
            format!(" For {} records are missing, or nobody saw the Lease.", seconds(report.unobserved_seconds))
        }
        (false, true) => " Some records are missing.".into(),
        (true, false) => {
            format!(" For {} nobody saw whether the Lease was renewed.", seconds(report.unobserved_seconds))
        }
        (false, false) => String::new(),
    };
    let details = format!("{unobserved}{longest}{elsewhere}");
    match (report.renewals + report.observed_renewals, late) {
        (0, _) if report.from.is_none() => {
            (OverallVerdict::NoRenewals, "The journal has no record of this time.".into())
        }
        (0, _) if !unobserved.is_empty() => {
            (OverallVerdict::NoRenewals, format!("No renewal is on record.{unobserved}{elsewhere}"))
        }
        (0, _) => (
            OverallVerdict::NoRenewals,
            format!("The {client} made no renewal through the proxy in this time.{elsewhere}"),
        ),
        (_, true) => (OverallVerdict::RenewalsLate, format!("Renewals were late.{details}")),
        (_, false) if !unobserved.is_empty() => {
            (OverallVerdict::RenewalsUnknown, format!("Whether every renewal was on time is not known.{details}"))
        }
        (_, false) => {
            let symptom = if is_node { "the node turned NotReady" } else { "it lost its lead" };
            let suspect = if is_node { "the controller manager" } else { "the client's own log" };
            (OverallVerdict::RenewalsFine, format!("Renewals were fine.{details} If {symptom}, look at {suspect}."))
        }
    }
}
