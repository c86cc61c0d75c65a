//! Decides how much of the host the pod may read.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::node::host::Host;

/// A directory that holds one of these gives away more than the client's own identity.
const OTHERS_SECRETS: [&str; 9] = [
    "admin.conf",
    "super-admin.conf",
    "controller-manager.conf",
    "scheduler.conf",
    "ca.key",
    "pki/ca.key",
    "ssl/ca.key",
    "sa.key",
    // The kubelet keeps every pod's Secrets here.
    "pods",
];

pub struct Mount {
    pub path: PathBuf,
    pub is_dir: bool,
}

/// Read-only mounts that show `files` at their own paths.
///
/// A mounted file keeps its old content when the host replaces it, as rotation does, so its directory is mounted
/// wherever that is harmless.
pub fn covering(host: &Host, files: &[PathBuf]) -> Vec<Mount> {
    let mut wanted = BTreeSet::new();
    // A directory among them is there for the files in it, which are listed too.
    let files = files.iter().filter(|path| !files.iter().any(|file| file.parent() == Some(path)));
    for file in files.flat_map(|file| [file.clone(), host.resolve(file)]) {
        if let Some(dir) = file.parent().filter(|dir| may_be_shared(host, dir)) {
            wanted.insert((dir.to_path_buf(), true));
        } else if host.has(&file) {
            wanted.insert((file, false));
        }
    }
    let mut mounts = Vec::<Mount>::new();
    for (path, is_dir) in wanted {
        if !mounts.iter().any(|outer| path.starts_with(&outer.path)) {
            mounts.push(Mount { path, is_dir });
        }
    }
    mounts
}

fn may_be_shared(host: &Host, dir: &Path) -> bool {
    let is_broad = dir.iter().count() < 3 || dir == Path::new("/var/lib") || dir.parent() == Some(Path::new("/home"));
    !is_broad && !OTHERS_SECRETS.iter().any(|name| host.has(dir.join(name)))
}
