use std::io::Write;
use std::process::ExitCode;

use super::output::{Format, print_json};
use crate::base::version;

/// Print this program's version. `status --fleet` has the nodes'
#[derive(clap::Args)]
pub struct VersionArgs {
    #[command(flatten)]
    format: Format,
}

pub fn run(args: &VersionArgs) -> anyhow::Result<ExitCode> {
    match args.format.is_json() {
        true => print_json(&serde_json::json!({"version": version::RELEASE, "build": version::BUILD}))?,
        false => writeln!(std::io::stdout(), "leasegate {}", version::IN_WORDS)?,
    }
    Ok(ExitCode::SUCCESS)
}
