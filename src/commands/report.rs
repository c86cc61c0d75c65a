use std::fmt::Display;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use jiff::Timestamp;

use crate::report::{Report, Window};

/// Say from the journal what happened to the Lease
///
/// Shows renewals, latency by backend, hedges and the longest gaps, and groups trouble into incidents, each with a
/// verdict and its evidence. It needs no API server and no running proxy, so a copy of the directory will do.
/// It judges only the time that the journal covers, and says separately how long ago that ends.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  leasegate report --state-dir /var/lib/leasegate --since 2h --html report.html")]
pub struct Args {
    /// The proxy's state directory
    #[arg(long, value_name = "DIR", default_value = super::STATE_DIR)]
    state_dir: PathBuf,
    /// Leave out what is older than this, such as `2h`, `3d` or `2030-01-31T08:00:00Z`
    #[arg(long, value_name = "AGE|TIME", value_parser = parse_time)]
    since: Option<Timestamp>,
    /// Leave out what is newer than this, given in the same way
    #[arg(long, value_name = "AGE|TIME", value_parser = parse_time)]
    until: Option<Timestamp>,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
pub struct Output {
    /// Print JSON instead of text
    #[arg(long)]
    pub json: bool,
    /// Also write a self-contained page with a plot
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    if let Some((since, until)) = args.since.zip(args.until) {
        anyhow::ensure!(since <= until, "--until ({until:.0}) is before --since ({since:.0}); swap them");
    }
    let report = Report::read(&args.state_dir, Window { since: args.since, until: args.until })?;
    args.output.write(&report, Report::html)?;
    Ok(ExitCode::SUCCESS)
}

impl Output {
    /// Fails now for a page that could not be written later, when a long measurement would be lost.
    pub fn check(&self) -> anyhow::Result<()> {
        let Some(path) = &self.html else { return Ok(()) };
        let existed = path.exists();
        let opened = std::fs::File::options().append(true).create(true).open(path);
        opened.with_context(|| format!("cannot write {}", path.display()))?;
        if !existed {
            std::fs::remove_file(path)?;
        }
        Ok(())
    }

    /// Neither a closed pipe nor a full disk costs the other form.
    pub fn write<T: Display + serde::Serialize>(&self, result: &T, html: fn(&T) -> String) -> anyhow::Result<()> {
        let text = if self.json { serde_json::to_string_pretty(result)? + "\n" } else { result.to_string() };
        let printed = std::io::stdout().write_all(text.as_bytes());
        if let Some(path) = &self.html {
            std::fs::write(path, html(result)).with_context(|| format!("cannot write {}", path.display()))?;
        }
        match printed {
            // The exit status may be a gate, and must not depend on who is reading.
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
            printed => printed.context("cannot print the result"),
        }
    }
}

fn parse_time(text: &str) -> Result<Timestamp, &'static str> {
    match humantime::parse_duration(text) {
        Ok(age) => Ok(Timestamp::now().checked_sub(age).unwrap_or(Timestamp::MIN)),
        Err(_) => text.parse().map_err(|_| "give an age such as `2h`, or a time such as `2030-01-31T08:00:00Z`"),
    }
}
