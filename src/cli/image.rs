use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};

use crate::node::files::image;

/// Write a container image of this binary, with no Docker
///
/// The result is an OCI archive that holds only /leasegate, and is the same bytes each time. Load it with
/// `ctr -n k8s.io images import FILE`, or push it with `skopeo copy oci-archive:FILE docker://NAME`.
/// `leasegate install` loads its own image, and does not need this.
#[derive(clap::Args)]
pub struct ImageArgs {
    /// The archive to write, or - for standard output
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// The image's name and tag
    #[arg(long, default_value = concat!("localhost/leasegate:", env!("CARGO_PKG_VERSION")), value_parser = reference)]
    name: String,
    /// A leasegate to put in it, in place of this one; repeat it for an image of several architectures
    #[arg(long = "binary", value_name = "FILE")]
    binaries: Vec<PathBuf>,
}

pub async fn run(ImageArgs { output, name, binaries }: ImageArgs) -> anyhow::Result<ExitCode> {
    let mut archive = Vec::new();
    let read = |file: &PathBuf| std::fs::read(file).with_context(|| format!("cannot read {}", file.display()));
    let binaries: Vec<_> = if binaries.is_empty() {
        vec![image::own_binary()?]
    } else {
        binaries.iter().map(read).collect::<Result<_, _>>()?
    };
    let digest = image::write(&binaries.iter().map(Vec::as_slice).collect::<Vec<_>>(), &name, &mut archive)?;
    let failed = || format!("cannot write {}", output.display());
    if output.as_os_str() == "-" {
        ensure!(!std::io::stdout().is_terminal(), "an archive is not for a terminal: redirect it, or name a file");
        std::io::stdout().write_all(&archive)?;
    } else if output.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        // A device, pipe or link is written through, not replaced.
        std::fs::write(&output, archive).with_context(failed)?;
    } else {
        crate::base::disk::replace(&std::path::absolute(&output)?, &archive, 0o644).with_context(failed)?;
    }
    eprintln!("{name} {digest}");
    Ok(ExitCode::SUCCESS)
}

fn reference(text: &str) -> Result<String, &'static str> {
    let is_part = |part: &str, more| {
        !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || str::contains(more, c))
    };
    let (repository, tag) = text.rsplit_once(':').unwrap_or_default();
    let is_valid = is_part(repository, "._-/:") && repository == repository.to_lowercase() && is_part(tag, "._-");
    is_valid.then(|| text.into()).ok_or("expected a lower-case name and a tag, such as registry.example/leasegate:1")
}
