//! The demo's live display: rows that grow on a terminal, and a line a second in a pipe.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::tools::report::seconds;

/// Time is drawn in cells, three to a second.
pub const CELL: Duration = Duration::from_micros(333_333);
/// The cell in which the server breaks.
pub const FAULT_AT: usize = 4;
const NAMES: [&str; 2] = ["direct", "leasegate"];
const CELLS_A_LINE: usize = 3;

pub struct Screen {
    on_stderr: bool,
    /// `None` in a pipe.
    live: Option<ProgressBar>,
    colour: bool,
}

/// Whether one node renewed in each cell of time.
#[derive(Default)]
pub struct TimelineRow {
    cells: Vec<bool>,
    waiting: f64,
    longest: f64,
}

impl TimelineRow {
    /// `waiting` is the age of the node's last renewal.
    pub fn push(&mut self, waiting: f64) {
        self.cells.push(waiting <= CELL.as_secs_f64());
        self.waiting = waiting;
        self.longest = self.longest.max(waiting);
    }

    fn is_renewing(&self) -> bool {
        self.cells.last() == Some(&true)
    }

    fn outcome(&self) -> String {
        match (self.is_renewing(), self.cells.contains(&false)) {
            (true, false) => "never stalled".into(),
            (true, true) => format!("stalled for {}", seconds(self.longest)),
            (false, _) => format!("stalled, {} so far", seconds(self.waiting)),
        }
    }
}

impl Screen {
    pub fn new(on_stderr: bool) -> Self {
        let (target, terminal) = match on_stderr {
            true => (ProgressDrawTarget::stderr(), io::stderr().is_terminal()),
            false => (ProgressDrawTarget::stdout(), io::stdout().is_terminal()),
        };
        let style = ProgressStyle::with_template("{msg}").ok().filter(|_| terminal && !target.is_hidden());
        let live = style.map(|style| ProgressBar::with_draw_target(None, target).with_style(style));
        let colour = live.is_some() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Self { on_stderr, live, colour }
    }

    pub fn print(&self, text: &str) -> anyhow::Result<()> {
        let write = || if self.on_stderr { writeln!(io::stderr(), "{text}") } else { writeln!(io::stdout(), "{text}") };
        Ok(self.live.as_ref().map_or_else(write, |live| live.suspend(write))?)
    }

    pub fn cell(&self, renewed: bool) -> &'static str {
        match (renewed, self.colour) {
            (true, true) => "\x1b[32m█\x1b[0m",
            (false, true) => "\x1b[31m·\x1b[0m",
            (true, false) => "#",
            (false, false) => ".",
        }
    }

    pub fn show(&self, rows: &[TimelineRow; 2], width: usize) -> anyhow::Result<()> {
        let cells = rows[0].cells.len();
        if let Some(live) = &self.live {
            live.set_message(self.draw(rows, width));
        } else if cells > FAULT_AT && (cells - FAULT_AT).is_multiple_of(CELLS_A_LINE) {
            let [direct, proxied] = rows.each_ref().map(|row| match row.is_renewing() {
                true => "renewing".into(),
                false => format!("no renewal for {}", seconds(row.waiting)),
            });
            self.print(&format!(
                "    +{:<2} s   direct: {direct:<24}leasegate: {proxied}",
                (cells - FAULT_AT) / CELLS_A_LINE
            ))?;
        }
        Ok(())
    }

    /// Prints the finished rows for good, in place of the live display.
    pub fn finish(&self, rows: &[TimelineRow; 2], width: usize) -> anyhow::Result<()> {
        if let Some(live) = &self.live {
            live.set_message("");
        }
        self.print(&(self.draw(rows, width) + "\n"))
    }

    fn draw(&self, rows: &[TimelineRow; 2], width: usize) -> String {
        let marker = if rows[0].cells.len() >= FAULT_AT { "v fault" } else { "" };
        let lines = rows.iter().zip(NAMES).map(|(row, name)| {
            let cells: String = row.cells.iter().map(|renewed| self.cell(*renewed)).collect();
            format!("\n    {name:<10}{cells}{:1$} {2}", "", width - row.cells.len(), row.outcome())
        });
        format!("{:1$}{marker}", "", 14 + FAULT_AT) + &lines.collect::<String>()
    }
}
