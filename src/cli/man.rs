use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

/// Print the manual page, or write one for every command
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  leasegate man | man -l -\n  leasegate man --output /usr/local/share/man/man1")]
pub struct ManArgs {
    /// Write leasegate.1, leasegate-run.1 and so on into this directory
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
}

pub async fn run(args: ManArgs, command: clap::Command) -> anyhow::Result<ExitCode> {
    let command = command.disable_help_subcommand(true);
    match args.output {
        Some(dir) => std::fs::create_dir_all(&dir)
            .and_then(|()| clap_mangen::generate_to(command, &dir))
            .with_context(|| format!("cannot write manual pages into {}", dir.display()))?,
        None => clap_mangen::Man::new(command).render(&mut std::io::stdout())?,
    }
    Ok(ExitCode::SUCCESS)
}
