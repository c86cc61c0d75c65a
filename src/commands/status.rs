use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::ValueEnum;

use crate::evidence::control;
use crate::evidence::status::Status;
use crate::node::client::Client;
use crate::node::host::Host;
use crate::node::route;
use crate::terminal::{plain, span, table};

/// Show which API server a running proxy uses, why not the others, and when the Lease was last renewed
#[derive(clap::Args)]
pub struct Args {
    /// The proxy's state directory
    #[arg(long, value_name = "DIR", default_value = super::STATE_DIR)]
    state_dir: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    // A proxy that is gone, or confined to its pod, cannot tell of this itself.
    let host = Host::new(None)?;
    let fallback = Client::value_variants().iter().find_map(|&client| {
        route::fallback_notice(&host, client).filter(|_| route::state_dir(&host, client) == args.state_dir)
    });
    let mut status = match (control::status(&args.state_dir).await, &fallback) {
        (Err(error), Some(notice)) => anyhow::bail!("{error:#}; {notice}"),
        (status, _) => status?,
    };
    status.warnings.extend(fallback);
    writeln!(
        std::io::stdout(),
        "{}",
        if args.json { serde_json::to_string_pretty(&status)? } else { render(&status) }
    )?;
    Ok(ExitCode::SUCCESS)
}

fn render(status: &Status) -> String {
    let ago = |seconds| span(Duration::try_from_secs_f64(seconds).unwrap_or_default());
    let restarts = if status.restarts > 0 { format!(" (restarts: {})", status.restarts) } else { String::new() };
    let Status { version, client, listen, .. } = status;
    let heading =
        format!("leasegate {version} serves {client} on {listen}, up {}{restarts}", ago(status.uptime_seconds));
    let renewal = status.last_renewal.as_ref().map_or("Last renewal: none since the start".into(), |last| {
        format!(
            "Last renewal: {} ago, {}/{} through {}",
            ago(last.age_seconds),
            last.namespace,
            last.name,
            last.backend
        )
    });
    let discovery = status
        .discovery_age_seconds
        .map_or("Server list: not read from the cluster".into(), |age| format!("Server list: read {} ago", ago(age)));
    let rows = status.backends.iter().map(|backend| {
        [
            backend.address.clone(),
            if backend.active { "in use" } else { "" }.into(),
            backend.state.name().into(),
            backend.version.clone().unwrap_or_else(|| "-".into()),
            backend.watches.to_string(),
            backend.reason.clone(),
        ]
    });
    let mut lines = [heading, renewal, discovery, String::new()].map(|line| plain(&line)).to_vec();
    lines.push(table(&["BACKEND", "", "STATE", "VERSION", "WATCHES", "WHY"], rows));
    let dropped = [(status.dropped_records, "journal records"), (status.dropped_log_lines, "log lines")];
    let dropped =
        dropped.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what} were dropped"));
    lines.extend(
        status.warnings.iter().cloned().chain(dropped).map(|warning| format!("\nWarning: {}", plain(&warning))),
    );
    lines.join("\n")
}
