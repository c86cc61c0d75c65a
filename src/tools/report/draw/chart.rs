//! Durations on a log scale, with lanes below and numbered marks above, as inline SVG.

use std::collections::BTreeSet;
use std::fmt::Write;

use jiff::Timestamp;
use maud::{Markup, Render, html};

use super::axes::{Axes, BOTTOM, RIGHT, TOP, WIDTH};
use super::strip::{Cell, Strip};
use crate::telemetry::record::BackendState;

const MAX_LANES: usize = 24;
const LANE: f64 = 22.0;
const LANES_TOP: f64 = BOTTOM + 30.0;
const MAX_NAME_CHARS: usize = 30;

#[derive(Default)]
pub struct Chart {
    pub end: Timestamp,
    pub seconds: f64,
    pub series: Vec<ChartSeries>,
    pub lanes: Vec<ChartLane>,
    pub marks: Vec<Mark>,
}

pub struct ChartSeries {
    pub name: &'static str,
    pub tone: Tone,
    pub strip: Strip<Column>,
}

#[derive(Clone, Copy)]
pub enum Tone {
    Direct,
    Proxied,
}

pub struct ChartLane {
    pub name: String,
    pub strip: Strip<ChartState>,
    /// When there are too many lanes, those seen last are drawn.
    pub last_seen: f64,
}

/// Points at the element with the id `incident-{number}`.
pub struct Mark {
    pub from: f64,
    pub to: f64,
    pub number: usize,
    pub title: String,
}

/// The durations of one slice of time. A maximum of zero means that there was none of that kind.
#[derive(Clone, Copy, Default)]
pub struct Column {
    count: f64,
    log_sum: f64,
    slowest: f64,
    slowest_hedged: f64,
    slowest_failure: f64,
}

impl Column {
    pub fn sample(seconds: f64, hedged: bool) -> Self {
        let slowest = seconds.max(1e-6);
        let slowest_hedged = if hedged { slowest } else { 0.0 };
        Self { count: 1.0, log_sum: slowest.ln(), slowest, slowest_hedged, slowest_failure: 0.0 }
    }

    pub fn failure(seconds: f64) -> Self {
        Self { slowest_failure: seconds.max(1e-6), ..Self::default() }
    }

    fn typical(self) -> f64 {
        if self.count > 0.0 { (self.log_sum / self.count).exp() } else { 0.0 }
    }
}

