//! An OCI archive that holds a leasegate binary and nothing else. The same binary always gives the same bytes.

use std::io::Write;

use anyhow::{Context, Result, bail, ensure};
use object::Endianness;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader};
use serde_json::{Value, json};

const INDEX_TYPE: &str = "application/vnd.oci.image.index.v1+json";
const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

/// Reads /proc/self/exe, which still names the running program after an upgrade has replaced the file.
pub fn own_binary() -> Result<Vec<u8>> {
    std::fs::read("/proc/self/exe").context("cannot read leasegate's own binary")
}

pub fn require_static(binary: &[u8]) -> Result<()> {
    ensure!(
        needs_loader(binary).is_ok_and(|needs| !needs),
        "this leasegate is no static 64-bit program, so it cannot run in an empty image: use a release's, or one \
         that `cargo install --locked` has built, or `leasegate install --systemd`"
    );
    Ok(())
}

/// Fails unless `binary` is a 64-bit ELF file.
fn needs_loader(binary: &[u8]) -> object::Result<bool> {
    let header = FileHeader64::<Endianness>::parse(binary)?;
    let endian = header.endian()?;
    Ok(header.program_headers(endian, binary)?.iter().any(|segment| segment.p_type(endian) == elf::PT_INTERP))
}

/// Writes the archive, and gives the image's digest. Several binaries make one image for all their architectures.
pub fn write(binaries: &[&[u8]], name: &str, to: impl Write) -> Result<String> {
    write_labelled(binaries, name, None, to)
}

/// The image of a static pod. From Kubernetes 1.35, a pod must pull any image whose ID the kubelet has ever pulled. The
/// ID is a hash of the config, so a label there gives this one an ID that no published image has.
pub fn write_local(binary: &[u8], name: &str, to: impl Write) -> Result<String> {
    write_labelled(&[binary], name, Some(name), to)
}

fn write_labelled(binaries: &[&[u8]], name: &str, local: Option<&str>, to: impl Write) -> Result<String> {
    let mut blobs = Vec::new();
    let mut entries = Vec::<Value>::new();
    for binary in binaries {
        let (entry, parts) = image(binary, local)?;
        let is_new = entries.iter().all(|other| other["platform"] != entry["platform"]);
        ensure!(is_new, "two of the binaries are for {}: give one for each", entry["platform"]["architecture"]);
        entries.push(entry);
        blobs.extend(parts);
    }
    let index =
        |entries: &[Value]| json!({"schemaVersion": 2, "mediaType": INDEX_TYPE, "manifests": entries}).to_string();
    let mut entry = match &entries[..] {
        [only] => only.clone(),
        several => {
            let list = Blob::new(INDEX_TYPE, index(several).into());
            let entry = list.descriptor();
            blobs.push(list);
            entry
        }
    };
    entry["annotations"] = json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});
    let digest = entry["digest"].as_str().unwrap_or_default().to_owned();

    let mut archive = tar::Builder::new(to);
    append(&mut archive, "oci-layout", 0o644, br#"{"imageLayoutVersion":"1.0.0"}"#)?;
    append(&mut archive, "index.json", 0o644, index(&[entry]).as_bytes())?;
    for blob in &blobs {
        append(&mut archive, &format!("blobs/sha256/{}", blob.hash), 0o644, &blob.bytes)?;
    }
    archive.into_inner()?.flush()?;
    Ok(digest)
}

/// The image of one binary: its entry for an index, and its manifest, config and layer.
fn image(binary: &[u8], local: Option<&str>) -> Result<(Value, [Blob; 3])> {
    require_static(binary)?;
    let platform = json!({"architecture": architecture(binary)?, "os": "linux"});
    let mut layer = tar::Builder::new(Vec::new());
    append(&mut layer, "leasegate", 0o755, binary)?;
    let layer = Blob::new("application/vnd.oci.image.layer.v1.tar", layer.into_inner()?);

    let mut config = platform.clone();
    config["config"] = json!({"Entrypoint": ["/leasegate"], "Env": ["PATH=/"], "Labels": {
        "org.opencontainers.image.title": "leasegate",
        "org.opencontainers.image.version": env!("CARGO_PKG_VERSION"),
        "org.opencontainers.image.licenses": env!("CARGO_PKG_LICENSE"),
    }});
    if let Some(name) = local {
        config["config"]["Labels"]["leasegate/local"] = name.into();
    }
    config["rootfs"] = json!({"type": "layers", "diff_ids": [layer.digest()]});
    let config = Blob::new("application/vnd.oci.image.config.v1+json", config.to_string().into());
    let manifest = json!({
        "schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config.descriptor(), "layers": [layer.descriptor()],
    });
    let manifest = Blob::new(MANIFEST_TYPE, manifest.to_string().into());
    let mut entry = manifest.descriptor();
    entry["platform"] = platform;
    Ok((entry, [manifest, config, layer]))
}

/// The name that OCI gives to the binary's architecture.
fn architecture(binary: &[u8]) -> Result<&'static str> {
    let header = FileHeader64::<Endianness>::parse(binary).map_err(anyhow::Error::msg)?;
    let endian = header.endian().map_err(anyhow::Error::msg)?;
    Ok(match (header.e_machine(endian), endian) {
        (elf::EM_X86_64, Endianness::Little) => "amd64",
        (elf::EM_AARCH64, Endianness::Little) => "arm64",
        (elf::EM_PPC64, Endianness::Little) => "ppc64le",
        (elf::EM_S390, Endianness::Big) => "s390x",
        (elf::EM_RISCV, Endianness::Little) => "riscv64",
        _ => bail!("there is no image for this binary's architecture: use `leasegate install --systemd`"),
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
        let error = write(&[&own_binary().unwrap()], "a:b", Vec::new()).unwrap_err().to_string();
        assert!(error.contains("cargo install --locked") && error.contains("--systemd"), "{error}");
    }

    #[test]
    fn a_file_that_is_no_whole_64_bit_program_is_refused() {
        let binary = own_binary().unwrap();
        let elf32 = [b"\x7fELF\x01\x01\x01".as_slice(), &[0; 57]].concat();
        for bytes in [&[][..], &[0; 64], &elf32, &binary[..100]] {
            assert!(require_static(bytes).is_err());
        }
    }
}
