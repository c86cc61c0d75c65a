//! Keeps the credentials in step with their files.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use jiff::Timestamp;
use tokio::time::Instant;

use super::certificate::Pin;
use super::{Credentials, Source};
use crate::disk::Stamp;
use crate::sync::Lock;

/// Bounds the disk reads that callers with unknown keys can cause.
const UNKNOWN_KEY_PAUSE: Duration = Duration::from_millis(100);
const EARLIER_KEYS: usize = 32;
const EARLIER_TOKENS: usize = 4;

pub struct Keeper {
    pub source: Source,
    current: ArcSwap<Credentials>,
    state: Lock<State>,
}

#[derive(Default)]
struct State {
    stamps: Vec<(std::path::PathBuf, Stamp)>,
    prompted: Option<Instant>,
    error: Option<String>,
    errors: u64,
}

impl Keeper {
    pub async fn new(source: Source) -> anyhow::Result<Arc<Self>> {
        let current = Credentials::load(&source).await?.into();
        Ok(Arc::new(Self { source, current, state: Lock::default() }))
    }

    pub fn current(&self) -> Arc<Credentials> {
        self.current.load_full()
    }

    /// Why the last change was not applied, and how many have not been.
    pub fn errors(&self) -> (Option<String>, u64) {
        let state = self.state.lock();
        (state.error.clone(), state.errors)
    }

    /// Whether this is the client's key. The kubelet may use a new one before we have looked, so look again.
    pub fn recognises(&self, public_key: &[u8]) -> bool {
        let known = || self.current.load().is_client_key(public_key, Timestamp::now());
        known() || {
            let mut state = self.state.lock();
            if state.prompted.is_none_or(|last| last.elapsed() >= UNKNOWN_KEY_PAUSE) {
                state.prompted = Some(Instant::now());
                drop(state);
                self.reload();
            }
            known()
        }
    }

    /// Applies any change on disk. One that cannot be used leaves the last good credentials in force.
    pub fn reload(&self) {
        let mut state = self.state.lock();
        if !state.stamps.is_empty() && state.stamps.iter().all(|(path, stamp)| Stamp::of(path) == *stamp) {
            return;
        }
        let old = self.current();
        // Stamped before the read, so that a change during it is seen next time.
        let mut stamps: Vec<_> = old.files.iter().map(|path| (path.clone(), Stamp::of(path))).collect();
        let read = Credentials::read(&self.source);
        // A file that is newly named has no stamp from before the read, and a failed read does not say which it was.
        if !read.as_ref().is_ok_and(|new| new.files == old.files) {
            stamps.clear();
        }
        state.stamps = stamps;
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
        state.errors += u64::from(error.is_some() && error != state.error);
        state.error = error;
    }
}

fn inherit(mut new: Credentials, old: &Credentials) -> Credentials {
    if new.upstream.is_same(&old.upstream) {
        new.upstream = old.upstream.clone();
    } else {
        tracing::info!("the CA or the client certificate changed; new requests use the new one");
    }
    let (now, subject) = (Timestamp::now(), new.pins.last().map(|current| current.subject.clone()));
    let still_good = |pin: &&Pin| Some(&pin.subject) == subject.as_ref() && now <= pin.expires;
    let is_new = |pin: &&Pin| !new.pins.iter().any(|known| known.public_key == pin.public_key);
    let earlier = old.pins.iter().rev().filter(still_good).filter(is_new).take(EARLIER_KEYS);
    let mut earlier: Vec<_> = earlier.map(|pin| Pin { current: false, ..pin.clone() }).collect();
    earlier.reverse();
    new.pins.splice(..0, earlier);
    if new.client == old.client {
        let earlier = old.token.fixed.iter().chain(&old.token.earlier).filter(|token| !new.token.is_own(token));
        new.token.earlier = earlier.take(EARLIER_TOKENS).cloned().collect();
    }
    new
}
