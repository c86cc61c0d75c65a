//! Mock API servers on loopback, for the demo and for tests that need no root.
//!
//! A [`Cluster`] is a store with its authorities and access rules. Its [`Server`]s run on the caller's tokio runtime,
//! fail on demand, and stop when the cluster is dropped. A [`Caller`] stands in for a kubelet.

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
pub use self::caller::{Caller, Login, Protocol};
pub use self::cluster::Cluster;
pub use self::kubeconfig::Kubeconfig;
pub use self::lease::{PROTOBUF, from_protobuf, lease, lease_path, to_protobuf};
pub use self::pki::{Authority, Identity, pem};
pub use self::received::ReceivedRequest;
pub use self::reply::{MockBody, full};
pub use self::script::{Action, Script};
pub use self::server::Server;
pub use self::state::Fault;
pub use self::tls::server_config;
