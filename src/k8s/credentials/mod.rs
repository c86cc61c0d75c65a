//! Who the client is, how to act as it upstream, and how to recognise it downstream.

mod callers;
mod certificate;
mod crypto;
pub mod keyring;
#[expect(clippy::disallowed_methods, reason = "only `Credentials::read` has it read files")]
mod kubeconfig;
mod loaded;
mod reloader;
pub mod serving;
mod time;
mod token;
mod upstream;

pub use self::callers::Acceptor;
pub use self::certificate::{CertificatePair, public_key};
pub use self::kubeconfig::ServerUrl;
pub use self::loaded::{Credentials, SERVICE_ACCOUNT_DIR, Source};
pub use self::reloader::Reloader;
pub use self::time::TrustedTime;
pub use self::upstream::{Handshake, SERVICE_NAME, Upstream};
