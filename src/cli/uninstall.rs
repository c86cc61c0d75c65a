use std::path::PathBuf;
use std::process::ExitCode;

use clap::ValueEnum;

use crate::node::client::Client;
use crate::node::host::{Host, print_step};
use crate::node::uninstall;

/// Restore the direct connection, and remove the proxy from this host
///
/// Needs no API server and no running proxy, and clears up a half-finished install too. The journal stays in the state
/// directory, for `leasegate report`. It refuses while other clients use the relay's port.
#[derive(clap::Args)]
pub struct UninstallArgs {
    /// Remove only this program's proxy [default: all]
    #[arg(long = "for", value_name = "CLIENT")]
    client: Option<Client>,
    /// Show what would be removed, changing nothing
    #[arg(long)]
    dry_run: bool,
    /// Go on even while kube-proxy or another client uses the relay's port, and so will lose the API
    #[arg(long)]
    force: bool,
    /// Only change files, of the host whose root is DIR; restart nothing
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
}

pub async fn run(args: UninstallArgs) -> anyhow::Result<ExitCode> {
    let host = Host::new(args.root.as_deref())?;
    let _lock = if args.dry_run { None } else { host.lock().await? };
    // The kubelet goes last: just after its restart it is slow to act on a changed manifest.
    let wanted = Client::value_variants().iter().rev().filter(|&&client| args.client.is_none_or(|only| only == client));
    let clients: Vec<_> = wanted.copied().filter(|&client| uninstall::has_installed_files(&host, client)).collect();
    if clients.is_empty() {
        print_step("Nothing to remove: leasegate is not installed.");
    }
    for &client in &clients {
        let Some(callers) = uninstall::other_clients(&host, client).await else { continue };
        anyhow::ensure!(args.force, "{callers} Nothing was changed; --force overrides this.");
        print_step(format!("warning: {callers}"));
    }
    // One client that is stuck must not keep the others behind their proxies.
    let mut errors = Vec::new();
    for client in clients {
        if args.dry_run {
            uninstall::describe(&host, client);
            continue;
        }
        match uninstall::remove(&host, client).await {
            Ok(()) => print_step(format!("The {client} connects directly.")),
            Err(error) => errors.push(format!("{client}: {error:#}")),
        }
    }
    anyhow::ensure!(errors.is_empty(), "{}\nMend that, and run `leasegate uninstall` again.", errors.join("\n"));
    Ok(ExitCode::SUCCESS)
}
