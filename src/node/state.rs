//! The two files of the state directory that the host writes and the proxy only reads.
//!
//! They are changed in place. Replacing one would lift the read-only mount that covers it in the running pod. The
//! proxy may write to the directory around them, so nothing here follows a link or waits on a pipe.

use std::fs::{self, File, OpenOptions};
use std::io::{Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::OFlags;

use super::host::Host;
use super::setup::Setup;
use crate::credentials::{Credentials, serving};

pub use crate::credentials::serving::{KEY_FILE as SERVING, KUBECONFIG};

const LARGEST: u64 = 4 << 20;

/// What the two files should hold.
pub struct Contents {
    pub ca_pem: String,
    files: [(&'static str, Vec<u8>); 2],
}

impl Contents {
    /// Keeps the serving certificate that is there, if it is sound. Only `scratch` is written to.
    pub fn work_out(host: &Host, setup: &Setup, credentials: &Credentials, scratch: &Path) -> Result<Self> {
        let dir = tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o700)).tempdir_in(scratch)?;
        if let Ok(pem) = read(host, setup, SERVING) {
            fs::write(dir.path().join(SERVING), pem)?;
        }
        let ca_pem = serving::prepare(credentials, dir.path(), setup.listen)?.ca_pem;
        let made = |name| fs::read(dir.path().join(name)).map(|bytes| (name, bytes));
        Ok(Self { ca_pem, files: [made(SERVING)?, made(KUBECONFIG)?] })
    }

    /// The names of the files that hold something else.
    pub fn stale(&self, host: &Host, setup: &Setup) -> Vec<&'static str> {
        let differs = |name, bytes: &Vec<u8>| !read(host, setup, name).is_ok_and(|found| &found == bytes);
        self.files.iter().filter(|(name, bytes)| differs(name, bytes)).map(|(name, _)| *name).collect()
    }

    pub fn write(&self, host: &Host, setup: &Setup) -> Result<()> {
        let stale = self.stale(host, setup);
        for (name, bytes) in self.files.iter().filter(|(name, _)| stale.contains(name)) {
            let mut file = open(host, setup, name, OpenOptions::new().write(true).create(true).mode(0o600))?;
            let written = file.write_all(bytes).and_then(|()| file.set_len(bytes.len() as u64));
            let path = setup.state_dir.join(name);
            written.and_then(|()| file.sync_all()).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}

/// Fails if the directory has been wiped.
pub fn require(host: &Host, setup: &Setup) -> Result<()> {
    for name in [SERVING, KUBECONFIG] {
        open(host, setup, name, OpenOptions::new().read(true))?;
    }
    Ok(())
}

fn read(host: &Host, setup: &Setup, name: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(host, setup, name, OpenOptions::new().read(true))?.take(LARGEST).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn open(host: &Host, setup: &Setup, name: &str, options: &mut OpenOptions) -> Result<File> {
    let options = options.custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed());
    let shown = setup.state_dir.join(name);
    let file = options.open(host.path(&setup.state_dir).join(name));
    let file = file.with_context(|| format!("cannot open {}", shown.display()))?;
    ensure!(file.metadata()?.is_file(), "{} is not a plain file: remove it", shown.display());
    Ok(file)
}
