//! What the chart has installed on this host. With it, a pod that is merely replaced takes no turn.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::spec::InstallerTask;
use crate::node::client::Client;
use crate::node::host::Host;
use crate::node::setup::Setup;
use crate::node::status::Bypass;
use crate::node::uninstall;

const FILE: &str = "/etc/leasegate/chart.json";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ChartRecord {
    /// The [`InstallerTask::install_fingerprint`] of each client's install. It is an empty string while that install is
    /// under way.
    #[serde(rename = "wishes")]
    pub installs: BTreeMap<Client, String>,
    /// The last revision of the chart's pod that found the node matching its spec.
    pub revision: String,
}

impl ChartRecord {
    /// A record that is lost or damaged reads as empty, which costs only an install that changes nothing.
    pub fn load(host: &Host) -> Self {
        serde_json::from_slice(&host.read(Path::new(FILE)).ok().flatten().unwrap_or_default()).unwrap_or_default()
    }

    pub fn store(&self, host: &Host) -> Result<()> {
        match self.installs.is_empty() {
            true => host.remove(Path::new(FILE)).map(drop),
            false => host.write(Path::new(FILE), &serde_json::to_vec_pretty(self)?, 0o644),
        }
    }

    /// Whether neither the chart nor anybody else has installed anything.
    pub fn is_untouched(host: &Host) -> bool {
        let has_files = Client::value_variants().iter().any(|&client| uninstall::has_installed_files(host, client));
        !has_files && Self::load(host).installs.is_empty()
    }

    /// Whether the node needs no job. If it matches a new revision already, that revision is stored.
    ///
    /// A client that an operator has uninstalled by hand, or that was sent direct, is left so until the next revision.
    pub fn is_up_to_date(host: &Host, task: &InstallerTask, program: &str) -> Result<bool> {
        let clients = &task.spec.clients;
        let record = Self::load(host);
        if task.spec.remove_all {
            return Ok(Self::is_untouched(host));
        }
        if record.installs
            != clients.iter().map(|&client| (client, task.install_fingerprint(client, program))).collect()
        {
            return Ok(false);
        }
        if record.revision != task.revision {
            let is_in_use = |&client: &Client| {
                Setup::load(host, client).ok().flatten().is_some_and(|setup| Bypass::find(host, &setup).is_none())
            };
            if !clients.iter().all(is_in_use) {
                return Ok(false);
            }
            Self { revision: task.revision.clone(), ..record }.store(host)?;
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::installer::spec::ChartSpec;

    #[test]
    fn a_job_is_needed_for_another_program_or_spec_and_after_an_uninstall_only_for_a_new_revision() {
        let dir = tempfile::tempdir().unwrap();
        let host = Host::new(Some(dir.path())).unwrap();
        let spec = ChartSpec { clients: vec![Client::Kubelet], ..ChartSpec::default() };
        let task = InstallerTask {
            spec,
            rollout: "a".into(),
            revision: "1".into(),
            host_ip: [127, 0, 0, 1].into(),
            timeout: Default::default(),
        };
        let is_up_to_date = |change: fn(&mut InstallerTask), program| {
            let mut task = task.clone();
            change(&mut task);
            ChartRecord::is_up_to_date(&host, &task, program).unwrap()
        };
        assert!(!is_up_to_date(|_| {}, "old") && is_up_to_date(|task| task.spec.clients.clear(), "old"));

        let installs = [(Client::Kubelet, task.install_fingerprint(Client::Kubelet, "old"))].into();
        ChartRecord { installs, revision: "1".into() }.store(&host).unwrap();
        assert!(is_up_to_date(|_| {}, "old") && !is_up_to_date(|_| {}, "new"));
        let changes: [fn(&mut InstallerTask); 6] = [
            |task| task.revision = "2".into(),
            |task| task.spec.systemd = true,
            |task| task.spec.open_metrics = true,
            |task| task.spec.clients.clear(),
            |task| task.spec.backends.push("a:1".into()),
            |task| _ = task.spec.settings.insert("hedge".into(), false.into()),
        ];
        assert!(changes.into_iter().all(|change| !is_up_to_date(change, "old")));
    }
}
