//! Names the build, and links the program statically and with its rarely run code apart, however cargo was started.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

const SOURCES: [&str; 4] = ["Cargo.toml", "Cargo.lock", "build.rs", "src"];
/// What Rust's standard library asks the linker for.
const LIBRARIES: [&str; 7] = ["c", "dl", "gcc_s", "m", "pthread", "rt", "util"];
/// Modules, and parts of other functions' names, that a proxy at rest hardly runs.
const COLD_MODULES: [&str; 4] = ["cli", "coordinator", "node", "tools"];
const COLD_NAMES: [&str; 8] = [
    "deserialize_struct",
    "hickory",
    "hyper_util*client",
    "k8s_openapi",
    "kube_",
    "serde*private",
    "tungstenite",
    "visit_",
];

fn main() -> io::Result<()> {
    // The architecture is left out, so that a fleet of mixed machines shows one release as one build.
    let mut hasher = DefaultHasher::new();
    hasher.write(env::var("PROFILE").unwrap_or_default().as_bytes());
    for source in SOURCES {
        println!("cargo::rerun-if-changed={source}");
        hash(Path::new(source), &mut hasher)?;
    }
    println!("cargo::rustc-env=LEASEGATE_BUILD={:012x}", hasher.finish() >> 16);

    if env::var("TARGET").is_ok_and(|target| target.ends_with("-linux-gnu")) {
        let dir = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
        link_statically(&dir)?;
        // A linker of the builder's own choice, such as mold, may not take the script.
        if !env::var("CARGO_ENCODED_RUSTFLAGS").is_ok_and(|flags| flags.contains("-fuse-ld")) {
            group_cold_code(&dir)?;
        }
    }
    Ok(())
}

fn hash(path: &Path, hasher: &mut impl Hasher) -> io::Result<()> {
    if !path.is_dir() {
        hasher.write(path.as_os_str().as_encoded_bytes());
        hasher.write(&fs::read(path)?);
        return Ok(());
    }
    let mut entries = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    entries.sort();
    entries.iter().try_for_each(|entry| hash(entry, hasher))
}

/// The same file must run on any node and in an empty image. `crt-static` would do, but a package cannot ask for it,
/// and `cargo install --git` reads no `.cargo/config.toml`. So linker scripts stand in for the shared libraries.
fn link_statically(dir: &Path) -> io::Result<()> {
    for library in LIBRARIES {
        let maths = if library == "m" { "-l:libm.a" } else { "" };
        fs::write(dir.join(format!("lib{library}.so")), format!("GROUP({maths} -l:libc.a -lgcc_eh -lgcc)\n"))?;
    }
    println!("cargo::rustc-link-arg-bins=-L{}", dir.display());
    println!("cargo::rustc-link-arg-bins=-static-pie");
    Ok(())
}

/// The kernel maps code 64 KiB at a time, so functions that never run cost memory if they lie among those that do.
fn group_cold_code(dir: &Path) -> io::Result<()> {
    let modules = COLD_MODULES.map(|name| format!(".text.*leasegate{}{name}* .text.*leasegate..{name}*", name.len()));
    let patterns = [modules.join(" "), COLD_NAMES.map(|name| format!(".text.*{name}*")).join(" ")].join(" ");
    let script = dir.join("cold.ld");
    fs::write(&script, format!("SECTIONS {{ .text.cold : {{ *({patterns}) }} }} INSERT BEFORE .text;\n"))?;
    println!("cargo::rustc-link-arg-bins=-T{}", script.display());
    Ok(())
}
