use std::process::ExitCode;

use anyhow::Context;

use super::output::Output;
use crate::base::signals::StopSignal;
use crate::tools::compare::Comparison;
use crate::tools::demo;

/// See it work in half a minute, with no cluster and no root
///
/// Starts three simulated API servers on loopback, renews one Lease directly and one through the real proxy, breaks
/// the server under them in three ways, and shows both side by side. It leaves nothing behind.
#[derive(clap::Args)]
pub struct DemoArgs {
    #[command(flatten)]
    output: Output,
}

pub async fn run(args: DemoArgs) -> anyhow::Result<ExitCode> {
    args.output.check()?;
    // The proxy's warnings would garble the display, which shows the same events.
    let _quiet = tracing::subscriber::set_default(tracing::subscriber::NoSubscriber::new());
    let mut stop = StopSignal::listen()?;
    let dir = tempfile::tempdir().context("cannot make a temporary directory; set TMPDIR to one that is writable")?;
    let comparison = tokio::select! {
        comparison = demo::run(dir.path(), args.output.format.is_json()) => comparison?,
        () = stop.requested() => return Ok(ExitCode::from(130)),
    };
    args.output.write(&comparison, Comparison::html)?;
    Ok(ExitCode::SUCCESS)
}
