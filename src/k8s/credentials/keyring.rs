//! The client's public keys, kept on disk for the next proxy.
//!
//! A client goes on with the key that it started with after its kubeconfig has been replaced. A proxy that starts
//! later would find only the new key in that file, and refuse a client that any API server would accept.

use std::path::Path;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::Credentials;
use super::certificate::Pin;

const FILE: &str = "keys.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Keyring {
    version: u32,
    /// A digest of the cluster's CA. A node that has joined another cluster keeps its name, but not its keys.
    authority: String,
    keys: Vec<Pin>,
}

/// Returns no keys if the file is missing, damaged, of another version or of another cluster.
#[expect(clippy::disallowed_methods, reason = "clippy.toml lists this function")]
pub(super) fn read(dir: &Path, credentials: &Credentials) -> Vec<Pin> {
    let keyring = crate::base::disk::read(&dir.join(FILE)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
    let fits = |keyring: &Keyring| keyring.version == VERSION && keyring.authority == digest(credentials);
    keyring.filter(fits).map(|keyring| keyring.keys).unwrap_or_default()
}

#[expect(clippy::disallowed_methods, reason = "clippy.toml lists this function")]
pub fn write(dir: &Path, credentials: &Credentials) -> anyhow::Result<()> {
    let keyring = Keyring { version: VERSION, authority: digest(credentials), keys: credentials.pins.clone() };
    let path = dir.join(FILE);
    let bytes = serde_json::to_vec(&keyring)?;
    if keyring.keys.is_empty() || crate::base::disk::read(&path).is_ok_and(|found| found == bytes) {
        return Ok(());
    }
    crate::base::disk::replace(&path, &bytes, 0o600)
        .with_context(|| format!("cannot write {}; check that its directory is writable and has room", path.display()))
}

fn digest(credentials: &Credentials) -> String {
    BASE64_STANDARD.encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &credentials.authority))
}
