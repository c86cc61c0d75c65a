//! Tests each directory that `install` writes to, and writes nothing.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::rows::{CheckVerdict, Rows};
use crate::node::client::{Client, MICROK8S_DATA, RUN_DIR, UNIT_DIR};
use crate::node::host::Host;
use crate::node::setup::Setup;

pub fn check(rows: &mut Rows, host: &Host, setup: &Setup) {
    let client = setup.client;
    let parent = |file: PathBuf| file.parent().map(PathBuf::from);
    let programs = parent(setup.binary());
    let microk8s = [parent(setup.kubeconfig.clone()), Some(Path::new(MICROK8S_DATA).join("args"))];
    let dirs = [
        programs.clone(),
        parent(client.setup_file()),
        parent(setup.proxy_file()),
        parent(host.drop_in(client)),
        setup.manifest_dir.clone().filter(|_| client != Client::Kubelet && !host.is_microk8s()),
        Some(setup.state_dir.clone()),
        Some(UNIT_DIR.into()),
        Some(RUN_DIR.into()),
    ];
    let dirs: BTreeSet<_> =
        dirs.into_iter().chain(microk8s.into_iter().filter(|_| host.is_microk8s())).flatten().collect();
    let mut all_work = true;
    for dir in &dirs {
        let tested = if Some(dir) == programs.as_ref() { host.can_hold_programs(dir) } else { host.can_write(dir) };
        if let Err(error) = tested {
            let fix = if *dir == setup.state_dir { ", or pass another --state-dir" } else { "" };
            let detail = format!("cannot write there ({error:#}): run this as root, make it writable{fix}");
            rows.add(dir.display().to_string(), CheckVerdict::Failed, detail);
            all_work = false;
        }
    }
    if all_work {
        let detail = format!("all {} can be written; the binary goes to {}", dirs.len(), setup.binary().display());
        rows.add("directories", CheckVerdict::Ok, detail);
    }
}
