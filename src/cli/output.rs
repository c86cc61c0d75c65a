//! Prints a command's result as text or JSON, and writes its HTML page.

use std::fmt::Display;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;

#[derive(clap::Args)]
pub struct Format {
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
    /// `-o json` is the same as --json
    #[arg(short, long, value_name = "FORMAT", conflicts_with = "json")]
    output: Option<FormatName>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum FormatName {
    Text,
    Json,
}

impl Format {
    pub fn is_json(&self) -> bool {
        self.json || self.output == Some(FormatName::Json)
    }
}

#[derive(clap::Args)]
pub struct Output {
    #[command(flatten)]
    pub format: Format,
    /// Also write a self-contained page with a plot
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

impl Output {
    /// Checks that the page can be written, so that a long measurement is not lost to a bad path.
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

    /// Prints the result and writes its page. Each is tried even if the other fails.
    pub fn write<T: Display + serde::Serialize>(&self, result: &T, html: fn(&T) -> String) -> anyhow::Result<()> {
        let text =
            if self.format.is_json() { serde_json::to_string_pretty(result)? + "\n" } else { result.to_string() };
        let printed = std::io::stdout().write_all(text.as_bytes());
        if let Some(path) = &self.html {
            std::fs::write(path, html(result)).with_context(|| format!("cannot write {}", path.display()))?;
        }
        match printed {
            // Scripts act on the exit status, so a reader that closes the pipe must not change it.
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
            printed => printed.context("cannot print the result"),
        }
    }
}

pub fn print_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string_pretty(value)?)?)
}
