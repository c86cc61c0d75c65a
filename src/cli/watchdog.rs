use std::path::PathBuf;
use std::process::ExitCode;

use crate::node::client::Client;
use crate::node::host::Host;
use crate::node::{route, watchdog};

/// Relay a client while its proxy is away. The units that `install` writes run this
#[derive(clap::Args)]
pub struct WatchdogArgs {
    /// The program whose proxy to watch
    #[arg(long = "for", value_name = "CLIENT", default_value = "kubelet")]
    client: Client,
    /// Only choose the kubeconfig for that program, which is about to start
    #[arg(long)]
    choose: bool,
    /// Choose for the host whose root is DIR
    #[arg(long, value_name = "DIR", requires = "choose")]
    root: Option<PathBuf>,
}

pub async fn run(args: WatchdogArgs) -> anyhow::Result<ExitCode> {
    let host = Host::new(args.root.as_deref())?;
    if args.choose {
        let chosen = route::choose(&host, args.client).await;
        chosen.map_err(|error| error.context(format!("the {} starts DIRECT, without the proxy", args.client)))?;
        return Ok(ExitCode::SUCCESS);
    }
    super::raise_descriptor_limit();
    watchdog::run(&host, args.client).await
}
