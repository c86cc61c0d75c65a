use std::process::ExitCode;

use crate::node::flags::ProxyFlags;
use crate::node::host::{Host, say};
use crate::node::kubelet::Kubelet;
use crate::node::setup::Setup;

/// Find out whether the proxy would work here, changing nothing
///
/// Reads the credentials, tries the ports, and makes an authenticated call to each API server: the kubeconfig's, those
/// given with --backend, and those that the cluster lists. Each failure comes with its cause and its fix.
/// A server that would be passed over, because it is older than the client, gets a warning.
///
/// The exit status is 1 if anything failed. A warning is no failure.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    proxy: ProxyFlags,
}

pub async fn run(Args { proxy }: Args) -> anyhow::Result<ExitCode> {
    let host = Host::new(None)?;
    let installed = Setup::load(&host, proxy.client).ok().flatten();
    let setup = match &proxy.kubeconfig {
        Some(file) => proxy.setup(file, installed.as_ref().filter(|installed| installed.kubeconfig == *file))?,
        None => {
            let kubelet =
                Kubelet::find(&host).map_err(|error| error.context("pass --kubeconfig, as none was found"))?;
            proxy.find(&host, &kubelet, installed.as_ref())?
        }
    };
    let report = crate::node::check::run(&host, &setup, installed.as_ref()).await;
    say(report.table());
    Ok(if report.failures() == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
