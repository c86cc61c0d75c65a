//! Names the build, and links the program statically, however cargo was started.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

const SOURCES: [&str; 4] = ["Cargo.toml", "Cargo.lock", "build.rs", "src"];
/// What Rust's standard library asks the linker for.
const LIBRARIES: [&str; 7] = ["c", "dl", "gcc_s", "m", "pthread", "rt", "util"];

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
        link_statically(&PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default()))?;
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
