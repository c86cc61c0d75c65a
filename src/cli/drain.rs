use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use crate::coordinator::publish;
use crate::k8s::credentials::Source;
use crate::k8s::resolve::HostPort;
use crate::telemetry::control::{self, ControlCommand};
use crate::upstream::client;

/// Move traffic off an API server before it is stopped
///
/// New requests move at once, running ones finish, and watches end cleanly over a few seconds. A proxy with no
/// better backend goes on using a drained one.
#[derive(clap::Args)]
pub struct DrainArgs {
    #[command(flatten)]
    target: DrainTarget,
    /// How long the drain lasts. Proxies cap it at their `drain_limit`, 2h by default
    #[arg(long = "for", value_name = "DURATION", default_value = "30m", value_parser = humantime::parse_duration)]
    lasts: Duration,
}

/// End a drain early
#[derive(clap::Args)]
pub struct UndrainArgs {
    #[command(flatten)]
    target: DrainTarget,
}

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("scope").required(true).args(["state_dir", "kubeconfig"])))]
struct DrainTarget {
    /// The API server, as `leasegate status` shows it
    #[arg(value_name = "HOST:PORT")]
    backend: HostPort,
    /// On this node alone: the proxy's state directory
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// On every node: an administrator's kubeconfig
    #[arg(long, value_name = "ADMIN")]
    kubeconfig: Option<PathBuf>,
}

pub async fn run(DrainArgs { target, lasts }: DrainArgs) -> anyhow::Result<ExitCode> {
    anyhow::ensure!(!lasts.is_zero(), "--for must be longer than zero; `leasegate undrain` ends a drain");
    let address = target.backend.to_string();
    print_result(&match target.kubeconfig {
        Some(admin) => {
            publish::drain(&client::connect(Source::file(admin)).await?, &address, lasts).await?;
            format!(
                "{address} is drained for {} on every node that may read the drains",
                humantime::format_duration(lasts)
            )
        }
        None => control::ask(&target.state_dir.unwrap_or_default(), &ControlCommand::Drain { address, lasts }).await?,
    })
}

pub async fn undrain(UndrainArgs { target }: UndrainArgs) -> anyhow::Result<ExitCode> {
    let address = target.backend.to_string();
    print_result(&match target.kubeconfig {
        Some(admin) => publish::undrain(&client::connect(Source::file(admin)).await?, &address).await?,
        None => control::ask(&target.state_dir.unwrap_or_default(), &ControlCommand::Undrain { address }).await?,
    })
}

fn print_result(text: &str) -> anyhow::Result<ExitCode> {
    writeln!(std::io::stdout(), "{}", crate::base::terminal::plain(text))?;
    Ok(ExitCode::SUCCESS)
}
