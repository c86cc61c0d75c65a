//! How a pod's containers come by their service account.

use std::path::Path;

use serde_json::Value;

use super::json::{containers, each};
use super::obstacle::Obstacle;

pub const ACCOUNT_DIR: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

#[derive(Clone, Copy, PartialEq)]
pub enum PodForm {
    /// The API server has yet to mount the service account.
    Manifest,
    Admitted,
}

pub enum AccountMount {
    /// The API server will mount it in each container that has nothing at its path, the sidecar included.
    Automatic,
    /// A container that lacks this mount has no token, and must gain none.
    Mounted(Value),
}

impl AccountMount {
    pub fn of(pod: &Value, form: PodForm) -> Result<Self, Obstacle> {
        let is_automatic = form == PodForm::Manifest && pod["spec"]["automountServiceAccountToken"] != false;
        let all = containers(pod).flat_map(|container| each(&container["volumeMounts"]));
        let mut mounts = all.filter(|mount| path_of(mount).starts_with(ACCOUNT_DIR));
        let Some(first) = mounts.clone().next() else {
            return if is_automatic { Ok(Self::Automatic) } else { Err(Obstacle::NoToken) };
        };
        let is_like_the_first = |mount: &Value| {
            let is_whole = mount["subPath"].is_null() && mount["subPathExpr"].is_null();
            is_at_the_usual_path(mount) && mount["name"] == first["name"] && is_whole
        };
        let account = Self::Mounted(first.clone());
        let is_mixed = is_automatic && !containers(pod).all(|container| account.is_used_by(container));
        let volume = each(&pod["spec"]["volumes"]).find(|volume| volume["name"] == first["name"]);
        let is_usual = mounts.all(is_like_the_first) && !is_mixed && volume.is_some_and(has_token_and_authority);
        if is_usual { Ok(account) } else { Err(Obstacle::OwnAccount) }
    }

    pub fn is_used_by(&self, container: &Value) -> bool {
        matches!(self, Self::Automatic) || each(&container["volumeMounts"]).any(is_at_the_usual_path)
    }

    pub fn real_mount(&self) -> Option<Value> {
        let Self::Mounted(mount) = self else { return None };
        Some(mount.clone())
    }
}

pub fn is_at_the_usual_path(mount: &Value) -> bool {
    path_of(mount) == Path::new(ACCOUNT_DIR)
}

fn path_of(mount: &Value) -> &Path {
    Path::new(mount["mountPath"].as_str().unwrap_or_default())
}

/// The sidecar copies only the top of the directory.
fn has_token_and_authority(volume: &Value) -> bool {
    let kinds = each(&volume["projected"]["sources"]).filter_map(Value::as_object).flat_map(|source| source.values());
    let files = kinds.flat_map(|kind| each(&kind["items"]).chain([kind])).filter_map(|file| file["path"].as_str());
    let files: Vec<_> = files.collect();
    files.contains(&"token") && files.contains(&"ca.crt") && !files.iter().any(|file| file.contains('/'))
}
