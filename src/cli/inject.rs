use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};

use crate::base::terminal::plain;
use crate::base::version::RELEASE;
use crate::policy::injection::SidecarImage;
use crate::tools::inject::inject_all;

const MAX_INPUT_BYTES: u64 = 32 << 20;
const LOCAL_REPOSITORY: &str = "localhost/leasegate";

/// Add the sidecar to the pods in a file of manifests
///
/// It makes the change that the coordinator makes to a labelled pod, and prints the manifests. It names each pod that
/// it has to leave alone, and needs no cluster.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  leasegate inject operator.yaml | kubectl apply -f -")]
pub struct InjectArgs {
    /// YAML or JSON [default: standard input]
    file: Option<PathBuf>,
    /// The sidecar's image [default: that of this release]
    #[arg(long, visible_alias = "sidecar-image", value_name = "IMAGE", value_parser = image_name)]
    image: Option<String>,
}

pub fn run(args: &InjectArgs) -> anyhow::Result<ExitCode> {
    let path = args.file.as_deref().filter(|path| *path != Path::new("-"));
    let source = path.map_or("standard input".into(), |path| path.display().to_string());
    let repository = option_env!("LEASEGATE_IMAGE").unwrap_or(LOCAL_REPOSITORY);
    let name = args.image.clone().unwrap_or(format!("{repository}:{RELEASE}"));
    let image = SidecarImage { name, pull_secrets: Vec::new() };
    let file = read(path).and_then(|text| inject_all(&text, &image)).with_context(|| format!("cannot use {source}"))?;

    let mut warnings = file.warnings;
    if file.pods == 0 {
        warnings.push(format!("{source} holds no pod and no workload, so nothing is changed"));
    } else if args.image.is_none() && repository == LOCAL_REPOSITORY {
        warnings.push(format!("no node can pull {}; load it on each, or give --image", image.name));
    }
    for warning in warnings {
        eprintln!("Warning: {}", plain(&warning));
    }
    std::io::stdout().write_all(file.text.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

fn read(path: Option<&Path>) -> anyhow::Result<String> {
    let input: Box<dyn Read> = match path {
        Some(path) => Box::new(File::open(path)?),
        None => Box::new(std::io::stdin()),
    };
    let mut bytes = Vec::new();
    encoding_rs_io::DecodeReaderBytes::new(input).take(MAX_INPUT_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_INPUT_BYTES, "it is over {} MiB; split it", MAX_INPUT_BYTES >> 20);
    String::from_utf8(bytes).ok().context("it is not text; save it as UTF-8")
}

/// The API server would refuse every pod with a name that is empty or has spaces.
pub fn image_name(text: &str) -> anyhow::Result<String> {
    let is_name =
        !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./:@[]".contains(&byte));
    ensure!(is_name, "expected an image's name, such as REGISTRY/leasegate:{RELEASE}");
    Ok(text.into())
}
