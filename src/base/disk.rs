//! Reading and replacing small files. Any of it can wait for ever, so the proxy does it through [`offload`].

use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::anyhow;
use serde::de::DeserializeOwned;

/// Far above any kubeconfig or CA bundle, and low enough that a wrong path is refused at once.
const READ_LIMIT: u64 = 8 << 20;
const CACHE_BINARY_EVERY: Duration = Duration::from_secs(60);

/// Runs `work` on another thread, and passes on its panic.
///
/// A thread that is stuck on a disk cannot be called back, so a caller waits for one piece of work before it starts
/// the next, and never behind a timeout that would let threads pile up.
pub async fn offload<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down.
        Err(Err(_)) => std::future::pending().await,
    }
}

pub async fn keep_binary_cached() {
    loop {
        _ = offload(cache_own_binary).await;
        tokio::time::sleep(CACHE_BINARY_EVERY).await;
    }
}

/// Asks the kernel to bring this program's whole file into its cache. Code that first runs during a fault would
/// otherwise be read from the disk at the worst moment. Unlike locking the pages, this needs no capability.
fn cache_own_binary() -> io::Result<()> {
    /// The kernel reads no more than a disk's read-ahead for one call, and this is the usual one.
    const STEP: u64 = 128 << 10;
    let file = File::open("/proc/self/exe")?;
    for offset in (0..file.metadata()?.len()).step_by(STEP as usize) {
        rustix::fs::fadvise(&file, offset, STEP.try_into().ok(), rustix::fs::Advice::WillNeed)?;
    }
    Ok(())
}

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(READ_LIMIT + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > READ_LIMIT {
        return Err(io::Error::other(format!("it is larger than the limit of {} MiB", READ_LIMIT >> 20)));
    }
    Ok(bytes)
}

/// Reads a YAML or JSON file, in any Unicode encoding that it marks.
pub fn read_yaml<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    from_yaml(&read(path)?)
}

pub fn parse_yaml<T: DeserializeOwned>(text: &str) -> anyhow::Result<T> {
    from_yaml(text.as_bytes())
}

/// As for the kubelet and kubectl, only the first document counts, and of a key that is given twice the last.
fn from_yaml<T: DeserializeOwned>(bytes: &[u8]) -> anyhow::Result<T> {
    let options = serde_saphyr::options! { duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins };
    let first = serde_saphyr::read_with_options(&mut &*bytes, options).next();
    first.unwrap_or_else(|| serde_saphyr::from_str("")).map_err(|error| syntax_error(&error, bytes))
}

/// Gives the place only: the parser's own message quotes the file, which may hold a key.
fn syntax_error(error: &serde_saphyr::Error, bytes: &[u8]) -> anyhow::Error {
    let place = error.location().map(|at| format!(" at line {}, column {}", at.line(), at.column()));
    let text = String::from_utf8_lossy(bytes);
    let line = error.location().and_then(|at| text.lines().nth(usize::try_from(at.line()).ok()?.checked_sub(1)?));
    let hint = match line.unwrap_or_default() {
        line if line.contains('\t') => "replace the tab there with spaces",
        line if line.contains('\u{a0}') => "replace the non-breaking space there with a plain one",
        _ => "check the indentation, the colons and the kind of value there",
    };
    anyhow!("it is not valid YAML or JSON of the expected shape{}; {hint}", place.unwrap_or_default())
}

/// After a crash at any moment, `path` holds either its old content or `bytes`.
pub fn replace(path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // The leading dot keeps a kubelet from taking a half-written manifest for a pod.
    let mut file = tempfile::Builder::new().prefix(".leasegate-").tempfile_in(dir)?;
    file.write_all(bytes)?;
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(dir)?.sync_all()
}

/// `path` without symbolic links, as a host whose root directory is `root` would name it, whether or not it exists.
pub fn resolve(root: &Path, path: &Path) -> PathBuf {
    let parts = |path: &Path| path.iter().rev().map(PathBuf::from).collect::<Vec<_>>();
    let mut done = PathBuf::new();
    let mut rest = parts(path);
    let mut links_left = 40;
    while let Some(part) = rest.pop() {
        match part.to_str() {
            Some("/") => done.clear(),
            Some(".") => {}
            Some("..") => {
                done.pop();
            }
            _ => match std::fs::read_link(root.join(&done).join(&part)) {
                Ok(target) if links_left > 0 => {
                    links_left -= 1;
                    rest.extend(parts(&target));
                }
                _ => done.push(part),
            },
        }
    }
    Path::new("/").join(done)
}

/// Where this process finds `path` of the host whose root directory is `root`. No link leads out of `root`.
pub fn below(root: &Path, path: &Path) -> PathBuf {
    root.join(resolve(root, path).components().skip(1).collect::<PathBuf>())
}

/// Changes whenever the file does, at the price of one `stat`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp(Option<(u64, u64, i64, i64)>);

impl Stamp {
    pub fn of(path: &Path) -> Self {
        Self(path.metadata().ok().map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec())))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_the_first_document_is_read() {
        for rest in ["---", "---\n", "---\r\n# note\r\n---\r\n", "...\n", "---\na: 2\n", "---\n}torn: [\n"] {
            assert_eq!(parse_yaml::<Value>(&format!("---\na: 1\n{rest}")).unwrap(), json!({"a": 1}), "{rest:?}");
        }
        assert_eq!(parse_yaml::<Value>("# note\n---\n").unwrap(), Value::Null);
    }

    #[test]
    fn a_tab_is_blamed_only_where_there_is_one() {
        let error = |text| parse_yaml::<Value>(text).unwrap_err().to_string();
        assert!(error("a:\n\tb: 1\n").contains("the tab"));
        assert!(!error("a: 1\n b: [\n").contains("tab"));
    }
}
