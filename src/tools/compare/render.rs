//! A comparison as a table and as a page.

use std::fmt::{self, Display, Formatter};

use maud::html;

use super::comparison::Comparison;
use super::side::Mode;
use super::tally::Summary;
use super::verdict::Winner;
use crate::base::terminal::{plain, table};
use crate::tools::report::draw::{self, page};
use crate::tools::report::latency::Percentiles;
use crate::tools::report::{date, seconds};

impl Display for Comparison {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let (header, rows) = self.table();
        writeln!(f, "{}, for {}\n\n{}\n", plain(&self.scope), seconds(self.duration_seconds), table(&header, rows))?;
        for line in self.difference().iter().chain(&self.notes) {
            writeln!(f, "{}", plain(line))?;
        }
        writeln!(f, "{}", self.summary)
    }
}

impl Comparison {
    pub fn html(&self) -> String {
        self.page("leasegate compare")
    }

    pub fn page(&self, title: &str) -> String {
        let body = html! {
            h2 { @if self.mode == Mode::Node { "Latency of lease calls" } @else { "Time between renewals" } }
            (self.chart)
            h2 { "Side by side" }
            (draw::table(self.table()))
            @if let Some(difference) = self.difference() { p { (difference) } }
        };
        let good = match self.verdict {
            Winner::ProxiedBetter => Some(true),
            Winner::ProxiedWorse => Some(false),
            Winner::NoDifference | Winner::TooFewSamples => None,
        };
        let scope = format!("{}, for {} from {}", self.scope, seconds(self.duration_seconds), date(self.start));
        page(title, &scope, (&self.summary, good), body, &self.notes)
    }

    fn table(&self) -> (Vec<&'static str>, Vec<Vec<String>>) {
        let row =
            |name: &str, cell: &dyn Fn(&Summary) -> String| vec![name.into(), cell(&self.direct), cell(&self.proxied)];
        let fleet = self.mode == Mode::Fleet;
        let (failures, sample) = if fleet { ("Missed renewals", "Interval") } else { ("Failures", "Latency") };
        let mut rows = Vec::from_iter(fleet.then(|| row("Nodes", &|side| side.nodes.to_string())));
        rows.push(row("Samples", &|side| side.samples.to_string()));
        rows.push(row(failures, &|side| side.failures.to_string()));
        for (index, heading) in Percentiles::HEADINGS.into_iter().enumerate() {
            rows.push(row(&format!("{sample}, {heading}"), &|side| {
                Percentiles::cells(side.percentiles)[index].clone()
            }));
        }
        rows.push(row("Worst gap", &|side| seconds(side.worst_gap_seconds)));
        rows.extend(fleet.then(|| row("Worst node", &|side| side.worst_node.clone().unwrap_or("-".into()))));
        rows.push(row(&format!("Gaps past {}", seconds(self.grace_seconds)), &|side| side.gaps_past_grace.to_string()));
        (vec!["", "direct", "proxied"], rows)
    }

    fn difference(&self) -> Option<String> {
        let difference = self.difference.as_ref()?;
        let [estimate, low, high] =
            [difference.estimate_ms, difference.low_ms, difference.high_ms].map(|ms| match ms.abs() {
                ..1000.0 => format!("{ms:+.2} ms"),
                _ => format!("{:+.1} s", ms / 1e3),
            });
        Some(format!("Proxied less direct, {}: {estimate} (95 % CI {low} to {high}).", difference.measure))
    }
}
