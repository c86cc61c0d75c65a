//! Keeps the credentials in step with their files.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};

use super::certificate::Pin;
use super::{Credentials, Source, keyring};
use crate::base::disk::{Stamp, offload};
use crate::base::handover::Handover;

/// The least time between checks of the files. It bounds the disk reads that callers with unknown keys can cause.
const CHECK_SPACING: Duration = Duration::from_millis(100);
/// How long a caller with an unknown key waits for a disk that does not answer.
const UNKNOWN_KEY_TIMEOUT: Duration = Duration::from_secs(3);
const EARLIER_KEYS: usize = 32;
const EARLIER_TOKENS: usize = 4;
const NOTE: &str = "credentials";

pub struct Reloader {
    pub source: Source,
    current: ArcSwap<Credentials>,
    handover: Handover,
    /// Held for the whole of a check of the files, so that a hung disk costs one thread.
    last_check: Arc<tokio::sync::Mutex<FileCheck>>,
    errors: Mutex<ReloadErrors>,
}

#[derive(Default)]
struct FileCheck {
    began: Option<Instant>,
    stamps: Vec<(PathBuf, Stamp)>,
}

#[derive(Default)]
struct ReloadErrors {
    last: Option<String>,
    count: u64,
}

impl Reloader {
    pub async fn new(source: Source) -> anyhow::Result<Arc<Self>> {
        Self::take_over(source, Handover::default()).await
    }

    /// Starts from a predecessor's credentials if there are any, and otherwise from the files.
    pub async fn take_over(source: Source, handover: Handover) -> anyhow::Result<Arc<Self>> {
        let current = match handover.recall(NOTE).and_then(|material| Credentials::new(material).ok()) {
            Some(inherited) => Arc::new(inherited),
            None => Credentials::load(&source).await?,
        };
        handover.keep(NOTE, current.to_note());
        let current = current.into();
        Ok(Arc::new(Self { source, current, handover, last_check: Arc::default(), errors: Mutex::default() }))
    }

    /// Takes in the keys that an earlier proxy left in `dir`. Call it before anything uses the credentials.
    #[expect(clippy::disallowed_methods, reason = "offloaded")]
    pub async fn recall_keys(&self, dir: PathBuf) -> anyhow::Result<()> {
        let current = self.current();
        let Some(note) = current.to_note() else { return Ok(()) };
        let mut new = Credentials::new(serde_json::from_value(note)?)?;
        keep_earlier_keys(&mut new, &offload(move || keyring::read(&dir, &current)).await);
        self.handover.keep(NOTE, new.to_note());
        self.current.store(Arc::new(new));
        Ok(())
    }

    pub fn current(&self) -> Arc<Credentials> {
        self.current.load_full()
    }

    /// Why the last change was not applied, and how many have not been.
    pub fn errors(&self) -> (Option<String>, u64) {
        let errors = self.errors.lock();
        (errors.last.clone(), errors.count)
    }

    /// Whether this is the client's key. The kubelet may use a new one at once, so an unknown key prompts a reload.
    pub async fn recognises(self: &Arc<Self>, public_key: &[u8]) -> bool {
        let known = || self.current.load().is_client_key(public_key, Timestamp::now());
        known() || {
            _ = timeout(UNKNOWN_KEY_TIMEOUT, self.reload()).await;
            known()
        }
    }

    /// Applies any change that is on disk now. Callers that come together share one check of the files.
    #[expect(clippy::disallowed_methods, reason = "offloaded")]
    pub async fn reload(self: &Arc<Self>) {
        let asked = Instant::now();
        let mut check = self.last_check.clone().lock_owned().await;
        match check.began {
            Some(began) if began > asked => return,
            Some(began) => sleep_until(began + CHECK_SPACING).await,
            None => {}
        }
        check.began = Some(Instant::now());
        let this = self.clone();
        offload(move || {
            let unchanged = !check.stamps.is_empty() && check.stamps.iter().all(|(path, was)| Stamp::of(path) == *was);
            if !unchanged {
                check.stamps = this.read();
            }
            // A plugin's token changes with no file.
            let current = this.current();
            if !unchanged || current.runs_plugin {
                this.handover.keep(NOTE, current.to_note());
            }
        })
        .await;
    }

