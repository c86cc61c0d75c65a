//! An OCI archive that holds this very binary and nothing else. The same binary always gives the same bytes.

use std::io::Write;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

/// Unlike its path, this still names the running program after an upgrade has replaced the file.
pub fn own_binary() -> Result<Vec<u8>> {
    std::fs::read("/proc/self/exe").context("cannot read leasegate's own binary")
}

pub fn require_static(binary: &[u8]) -> Result<()> {
    ensure!(
        needs_loader(binary) == Some(false),
        "this leasegate is linked dynamically, so it cannot run in an empty image: build it inside a checkout with \
         `cargo install --locked --path .`, which links statically, or use `leasegate install --systemd`"
    );
    Ok(())
}

/// Whether a 64-bit ELF file has a PT_INTERP segment.
fn needs_loader(elf: &[u8]) -> Option<bool> {
    let half = |at: usize| Some(usize::from(u16::from_ne_bytes(*elf.get(at..)?.first_chunk()?)));
    let table = usize::try_from(u64::from_ne_bytes(*elf.get(32..)?.first_chunk()?)).ok()?;
    let (size, count) = (half(54)?, half(56)?);
    let mut headers = elf.get(table..)?.chunks(size.max(1)).take(count);
    Some(headers.any(|header| header.starts_with(&3u32.to_ne_bytes())))
}

/// Writes the archive, and gives the image's digest.
pub fn write(binary: &[u8], name: &str, to: impl Write) -> Result<String> {
    require_static(binary)?;
    let platform = json!({"architecture": architecture()?, "os": "linux"});
    let mut layer = tar::Builder::new(Vec::new());
    append(&mut layer, "leasegate", 0o755, binary)?;
    let layer = Blob::new("application/vnd.oci.image.layer.v1.tar", layer.into_inner()?);

    let mut config = platform.clone();
    config["config"] = json!({"Entrypoint": ["/leasegate"], "Env": ["PATH=/"], "Labels": {
        "org.opencontainers.image.title": "leasegate",
        "org.opencontainers.image.version": env!("CARGO_PKG_VERSION"),
        "org.opencontainers.image.licenses": env!("CARGO_PKG_LICENSE"),
    }});
    config["rootfs"] = json!({"type": "layers", "diff_ids": [layer.digest()]});
    let config = Blob::new("application/vnd.oci.image.config.v1+json", config.to_string().into());
    let manifest = json!({
        "schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config.descriptor(), "layers": [layer.descriptor()],
    });
    let manifest = Blob::new(MANIFEST_TYPE, manifest.to_string().into());
    let mut entry = manifest.descriptor();
    entry["platform"] = platform;
    entry["annotations"] = json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});
    let index =
        json!({"schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json", "manifests": [entry]});

    let mut archive = tar::Builder::new(to);
    append(&mut archive, "oci-layout", 0o644, br#"{"imageLayoutVersion":"1.0.0"}"#)?;
    append(&mut archive, "index.json", 0o644, index.to_string().as_bytes())?;
    for blob in [&manifest, &config, &layer] {
        append(&mut archive, &format!("blobs/sha256/{}", blob.hash), 0o644, &blob.bytes)?;
    }
    archive.into_inner()?.flush()?;
    Ok(manifest.digest())
}

fn architecture() -> Result<&'static str> {
    Ok(match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        same @ ("s390x" | "riscv64") => same,
        other => bail!("there is no image for {other}: use `leasegate install --systemd`"),
    })
}

/// Owner and time are left at zero, so that nothing of this machine reaches the archive.
fn append(archive: &mut tar::Builder<impl Write>, path: &str, mode: u32, bytes: &[u8]) -> std::io::Result<()> {
    let mut header = tar::Header::new_ustar();
    header.set_entry_type(tar::EntryType::Regular);
    header.set_mode(mode);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(bytes.len() as u64);
    archive.append_data(&mut header, path, bytes)
}

struct Blob {
    media_type: &'static str,
    hash: String,
    bytes: Vec<u8>,
}

impl Blob {
    fn new(media_type: &'static str, bytes: Vec<u8>) -> Self {
        Self { media_type, hash: sha256(&bytes), bytes }
    }

    fn digest(&self) -> String {
        format!("sha256:{}", self.hash)
    }

    fn descriptor(&self) -> Value {
        json!({"mediaType": self.media_type, "digest": self.digest(), "size": self.bytes.len()})
    }
}

/// Enough of a hash to tell two versions of a file apart.
pub fn fingerprint(bytes: &[u8]) -> String {
    sha256(bytes).chars().take(12).collect()
}

fn sha256(bytes: &[u8]) -> String {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes);
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dynamically_linked_binary_is_refused_with_the_fix() {
        // Only the leasegate binary is linked statically; this test's own is not.
        let error = write(&own_binary().unwrap(), "a:b", Vec::new()).unwrap_err().to_string();
        assert!(error.contains("cargo install --locked --path .") && error.contains("--systemd"), "{error}");
    }
}
