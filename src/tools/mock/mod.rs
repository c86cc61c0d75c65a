//! Mock API servers on loopback, for the demo and for tests that need no root.
//!
//! A [`MockCluster`] is a store with its authorities and access rules. Its [`MockServer`]s run on the caller's tokio runtime,
//! fail on demand, and stop when the cluster is dropped. A [`MockCaller`] stands in for a kubelet.

mod access;
mod api;
mod caller;
mod cluster;
mod kubeconfig;
mod lease;
mod pki;
mod received;
mod reply;
mod script;
mod server;
mod state;
mod store;
mod streams;
mod tls;

pub use self::access::Discovery;
pub use self::caller::{Login, MockCaller, Protocol};
pub use self::cluster::MockCluster;
pub use self::kubeconfig::KubeconfigBuilder;
pub use self::lease::{PROTOBUF, from_protobuf, lease, lease_path, to_protobuf};
pub use self::pki::{Authority, Identity, pem};
pub use self::received::ReceivedRequest;
pub use self::reply::{MockBody, full};
pub use self::script::{Action, Script};
pub use self::server::MockServer;
pub use self::state::MockFault;
pub use self::tls::server_config;
