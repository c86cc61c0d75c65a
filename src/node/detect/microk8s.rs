//! MicroK8s runs every component in one service, kubelite, which reads each one's flags from a file in `args`.
//!
//! kubelite expands variables in those files. So a client's `--kubeconfig` gains a variable at its end, which is empty
//! unless the drop-in has chosen the proxy, and then names a link to the proxy's kubeconfig. A file with that edit still
//! works with no leasegate, as it must: `microk8s join` copies it to other nodes, and a snap revert brings an old one back.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::node::client::{Client, MICROK8S_DATA};
use crate::node::host::Host;

pub const COMMON: &str = "/var/snap/microk8s/common";
const SNAP: &str = "/snap/microk8s/current";
/// The variable's value for a client that goes through the proxy.
pub const SUFFIX: &str = ".leasegate";

pub struct KubeliteArgs {
    pub file: PathBuf,
    client: Client,
    pub text: String,
}

pub fn variable(client: Client) -> String {
    format!("LEASEGATE_{client}").to_uppercase().replace('-', "_")
}

pub fn link(kubeconfig: &Path) -> PathBuf {
    let mut link = kubeconfig.as_os_str().to_owned();
    link.push(SUFFIX);
    link.into()
}

/// A worker's kubelite starts no controller manager and no scheduler.
pub fn is_worker(host: &Host) -> bool {
    host.has(Path::new(MICROK8S_DATA).join("var/lock/clustered.lock"))
}

/// A strictly confined snap can read only its own directories.
pub fn is_strict(host: &Host) -> bool {
    let manifest =
        crate::base::disk::read_yaml::<serde_json::Value>(&host.path(Path::new(SNAP).join("meta/snap.yaml")));
    manifest.is_ok_and(|manifest| manifest["confinement"] == "strict")
}

impl KubeliteArgs {
    pub fn read(host: &Host, client: Client) -> Result<Self> {
        let name = if client == Client::Kubelet { client.to_string() } else { format!("kube-{client}") };
        let file = Path::new(MICROK8S_DATA).join("args").join(name);
        let bytes =
            host.read(&file)?.with_context(|| format!("{} is missing: is MicroK8s installed?", file.display()))?;
        // One character for each byte, so that an edit keeps whatever encoding a comment is in.
        Ok(Self { file, client, text: bytes.into_iter().map(char::from).collect() })
    }

    pub fn bytes(text: &str) -> Vec<u8> {
        text.chars().filter_map(|c| u8::try_from(c).ok()).collect()
    }

    /// The arguments as kubelite would pass them on with no leasegate. Paths lead through `current`, so they outlast a
    /// refresh of the snap.
    pub fn arguments(&self) -> Vec<String> {
        let text = String::from_utf8_lossy(&Self::bytes(&self.without_variable())).replace(['"', '\''], "");
        let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        let expand = |word: &str| {
            let known = [("SNAP_DATA", MICROK8S_DATA), ("SNAP_COMMON", COMMON), ("SNAP", SNAP)];
            known.iter().fold(word.to_owned(), |word, (name, value)| {
                word.replace(&format!("${{{name}}}"), value).replace(&format!("${name}/"), &format!("{value}/"))
            })
        };
        lines.flat_map(|line| line.split(' ')).map(expand).collect()
    }

    pub fn without_variable(&self) -> String {
        self.text.replace(&self.reference(), "")
    }

    /// The file's text with the variable at the end of the last `--kubeconfig`'s value.
    pub fn with_variable(&self) -> Result<String> {
        let mut text = self.without_variable();
        let mut at = 0;
        let mut end = None;
        let mut is_value = false;
        for line in text.split_inclusive('\n') {
            for word in line.split_inclusive(' ') {
                let bare = word.trim_ascii().replace(['"', '\''], "");
                if !line.trim_ascii_start().starts_with('#') && !bare.is_empty() {
                    if is_value || bare.starts_with("--kubeconfig=") {
                        end = Some(at + word.trim_ascii_end().len());
                    }
                    is_value = bare == "--kubeconfig";
                }
                at += word.len();
            }
        }
        ensure!(end.is_some(), "{} names no --kubeconfig: add the line that MicroK8s ships", self.file.display());
        text.insert_str(end.unwrap_or_default(), &self.reference());
        Ok(text)
    }

    fn reference(&self) -> String {
        format!("${{{}}}", variable(self.client))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variable_goes_after_the_last_kubeconfig_however_that_is_written_and_comes_out_again() {
        for marked in [
            "--kubeconfig=${SNAP_DATA}/k|\n--v=2\n",
            "--kubeconfig=/old\r\n  --v=2 --kubeconfig \"$SNAP_DATA/k\"| --a=b\r\n# --kubeconfig=/caf\u{e9}\r\n",
            "--authentication-kubeconfig=/other\n--kubeconfig\n'${SNAP_DATA}/k'|",
        ] {
            let args = |text| KubeliteArgs { file: PathBuf::new(), client: Client::ControllerManager, text };
            let plain = marked.replace('|', "");
            let edited = marked.replace('|', "${LEASEGATE_CONTROLLER_MANAGER}");
            for args in [args(plain.clone()), args(edited.clone())] {
                assert_eq!((args.with_variable().unwrap(), args.without_variable()), (edited.clone(), plain.clone()));
                assert!(args.arguments().iter().any(|word| word.ends_with("/var/snap/microk8s/current/k")), "{marked}");
            }
        }
    }
}