impl Cell for Column {
    fn merge(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            log_sum: self.log_sum + other.log_sum,
            slowest: self.slowest.max(other.slowest),
            slowest_hedged: self.slowest_hedged.max(other.slowest_hedged),
            slowest_failure: self.slowest_failure.max(other.slowest_failure),
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct ChartState {
    pub state: Option<BackendState>,
    pub active: bool,
}

impl Cell for ChartState {
    fn merge(self, other: Self) -> Self {
        Self { state: self.state.max(other.state), active: self.active || other.active }
    }
}

impl Render for Chart {
    fn render(&self) -> Markup {
        let mut lanes: Vec<_> = self.lanes.iter().collect();
        lanes.sort_by(|a, b| b.last_seen.total_cmp(&a.last_seen));
        lanes.truncate(MAX_LANES);
        lanes.sort_by_key(|lane| &lane.name);
        let axes = self.axes(&lanes);
        let sparse = self.columns().filter(|column| column.count > 0.0).count() < 200;
        let height = LANES_TOP + LANE * lanes.len() as f64;
        html! {
            figure {
                div.scroll {
                    svg viewBox={ "0 0 " (WIDTH) " " (height) } role="img" aria-label="Durations over time, on a log scale" {
                        (grid(&axes))
                        (marks(&axes, &self.marks))
                        @for series in &self.series { (series.draw(&axes, sparse)) }
                        @for (row, lane) in lanes.iter().enumerate() { (lane.draw(&axes, LANES_TOP + LANE * row as f64)) }
                    }
                }
                (self.legend(&lanes))
            }
        }
    }
}

impl Chart {
    fn columns(&self) -> impl Iterator<Item = Column> {
        self.series.iter().flat_map(|series| series.strip.cells().map(|(_, _, column)| column))
    }

    fn axes(&self, lanes: &[&ChartLane]) -> Axes {
        let values = self.columns().flat_map(|c| [c.typical(), c.slowest, c.slowest_failure]).filter(|v| *v > 0.0);
        let (low, high) = values.fold((1.0, 1.0), |(low, high): (f64, f64), value| (low.min(value), high.max(value)));
        let decades = ((low.log10().floor() as i32).clamp(-4, 0), (high.log10().ceil() as i32).clamp(1, 5));
        let longest = lanes.iter().map(|lane| lane.name.chars().count().min(MAX_NAME_CHARS + 1)).max().unwrap_or(0);
        Axes { left: 16.0 + 7.3 * longest.max(8) as f64, seconds: self.seconds.max(1.0), end: self.end, decades }
    }

    fn legend(&self, lanes: &[&ChartLane]) -> Markup {
        let all = self.columns().fold(Column::default(), Column::merge);
        let states: BTreeSet<_> = lanes.iter().flat_map(|lane| lane.strip.cells()).filter_map(|c| c.2.state).collect();
        html! {
            figcaption {
                @for series in &self.series { span class=(series.tone.class()) { i.dot {} (series.name) } }
                @if self.columns().any(|column| column.count > 1.0) { span { i.stem {} "typical to slowest" } }
                @if all.slowest_hedged > 0.0 { span { i.ring {} "hedged" } }
                @if all.slowest_failure > 0.0 { span { b.cross { "×" } "failed" } }
                @for state in &states { span { i class={ "swatch " (state.name()) } {} (state.name()) } }
                @if !states.is_empty() { span { i.bar {} "in use" } }
                @if self.lanes.len() > lanes.len() { span { (self.lanes.len() - lanes.len()) " older backends not drawn" } }
                span { "Times are UTC." }
            }
        }
    }
}

fn grid(axes: &Axes) -> Markup {
    html! {
        @for (y, label) in axes.duration_ticks() {
            line.grid x1=(axes.left) x2=(RIGHT) y1=(y) y2=(y) {}
            text.duration x=(axes.left - 8.0) y=(y + 4.0) text-anchor="end" { (label) }
        }
        @for (x, label) in axes.time_ticks() {
            line.grid x1=(x) x2=(x) y1=(TOP) y2=(BOTTOM + 4.0) {}
            text x=(x) y=(BOTTOM + 19.0) text-anchor="middle" { (label) }
        }
    }
}

fn marks(axes: &Axes, marks: &[Mark]) -> Markup {
    let mut free_from = 0.0;
    html! {
        @for mark in marks {
            @let (x, width) = axes.extent(mark.from, mark.to, 3.0);
            @let label = mark.number.to_string();
            @let half = 6.0 + 3.7 * label.len() as f64;
            @let middle = (x + 1.5).min(WIDTH - half);
            // A number that would cover the one before it is left to the tooltip.
            @let fits = middle - half >= free_from;
            @let () = if fits { free_from = middle + half + 2.0 };
            a.mark href={ "#incident-" (mark.number) } {
                title { (mark.number) ". " (mark.title) }
                rect.band x=(x) y=(TOP) width=(width) height=(BOTTOM - TOP) {}
                @if fits {
                    rect.badge x=(middle - half) y=(TOP - 24.0) width=(half * 2.0) height="19" rx="9.5" {}
                    text x=(middle) y=(TOP - 10.0) text-anchor="middle" { (label) }
                }
            }
        }
    }
}

impl ChartSeries {
    fn draw(&self, axes: &Axes, sparse: bool) -> Markup {
        let [mut dots, mut stems, mut rings, mut crosses] = [const { String::new() }; 4];
        for (from, to, column) in self.strip.cells() {
            let x = axes.x(from.midpoint(to));
            // Writing to a `String` cannot fail.
            if column.count > 0.0 {
                let _ = write!(dots, "M{x} {}h0", axes.y(column.typical()));
            }
            if column.count > 1.0 {
                let _ = write!(stems, "M{x} {}V{}", axes.y(column.typical()), axes.y(column.slowest));
            }
            if column.slowest_hedged > 0.0 {
                let _ = write!(rings, "M{x} {}m-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0", axes.y(column.slowest_hedged));
            }
            if column.slowest_failure > 0.0 {
                let _ = write!(crosses, "M{x} {}m-4-4l8 8m0-8l-8 8", axes.y(column.slowest_failure));
            }
        }
        html! {
            g class=(self.tone.class()) {
                path.stems d=(stems) {}
                path.dots.sparse[sparse] d=(dots) {}
                path.rings d=(rings) {}
                path.crosses d=(crosses) {}
            }
        }
    }
}

impl Tone {
    fn class(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Proxied => "proxied",
        }
    }
}

impl ChartLane {
    fn draw(&self, axes: &Axes, top: f64) -> Markup {
        // The end of an IPv6 address is what tells it from its neighbours.
        let excess = self.name.chars().count().saturating_sub(MAX_NAME_CHARS);
        let name: String = (excess > 0).then_some('…').into_iter().chain(self.name.chars().skip(excess)).collect();
        let mut states = self.strip.runs(|current| current.state);
        states.sort_by_key(|(_, _, state)| *state);
        html! {
            g.lane {
                text x=(axes.left - 8.0) y=(top + 12.0) text-anchor="end" { (name) }
                @for (from, to, state) in states {
                    @let (x, width) = axes.extent(from, to, if state == BackendState::Failed { 3.0 } else { 1.0 });
                    rect class=(state.name()) x=(x) y=(top) width=(width) height="16" {
                        title { (self.name) ": " (state.name()) }
                    }
                }
                @for (from, to, ()) in self.strip.runs(|current| current.active.then_some(())) {
                    @let (x, width) = axes.extent(from, to, 1.0);
                    rect.active x=(x) y=(top + 6.0) width=(width) height="4" {}
                }
            }
        }
    }
}
