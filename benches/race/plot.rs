//! Two panels of bars on a log scale: renewal delay and watch silence, by fault and contender.

use crate::contender::Kind;
use crate::faults;
use crate::rounds::{DELAY, Measure, Rounds, SILENCE};

const COLOURS: [&str; 6] = ["#0072b2", "#555555", "#009e73", "#cc79a7", "#e69f00", "#d55e00"];
const TOP: f64 = 78.0;
const BAR: f64 = 11.0;
const GROUP: f64 = 6.0 * BAR + 14.0;
/// The width of a factor of ten. The scale begins at 10 ms.
const DECADE: f64 = 95.0;

pub fn draw() -> Option<String> {
    let races = faults::scenarios().map(|scenario| Some((faults::name(scenario), Rounds::of(scenario)?)));
    let races: Vec<_> = races.collect::<Option<_>>()?;
    let height = TOP + GROUP * races.len() as f64 + 20.0;
    let mut parts = vec![
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 {height}" font-family="sans-serif" font-size="12" fill="#222">"##
        ),
        "<title>Renewal delay and watch silence under each fault; shorter is better</title>".to_owned(),
        format!(r#"<rect width="900" height="{height}" fill="white"/>"#),
    ];
    let mut x = 60;
    for (kind, colour) in Kind::ALL.iter().zip(COLOURS) {
        parts.push(format!(r#"<rect x="{x}" y="14" width="11" height="11" fill="{colour}"/>"#));
        parts.push(format!(r#"<text x="{}" y="24">{}</text>"#, x + 16, kind.label()));
        x += 40 + 7 * kind.label().len();
    }
    for (row, (name, _)) in races.iter().enumerate() {
        let y = TOP + GROUP * row as f64 + 3.3 * BAR;
        parts.push(format!(r#"<text x="112" y="{y:.0}" text-anchor="end">{name}</text>"#));
    }
    parts.extend(panel(&races, 120.0, height, "Worst delay to a renewal, in seconds", DELAY));
    parts.extend(panel(&races, 520.0, height, "Longest silence of a watch, in seconds", SILENCE));
    Some(parts.join("\n") + "\n</svg>\n")
}

fn panel(races: &[(String, Rounds)], left: f64, height: f64, title: &str, measure: Measure) -> Vec<String> {
    let length = |seconds: f64| ((seconds.log10() + 2.0) * DECADE).max(1.0);
    let mut parts = vec![format!(r#"<text x="{left}" y="58" font-weight="bold">{title}</text>"#)];
    for mark in [0.01, 0.1, 1.0, 10.0] {
        let x = left + length(mark);
        let bottom = height - 26.0;
        parts.push(format!(r##"<path d="M{x:.0} {} V{bottom}" stroke="#ddd"/>"##, TOP - 8.0));
        parts.push(format!(r#"<text x="{x:.0}" y="{}" text-anchor="middle">{mark}</text>"#, bottom + 15.0));
    }
    for (row, (_, rounds)) in races.iter().enumerate() {
        for (kind, colour) in COLOURS.iter().enumerate() {
            let seconds = rounds.median(kind, measure);
            let y = TOP + GROUP * row as f64 + BAR * kind as f64;
            let width = length(seconds);
            parts.push(format!(r#"<rect x="{left}" y="{y}" width="{width:.0}" height="9" fill="{colour}"/>"#));
            let x = left + width + 4.0;
            let y = y + 8.0;
            let figure = rounds.show(seconds);
            parts.push(format!(r#"<text x="{x:.0}" y="{y}" font-size="10">{figure}</text>"#));
        }
    }
    parts
}
