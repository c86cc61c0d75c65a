//! How an administrator's command reaches a cluster: as kubectl would, under the same identity.

mod access;
mod connector;
pub mod exec;
mod failover;
mod kubeconfig;
pub mod list;
pub mod servers;

pub use self::access::{ClusterAccess, ServerRole};
pub use self::failover::connect;
