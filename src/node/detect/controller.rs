//! The static pod of the controller manager or the scheduler, and the edit that gives it another kubeconfig.
//!
//! Only the `hostPath` of the kubeconfig's volume changes. The edit is made in the text and undone in the text, with
//! no backup, so comments survive, and so does whatever `kubeadm upgrade` has written in between.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;

use super::service::last_flag;
use crate::base::disk::parse_yaml;
use crate::node::client::Client;
use crate::node::host::Host;
use crate::node::setup::{self, Setup};

pub struct Manifest {
    pub file: PathBuf,
    /// The kubeconfig's path inside the pod, which under kubeadm is the host's path of the original.
    pub kubeconfig: String,
    /// The host's file that is mounted there.
    pub mounted: String,
    pub is_proxied: bool,
    client: Client,
    text: String,
    pod: Value,
    /// The JSON pointer of `mounted`.
    pointer: String,
}

impl Manifest {
    /// `None` if this host does not run `client` as a static pod.
    pub fn read(host: &Host, dir: &Path, client: Client) -> Result<Option<Self>> {
        let file = dir.join(format!("kube-{client}.yaml"));
        let Some(text) = host.read_text(&file)? else { return Ok(None) };
        let pod: Value = parse_yaml(&text).with_context(|| file.display().to_string())?;
        let (kubeconfig, pointer, mounted) = kubeconfig_volume(&pod).with_context(|| {
            let file = file.display();
            format!("{file} is not supported: mount the file that its --kubeconfig names as a hostPath of its own")
        })?;
        let is_proxied = setup::leads_to_proxy(host, client, Path::new(&mounted));
        Ok(Some(Self { file, kubeconfig, mounted, is_proxied, client, text, pod, pointer }))
    }

    /// The host's file that it mounts, or did before it was edited.
    pub fn original(&self, host: &Host) -> Result<PathBuf> {
        if !self.is_proxied {
            return Ok(self.mounted.clone().into());
        }
        let in_pod = PathBuf::from(&self.kubeconfig);
        let original = match Setup::load(host, self.client).ok().flatten() {
            Some(Setup { started_with: Some(file), .. }) => Some(file),
            _ if host.has(&in_pod) => Some(in_pod),
            setup => setup.map(|setup| setup.kubeconfig),
        };
        original.with_context(|| {
            let Self { file, mounted, client, .. } = self;
            let record = client.setup_file();
            format!(
                "{} is lost, so the {client}'s own kubeconfig is not known: in {}, put its path in the place of {mounted}",
                record.display(),
                file.display()
            )
        })
    }

    pub fn image(&self) -> Option<&str> {
        self.pod.pointer("/spec/containers/0/image")?.as_str()
    }

    /// The time since the file was last modified.
    pub fn age(&self, host: &Host) -> Result<Duration> {
        Ok(host.path(&self.file).metadata()?.modified()?.elapsed().unwrap_or_default())
    }

    /// The manifest's text with `path` mounted as the kubeconfig. It tries each place where the old path is written,
    /// and keeps the edit that changes that one field alone.
    pub fn edited(&self, path: &str) -> Result<String> {
        let mut wanted = self.pod.clone();
        if let Some(field) = wanted.pointer_mut(&self.pointer) {
            *field = path.into();
        }
        let mut edits = self.text.match_indices(&self.mounted).map(|(start, old)| {
            let mut text = self.text.clone();
            text.replace_range(start..start + old.len(), path);
            text
        });
        edits.find(|text| parse_yaml::<Value>(text).is_ok_and(|pod| pod == wanted)).with_context(|| {
            let file = self.file.display();
            format!("cannot edit {file}: write the hostPath {} out plainly, with no anchor or escape", self.mounted)
        })
    }
}

/// The kubeconfig's path in the pod, and the pointer and value of its volume's path on the host.
fn kubeconfig_volume(pod: &Value) -> Option<(String, String, String)> {
    let container = pod.pointer("/spec/containers/0")?;
    let words = ["command", "args"].into_iter().filter_map(|key| container.get(key)?.as_array()).flatten();
    let words: Vec<_> = words.filter_map(Value::as_str).collect();
    let kubeconfig = last_flag(&words, "--kubeconfig")?;
    let mount = container.get("volumeMounts")?.as_array()?.iter().find(|mount| mount["mountPath"] == kubeconfig)?;
    let index = pod.pointer("/spec/volumes")?.as_array()?.iter().position(|volume| volume["name"] == mount["name"])?;
    let pointer = format!("/spec/volumes/{index}/hostPath/path");
    let mounted = pod.pointer(&pointer)?.as_str()?.into();
    Some((kubeconfig.into(), pointer, mounted))
}
