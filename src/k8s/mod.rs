//! Talking to one API server: credentials, connections, and the memory that they may use.

pub mod budget;
pub mod client;
pub mod credentials;
pub mod direct;
pub mod host_files;
pub mod objects;
pub mod ping;
pub mod resolve;
pub mod transport;
