//! The kubelet's config file, with the drop-ins of its `--config-dir` laid over it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use crate::node::host::Host;

#[derive(Default)]
pub struct KubeletConfig(Map<String, Value>);

impl KubeletConfig {
    pub fn read(host: &Host, file: Option<&Path>, dir: Option<&Path>) -> Result<Self> {
        let mut config = Self(file.map(|file| settings(host, file)).transpose()?.unwrap_or_default());
        // A relative path is resolved against the file's directory in the main file only, not in a drop-in.
        if let Some((path, beside)) = config.text("staticPodPath").zip(file.and_then(Path::parent)) {
            config.0.insert("staticPodPath".into(), beside.join(path).to_string_lossy().into());
        }
        for drop_in in dir.map(|dir| drop_ins(host, dir)).transpose()?.unwrap_or_default() {
            config.0.extend(settings(host, &drop_in)?);
        }
        Ok(config)
    }

    /// A setting that is a string. An empty one counts as missing.
    pub fn text(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.as_str().filter(|text| !text.is_empty())
    }

    /// The name of the image verification policy, if it would make the kubelet pull an image of `repository` that is
    /// loaded already.
    pub fn policy_that_blocks(&self, repository: &str) -> Option<&str> {
        let allows = |pattern: &str| match pattern.strip_suffix('*') {
            Some(prefix) => repository.starts_with(prefix),
            None => pattern == repository,
        };
        let listed = self.0.get("preloadedImagesVerificationAllowlist").and_then(Value::as_array).into_iter().flatten();
        let is_listed = listed.filter_map(Value::as_str).any(allows);
        self.text("imagePullCredentialsVerificationPolicy")
            .filter(|&policy| policy == "AlwaysVerify" || (policy == "NeverVerifyAllowlistedImages" && !is_listed))
    }
}

fn settings(host: &Host, file: &Path) -> Result<Map<String, Value>> {
    let read = crate::base::disk::read_yaml::<Option<_>>(&host.path(file));
    read.map(Option::unwrap_or_default).with_context(|| format!("the kubelet's {}", file.display()))
}

/// In the kubelet's order: by name, with each subdirectory's files in that directory's place.
fn drop_ins(host: &Host, dir: &Path) -> Result<Vec<PathBuf>> {
    let entries = host.path(dir).read_dir().with_context(|| format!("the kubelet's {}", dir.display()))?;
    let mut entries: Vec<_> = entries.flatten().collect();
    entries.sort_by_key(std::fs::DirEntry::file_name);
    let mut files = Vec::new();
    for entry in entries {
        match dir.join(entry.file_name()) {
            path if entry.file_type().is_ok_and(|kind| kind.is_dir()) => files.extend(drop_ins(host, &path)?),
            path if path.as_os_str().as_encoded_bytes().ends_with(b".conf") => files.push(path),
            _ => {}
        }
    }
    Ok(files)
}
