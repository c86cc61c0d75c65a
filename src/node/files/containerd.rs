//! The proxy's images in containerd, by way of its `ctr`.

use std::io::Seek;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result};
use tokio::process::Command;

use super::image;
use crate::node::client::{Client, RUN_DIR};
use crate::node::host;

/// Names the binary as well as the release: a new build is then a new manifest, which the kubelet acts on.
pub fn image_name(client: Client, binary: &[u8]) -> String {
    format!("{}:{}-{}", repository(client), env!("CARGO_PKG_VERSION"), image::fingerprint(binary))
}

/// `localhost` keeps a missing image from being fetched from a registry that someone else could fill.
pub fn repository(client: Client) -> String {
    format!("localhost/leasegate/{client}")
}

/// Loads the image if it is missing, and pins it against the kubelet's garbage collection.
pub async fn load(socket: &Path, client: Client, binary: &[u8]) -> Result<()> {
    let name = image_name(client, binary);
    if !images(socket, client).await?.contains(&name) {
        let mut archive = tempfile::tempfile_in(RUN_DIR).context(RUN_DIR)?;
        image::write_local(binary, &name, &archive)?;
        archive.rewind()?;
        // The runtime unpacks it on first use, with the snapshotter that it is set to use, which `ctr` does not know.
        ctr(socket, &["import", "--no-unpack", "-"], archive.into()).await?;
    }
    ctr(socket, &["label", &name, "io.cri-containerd.pinned=pinned"], Stdio::null()).await.map(drop)
}

/// Drops the names, and so the pins, of this client's images. Garbage collection then frees their space.
pub async fn release(socket: &Path, client: Client, keep: impl Fn(&str) -> bool) -> Result<()> {
    for name in images(socket, client).await?.iter().filter(|name| !keep(name)) {
        ctr(socket, &["remove", name], Stdio::null()).await?;
    }
    Ok(())
}

pub async fn images(socket: &Path, client: Client) -> Result<Vec<String>> {
    let names = ctr(socket, &["list", "--quiet"], Stdio::null()).await?;
    Ok(names.lines().filter(|name| name.starts_with(&(repository(client) + ":"))).map(String::from).collect())
}

async fn ctr(socket: &Path, args: &[&str], input: Stdio) -> Result<String> {
    let mut command = Command::new("ctr");
    host::run(command.arg("--address").arg(socket).args(["--namespace", "k8s.io", "images"]).args(args), input).await
}
