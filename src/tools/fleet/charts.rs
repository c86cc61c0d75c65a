//! A timeline of servers and a heat map of nodes, as inline SVG of a size that does not grow with the fleet.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use maud::{Markup, html};

use super::merge::LATE_GAP;
use super::node_report::{NodeIncident, NodeReport, unix_seconds};
use super::report::FleetReport;
use super::truncate;
use crate::tools::report::IncidentKind;
use crate::tools::report::draw::axes::{Axes, WIDTH};

const COLUMNS: usize = 240;
const SERVERS: usize = 24;
/// This many nodes get a row each. The rest share `BANDS` rows.
const SINGLE_NODES: usize = 20;
const BANDS: usize = 10;
const MARKS: usize = 20;
const MAX_NAME_CHARS: usize = 26;
const TOP: f64 = 26.0;
const ROW: f64 = 18.0;
/// The shortest grace that a node controller gives by default.
const NODE_GRACE_PERIOD: f32 = 40.0;

/// A cell shows the worst that it covers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Heat {
    NoRecord,
    Fine,
    Unprotected,
    Touched,
    Late,
    Lost,
}

type HeatRow = [Heat; COLUMNS];

const SERVER_LEGEND: [(Heat, &str); 4] = [
    (Heat::Fine, "no node saw it fail"),
    (Heat::Unprotected, "drained, and then stopped"),
    (Heat::Late, "failed for under a tenth of the nodes"),
    (Heat::Lost, "failed for more"),
];
const NODE_LEGEND: [(Heat, &str); 6] = [
    (Heat::Fine, "fine"),
    (Heat::Touched, "an incident, and renewed in time"),
    (Heat::Late, "a gap over 12 s"),
    (Heat::Lost, "a gap over 40 s"),
    (Heat::Unprotected, "relayed or direct"),
    (Heat::NoRecord, "no record"),
];

impl Heat {
    fn of(incident: &NodeIncident) -> Self {
        match incident.verdict {
            _ if incident.gap > NODE_GRACE_PERIOD => Self::Lost,
            _ if incident.gap > LATE_GAP => Self::Late,
            IncidentKind::Relayed | IncidentKind::Direct => Self::Unprotected,
            IncidentKind::BackendDrained => Self::Fine,
            _ => Self::Touched,
        }
    }

    /// The style sheet's colours are named after the states of a backend.
    fn class(self) -> &'static str {
        match self {
            Self::NoRecord => "unverified",
            Self::Fine => "healthy",
            Self::Unprotected => "draining",
            Self::Touched => "recovering",
            Self::Late => "overtaken",
            Self::Lost => "failed",
        }
    }
}

pub struct FleetCharts<'a> {
    report: &'a FleetReport,
    axes: Axes,
    from: f64,
}

impl<'a> FleetCharts<'a> {
    pub fn of(report: &'a FleetReport) -> Option<Self> {
        let end = report.to?;
        let seconds = (unix_seconds(end) - unix_seconds(report.from?)).max(1.0);
        let axes = Axes { left: 16.0 + 7.3 * MAX_NAME_CHARS as f64, seconds, end, decades: (0, 1) };
        Some(Self { report, axes, from: unix_seconds(end) - seconds })
    }

    pub fn servers(&self) -> Markup {
        let mut known = BTreeMap::<&str, (usize, Vec<&NodeIncident>)>::new();
        for node in &self.report.nodes {
            for server in &node.servers {
                known.entry(server).or_default().0 += 1;
            }
            for (server, incident) in
                node.incidents.iter().filter_map(|incident| Some((node.server_of(incident)?, incident)))
            {
                known.entry(server).or_default().1.push(incident);
            }
        }
        let mut known = Vec::from_iter(known);
        known.sort_by_key(|(_, (nodes, failures))| Reverse(nodes + failures.len()));
        known.truncate(SERVERS);
        known.sort_by_key(|(server, _)| *server);
        let rows = known.into_iter().map(|(server, (_, failures))| {
            let mut counts = [(0, false); COLUMNS];
            for failure in failures {
                let is_planned = failure.verdict == IncidentKind::BackendDrained;
                for (count, drained) in
                    &mut counts[self.columns(failure.start, failure.start + f64::from(failure.down))]
                {
                    *count += usize::from(!is_planned);
                    *drained |= is_planned;
                }
            }
            let heat = |(count, drained): (usize, bool)| match count {
                0 if drained => Heat::Unprotected,
                0 => Heat::Fine,
                few if few * 10 < self.report.nodes.len() => Heat::Late,
                _ => Heat::Lost,
            };
            (server.to_owned(), counts.map(heat))
        });
        self.draw("A timeline of the API servers", rows.collect(), &SERVER_LEGEND)
    }