    /// A change that cannot be used leaves the last good credentials in force. Returns the stamps of what was read.
    #[expect(clippy::disallowed_methods, reason = "clippy.toml lists this function")]
    fn read(&self) -> Vec<(PathBuf, Stamp)> {
        let old = self.current();
        // Stamped before the read, so that a change during it is seen next time.
        let mut stamps: Vec<_> = old.files.iter().map(|path| (path.clone(), Stamp::of(path))).collect();
        let read = Credentials::read(&self.source);
        // A file that is newly named has no stamp from before the read, and a failed read does not say which it was.
        if !read.as_ref().is_ok_and(|new| new.files == old.files) {
            stamps.clear();
        }
        let error = match read {
            Ok(new) if new.problem.is_some() && old.problem.is_none() => new.problem,
            // The client's connections would change from carrying a certificate to not, under running requests.
            Ok(new) if new.uses_certificate != old.uses_certificate => {
                Some("the kubeconfig changed between a certificate and a token; restart the proxy to use it".into())
            }
            Ok(new) => {
                self.current.store(Arc::new(inherit(new, &old)));
                None
            }
            Err(error) => Some(format!("{error:#}")),
        };
        let error = error.map(|error| format!("keeping the last good credentials: {error}"));
        let mut errors = self.errors.lock();
        if error.is_some() && error != errors.last {
            errors.count += 1;
        }
        errors.last = error;
        stamps
    }
}

fn inherit(mut new: Credentials, old: &Credentials) -> Credentials {
    if new.upstream.is_same(&old.upstream) {
        new.upstream = old.upstream.clone();
    } else {
        tracing::info!("the CA or the client certificate changed; new requests use the new one");
    }
    keep_earlier_keys(&mut new, &old.pins);
    if new.client == old.client {
        new.token.keep_plugin_of(&old.token);
        let earlier = old.token.fixed.iter().chain(&old.token.earlier).filter(|token| !new.token.is_own(token));
        new.token.earlier = earlier.take(EARLIER_TOKENS).cloned().collect();
    }
    new
}

fn keep_earlier_keys(new: &mut Credentials, pins: &[Pin]) {
    let now = Timestamp::now();
    let subject = new.pins.last().map(|current| current.subject.clone());
    let still_good = |pin: &&Pin| Some(&pin.subject) == subject.as_ref() && now <= pin.expires;
    let is_new = |pin: &&Pin| !new.pins.iter().any(|known| known.public_key == pin.public_key);
    let earlier = pins.iter().rev().filter(still_good).filter(is_new).take(EARLIER_KEYS);
    let mut earlier: Vec<_> = earlier.map(|pin| Pin { current: false, ..pin.clone() }).collect();
    earlier.reverse();
    new.pins.splice(..0, earlier);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tools::mock::{Authority, KubeconfigBuilder};

    const TIMEOUT: Duration = Duration::from_secs(20);

    /// Gives the kubeconfig in `dir` a new key, and returns that.
    fn rotate(dir: &std::path::Path) -> Vec<u8> {
        let ca = Authority::new("test").unwrap();
        let kubeconfig =
            KubeconfigBuilder::new(([127, 0, 0, 1], 1).into(), &ca).certificate(&ca.client("user").unwrap());
        crate::base::disk::replace(&dir.join("config"), kubeconfig.to_string().as_bytes(), 0o600).unwrap();
        Credentials::read(&Source::file(dir.join("config"))).unwrap().pins[0].public_key.clone()
    }

    #[tokio::test]
    async fn a_successor_knows_the_current_and_the_earlier_key_with_no_file() {
        let dir = tempfile::tempdir().unwrap();
        let handover = Handover::default();
        let start = || timeout(TIMEOUT, Reloader::take_over(Source::file(dir.path().join("config")), handover.clone()));
        let earlier = rotate(dir.path());
        let first = start().await.unwrap().unwrap();
        let current = rotate(dir.path());
        timeout(TIMEOUT, first.reload()).await.unwrap();
        std::fs::remove_file(dir.path().join("config")).unwrap();

        let inherited = start().await.unwrap().unwrap().current();
        assert!([earlier, current].iter().all(|key| inherited.is_client_key(key, Timestamp::now())));
        assert!(inherited.upstream.is_same(&first.current().upstream));
    }

    #[tokio::test(start_paused = true)]
    async fn unknown_keys_share_a_check_and_none_misses_a_change_before_it() {
        let dir = tempfile::tempdir().unwrap();
        rotate(dir.path());
        let reloader = Reloader::new(Source::file(dir.path().join("config"))).await.unwrap();
        assert!(!reloader.recognises(b"unknown").await);
        let start = Instant::now();
        let next = rotate(dir.path());
        let answers = futures_util::future::join_all((0..100).map(|_| reloader.recognises(&next))).await;
        assert_eq!((answers, start.elapsed()), (vec![true; 100], CHECK_SPACING));

        futures_util::future::join_all((0..100).map(|_| reloader.recognises(b"unknown"))).await;
        assert_eq!(start.elapsed(), 2 * CHECK_SPACING);
    }

    #[tokio::test(start_paused = true)]
    async fn while_a_check_hangs_the_client_is_let_in_at_once_and_an_unknown_key_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let key = rotate(dir.path());
        let reloader = Reloader::new(Source::file(dir.path().join("config"))).await.unwrap();
        let _hung = reloader.last_check.lock().await;
        let start = Instant::now();
        assert!(reloader.recognises(&key).await && start.elapsed().is_zero());
        assert!(!timeout(TIMEOUT, reloader.recognises(b"unknown")).await.unwrap());
    }
}
