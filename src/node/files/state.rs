//! The files of the state directory that the host writes and the proxy only reads.
//!
//! The kubeconfig and the serving key are changed in place. Replacing one would lift the read-only mount that covers it
//! in the running pod. The proxy may write to the directory around them, so nothing here follows a link or waits on a
//! pipe.

use std::fs::{self, File, OpenOptions};
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags};

use crate::k8s::credentials::{Credentials, serving};
use crate::k8s::host_files::{HOSTS, NSSWITCH_CONF, RESOLV_CONF, RESOLVED};
use crate::node::host::Host;
use crate::node::setup::Setup;
use crate::upstream::{BACKENDS, discovery};

pub use crate::k8s::credentials::serving::{KEY_FILE as SERVING, KUBECONFIG};

/// What the pod needs in order to look up names as the host does.
pub const NAME_FILES: [&str; 4] = [HOSTS, RESOLV_CONF, NSSWITCH_CONF, RESOLVED];

const MAX_FILE_BYTES: u64 = 4 << 20;

/// The contents of the proxy's kubeconfig and of its serving key.
pub struct StateFiles {
    pub ca_pem: String,
    /// With this kubeconfig, the client trusts an API server behind the relay as well as the proxy.
    pub can_be_relayed: bool,
    files: [(&'static str, Vec<u8>); 2],
}

impl StateFiles {
    /// Keeps the serving certificate that is there, if it is valid. Only `scratch` is written to.
    pub fn keeping_certificate(host: &Host, setup: &Setup, credentials: &Credentials, scratch: &Path) -> Result<Self> {
        Self::build(read(host, setup, SERVING).ok(), setup, credentials, scratch)
    }

    /// As [`Self::keeping_certificate`], but makes a new certificate if only that would let the client use the relay.
    pub fn preferring_relay(host: &Host, setup: &Setup, credentials: &Credentials, scratch: &Path) -> Result<Self> {
        let kept = Self::keeping_certificate(host, setup, credentials, scratch)?;
        if kept.can_be_relayed {
            return Ok(kept);
        }
        Self::build(None, setup, credentials, scratch).map(|new| if new.can_be_relayed { new } else { kept })
    }

    fn build(pem: Option<Vec<u8>>, setup: &Setup, credentials: &Credentials, scratch: &Path) -> Result<Self> {
        let dir = tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o700)).tempdir_in(scratch)?;
        if let Some(pem) = pem {
            fs::write(dir.path().join(SERVING), pem)?;
        }
        let serving = serving::prepare(credentials, dir.path(), setup.listen)?;
        let made = |name| fs::read(dir.path().join(name)).map(|bytes| (name, bytes));
        let files = [made(SERVING)?, made(KUBECONFIG)?];
        Ok(Self { can_be_relayed: serving.can_be_relayed(credentials), ca_pem: serving.ca_pem, files })
    }

    /// What the files hold now, so that a failed install can put it back.
    pub fn current(host: &Host, setup: &Setup) -> Option<Self> {
        let [serving, kubeconfig] =
            [SERVING, KUBECONFIG].map(|name| read(host, setup, name).map(|bytes| (name, bytes)));
        let files = [serving.ok()?, kubeconfig.ok()?];
        Some(Self { ca_pem: setup.serving_ca.clone(), can_be_relayed: setup.relay_to.is_some(), files })
    }

    /// The names of the files whose contents on disk differ from these.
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

/// Empties the client's kubeconfig, which may hold a copy of its key. Returns whether it held anything.
pub fn forget_key(host: &Host, setup: &Setup) -> Result<bool> {
    if !read(host, setup, KUBECONFIG).is_ok_and(|bytes| !bytes.is_empty()) {
        return Ok(false);
    }
    open(host, setup, KUBECONFIG, OpenOptions::new().write(true).truncate(true))?.sync_all()?;
    Ok(true)
}

/// Writes the [`NAME_FILES`]. A copy that cannot be brought up to date is removed, so that the pod reads its own file.
pub fn copy_host_files(host: &Host, setup: &Setup, resolved: &str) {
    for name in NAME_FILES {
        let copy = host.path(&setup.state_dir).join(name);
        let original = match name {
            RESOLVED => resolved.into(),
            _ => crate::base::disk::read(&host.path(Path::new("/etc").join(name))).unwrap_or_default(),
        };
        if !read(host, setup, name).is_ok_and(|found| found == original)
            && crate::base::disk::replace(&copy, &original, 0o600).is_err()
        {
            _ = fs::remove_file(copy);
        }
    }
}

/// Lets any user read the journal who can reach it, as only a pod that mounts it can. Returns its path, if there is one.
pub fn share_journal(host: &Host, state_dir: &Path) -> Option<PathBuf> {
    let journal = state_dir.join("journal");
    let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    fs::set_permissions(host.path(state_dir), fs::Permissions::from_mode(0o700)).ok()?;
    let dir = rustix::fs::open(host.path(state_dir).join("journal"), flags | OFlags::DIRECTORY, Mode::empty()).ok()?;
    rustix::fs::fchmod(&dir, Mode::from(0o755)).ok()?;
    for entry in fs::read_dir(format!("/proc/self/fd/{}", dir.as_raw_fd())).ok()?.flatten() {
        if let Ok(file) = rustix::fs::openat(&dir, entry.file_name(), flags, Mode::empty())
            && entry.file_name().as_encoded_bytes().ends_with(b".jsonl")
        {
            _ = rustix::fs::fchmod(file, Mode::from(0o644));
        }
    }
    Some(journal)
}

/// The API servers that the proxy remembers. The pod wrote the list, so each server's certificate must be verified.
pub fn remembered(host: &Host, setup: &Setup) -> Vec<SocketAddr> {
    discovery::remembered_in(&read(host, setup, BACKENDS).unwrap_or_default())
}

fn read(host: &Host, setup: &Setup, name: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(host, setup, name, OpenOptions::new().read(true))?.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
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