    pub fn nodes(&self) -> Markup {
        let mut nodes: Vec<_> = self.report.nodes.iter().collect();
        nodes.sort_by(|a, b| b.longest_gap.total_cmp(&a.longest_gap));
        let (single, rest) = nodes.split_at(nodes.len().min(SINGLE_NODES));
        let bands = single.chunks(1).chain(rest.chunks(rest.len().div_ceil(BANDS).max(1)));
        let row = |band: &[&NodeReport]| {
            let name = if let [node] = band { node.node.clone() } else { format!("worst of the next {}", band.len()) };
            let mut row = [Heat::NoRecord; COLUMNS];
            let mut paint = |from, to, heat: Heat| {
                for cell in &mut row[self.columns(from, to)] {
                    *cell = heat.max(*cell);
                }
            };
            for node in band {
                if let Some((from, to)) = node.span {
                    paint(from, to, Heat::Fine);
                }
                for incident in &node.incidents {
                    paint(incident.start, incident.end(), Heat::of(incident));
                }
            }
            (name, row)
        };
        self.draw("A heat map of the nodes", bands.map(row).collect(), &NODE_LEGEND)
    }

    fn columns(&self, from: f64, to: f64) -> RangeInclusive<usize> {
        let column = |at: f64| (((at - self.from) / self.axes.seconds * COLUMNS as f64) as usize).min(COLUMNS - 1);
        column(from)..=column(to.max(from))
    }

    fn draw(&self, label: &str, rows: Vec<(String, HeatRow)>, legend: &[(Heat, &str)]) -> Markup {
        let axes = &self.axes;
        let bottom = TOP + ROW * rows.len() as f64;
        html! {
            figure {
                div.scroll {
                    svg viewBox={ "0 0 " (WIDTH) " " (bottom + 20.0) } role="img" aria-label=(label) {
                        @for (x, time) in axes.time_ticks() {
                            line.grid x1=(x) x2=(x) y1=(TOP) y2=(bottom + 4.0) {}
                            text x=(x) y=(bottom + 16.0) text-anchor="middle" { (time) }
                        }
                        @for (index, (name, row)) in rows.iter().enumerate() { (self.row(name, row, TOP + ROW * index as f64)) }
                        @for (incident, number) in self.report.largest(MARKS) {
                            @let x = axes.x(unix_seconds(incident.start) - self.from);
                            a.mark href={ "#incident-" (number) } {
                                title { (incident.summary) }
                                circle.badge cx=(x) cy="12" r="10" {}
                                text x=(x) y="16" text-anchor="middle" { (number) }
                            }
                        }
                    }
                }
                figcaption { @for (heat, meaning) in legend { span { i.swatch.(heat.class()) {} (meaning) } } }
            }
        }
    }

    fn row(&self, name: &str, row: &HeatRow, y: f64) -> Markup {
        let at = |column: usize| self.axes.seconds * column as f64 / COLUMNS as f64;
        let runs = row.chunk_by(PartialEq::eq).scan(0, |column, run| {
            let first = std::mem::replace(column, *column + run.len());
            Some((self.axes.extent(at(first), at(*column), 1.0), run.first()?.class()))
        });
        html! {
            g.lane {
                title { (name) }
                text x=(self.axes.left - 8.0) y=(y + 12.0) text-anchor="end" { (truncate(name, MAX_NAME_CHARS)) }
                @for ((x, width), class) in runs { rect.(class) x=(x) y=(y) width=(width) height=(ROW - 2.0) {} }
            }
        }
    }
}
