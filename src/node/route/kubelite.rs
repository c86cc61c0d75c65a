//! Makes and unmakes the edit by which a MicroK8s client can be sent through the proxy.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};

use crate::node::client::Client;
use crate::node::detect::microk8s::{self, KubeliteArgs};
use crate::node::detect::service::last_flag;
use crate::node::files::state::KUBECONFIG;
use crate::node::host::Host;
use crate::node::setup::Setup;

/// Adds the variable and the link. It must be safe to repeat: a join replaces the arguments file, and a revert of the
/// snap replaces the link too.
pub fn attach(host: &Host, setup: &Setup) -> Result<()> {
    let args = KubeliteArgs::read(host, setup.client)?;
    let edited = args.with_variable()?;
    let arguments = args.arguments();
    let named = Path::new(last_flag(&arguments, "--kubeconfig").unwrap_or_default());
    host.link(&microk8s::link(named), &setup.state_dir.join(KUBECONFIG))?;
    rewrite(host, &args, &edited)
}

/// The one that the client's arguments name.
pub fn kubeconfig(host: &Host, client: Client) -> Option<String> {
    last_flag(&KubeliteArgs::read(host, client).ok()?.arguments(), "--kubeconfig").map(String::from)
}

pub fn detach(host: &Host, client: Client) -> Result<()> {
    let Ok(args) = KubeliteArgs::read(host, client) else { return Ok(()) };
    rewrite(host, &args, &args.without_variable())?;
    let arguments = args.arguments();
    if let Some(named) = last_flag(&arguments, "--kubeconfig") {
        host.remove(&microk8s::link(Path::new(named)))?;
    }
    Ok(())
}

/// Keeps the file's owner and mode, because the `microk8s` group must stay able to edit it.
fn rewrite(host: &Host, args: &KubeliteArgs, text: &str) -> Result<()> {
    if args.text == text {
        return Ok(());
    }
    let path = host.path(&args.file);
    let before = path.metadata()?;
    host.write(&args.file, &KubeliteArgs::bytes(text), before.mode() & 0o777)?;
    std::os::unix::fs::chown(&path, Some(before.uid()), Some(before.gid()))
        .with_context(|| format!("cannot give {} back to its owner", args.file.display()))
}
