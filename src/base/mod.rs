//! What every program needs and none owns: settings, files, sockets, tasks and the terminal.

pub mod backoff;
pub mod config;
#[allow(clippy::disallowed_methods)]
pub mod disk;
#[cfg(test)]
pub mod fuzz;
pub mod handover;
pub mod network;
pub mod port;
pub mod probe_socket;
pub mod signals;
pub mod splice;
pub mod staged_network;
pub mod staging;
pub mod tasks;
pub mod terminal;
pub mod version;
mod waiting;
