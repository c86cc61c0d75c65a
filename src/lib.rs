//! leasegate keeps a node's Lease fresh, and its watches alive, while API servers fail or are replaced.
//!
//! The command line is the interface; this library has no stable items besides [`main`].
//!
//! # Glossary
//! - **client**: the one program whose kubeconfig the proxy serves, usually the kubelet.
//! - **stranger**: any other caller on the listener. It keeps its own identity.
//! - **backend**: one API server address. The **active** backend takes new requests.
//! - **entry**: the kubeconfig's own server, often a floating address that hides one of the others.
//! - **lease request**: a request about one Lease. A **renewal** is a Lease PUT that succeeded and was no dry run.
//! - **attempt**: one copy of a request, sent to one backend.
//! - **hedge**: a further attempt, started while an earlier one is still in flight.
//! - **witness**: a backend that passes a check while another fails it, which shows that moving would help.
//! - **check**: probes sent to one backend at once. An **evaluation** is the checks that lead to one verdict.
//! - **load budget**: pays for all that a direct client would not have sent. Its **reserve** is kept for renewals.
//! - **canary**: a read that tells whether a backend's watch cache is keeping up.
//! - **drain**: an order to leave a backend that still works.
//! - **lookout**: the part of the coordinator that checks every server, and publishes **suspicions**.
//! - **supervisor**: the proxy's first process, which holds the sockets and replaces the **serving process**.
//! - **watchdog**: the process on the host that watches an installed proxy.
//! - **relay**: passes TCP on unopened. The watchdog's takes the proxy's port while the proxy is away.
//! - **installer**: the chart's pod on each node. It waits for a **turn**, and has the host run `install`.
//! - **sidecar**: the proxy in an operator's pod. The coordinator's **injector** adds it to labelled pods.
//! - **drill**: a fault that is **staged** for one node's proxy, and that no server suffers.
//! - **journal**: the record, on local disk, of every lease request and every change of a backend's state.

// Nothing may block the request thread or the supervisor: see clippy.toml. The modules that are excused run in neither,
// or only on threads of their own.
#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::print_stderr, clippy::print_stdout))]

mod base;
#[allow(clippy::disallowed_methods, clippy::print_stderr, clippy::print_stdout)]
mod cli;
#[cfg(test)]
mod compatibility;
#[allow(clippy::disallowed_methods)]
mod coordinator;
mod health;
mod k8s;
#[allow(clippy::disallowed_methods, clippy::print_stderr, clippy::print_stdout)]
mod node;
mod policy;
mod proxy;
#[cfg(test)]
mod simulation;
mod telemetry;
#[allow(clippy::disallowed_methods, clippy::print_stderr, clippy::print_stdout)]
mod tools;
mod upstream;

pub use crate::cli::main;
/// For the tests. It is no part of the interface.
#[doc(hidden)]
pub use crate::tools::mock;

/// For the benchmarks. Like `mock`, it is no part of the interface.
#[doc(hidden)]
pub mod hot_path {
    pub use crate::policy::classify::classify;
    pub use crate::policy::hedge::Hedge;
    pub use crate::policy::reply::Reply;
    pub use crate::telemetry::record::Record;
}
