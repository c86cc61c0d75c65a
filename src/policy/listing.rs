//! The shape that the documents in the cluster's ConfigMap share: a `version`, and one list.

use anyhow::{bail, ensure};
use serde_json::Value;

pub const VERSION: u32 = 1;

/// The document is sound, and of a format that this release must neither read nor overwrite.
#[derive(Debug, thiserror::Error)]
#[error("it has `version` {0}, and this leasegate knows only version {VERSION}; use a newer leasegate")]
pub struct UnknownVersion(String);

/// The entries under `key`. A person may have written `text`, so it may be YAML, empty, or without a `version`.
pub fn entries(text: &str, key: &str) -> anyhow::Result<Vec<Value>> {
    let text = text.trim_start_matches('\u{feff}');
    if text.trim().is_empty() {
        return Ok(Vec::new());
    }
    let mut document: Value = serde_json::from_str(text).or_else(|_| crate::base::disk::parse_yaml(text))?;
    ensure!(document.is_object(), "it is not a JSON object");
    let version = &document["version"];
    if !version.is_null() && version != VERSION {
        bail!(UnknownVersion(version.to_string().chars().take(32).collect()));
    }
    match document[key].take() {
        Value::Null => Ok(Vec::new()),
        Value::Array(entries) => Ok(entries),
        _ => bail!("its `{key}` is not a list"),
    }
}
