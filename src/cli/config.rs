use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use crate::base::config::Config;

/// Print every setting with its default, or check a config file and print what it comes to
#[derive(clap::Args)]
pub struct ConfigArgs {
    /// A file for `leasegate run --config`
    file: Option<PathBuf>,
}

pub async fn run(args: ConfigArgs) -> anyhow::Result<ExitCode> {
    let (config, warnings) = args.file.as_deref().map(Config::load).transpose()?.unwrap_or_default();
    for warning in warnings {
        eprintln!("warning: {warning}");
    }
    write!(std::io::stdout(), "{}", config.to_yaml())?;
    Ok(ExitCode::SUCCESS)
}
