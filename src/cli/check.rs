use std::process::ExitCode;

use serde_json::json;

use super::output::{Format, print_json};
use crate::node::detect::flags::ProxyFlags;
use crate::node::detect::kubelet::Kubelet;
use crate::node::host::{Host, print_step};
use crate::node::setup::Setup;

/// Find out whether the proxy would work here, changing nothing
///
/// Reads the credentials, tries the ports, and makes an authenticated call to each API server: the kubeconfig's, those
/// given with --backend, those that the proxy remembers, and those that the cluster lists. It also works out whether
/// the pod fits on the node, and whether `install` can write its files. Each failure comes with its cause and its fix.
/// A server that would be passed over, because it is older than the client, gets a warning.
///
/// The exit status is 1 if anything failed, or if leasegate is installed and bypassed. A warning is no failure.
#[derive(clap::Args)]
pub struct CheckArgs {
    #[command(flatten)]
    proxy: ProxyFlags,
    /// Check for `install --systemd`, which needs no room for a pod
    #[arg(long)]
    systemd: bool,
    #[command(flatten)]
    format: Format,
}

pub async fn run(CheckArgs { proxy, systemd, format }: CheckArgs) -> anyhow::Result<ExitCode> {
    let host = Host::new(None)?;
    let installed = Setup::load(&host, proxy.client).ok().flatten();
    let setup = proxy.setup_for_check(&host, installed.as_ref(), systemd)?;
    let mut report = crate::node::check::run(&host, &setup, installed.as_ref()).await;
    // With a kubeconfig of some other client's, this is a check for `leasegate run`, which installs nothing.
    let is_kubelets =
        || Kubelet::find(&host).is_ok_and(|kubelet| kubelet.kubeconfig.as_ref() == Some(&setup.kubeconfig));
    if proxy.kubeconfig.is_none() || is_kubelets() {
        report.check_places(&host, &setup);
    }
    let passed = report.rows.all_passed();
    if format.is_json() {
        print_json(&json!({"version": 1, "passed": passed, "checks": report.rows, "standing": report.client_status}))?;
    } else {
        print_step(report.rows.table());
    }
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
