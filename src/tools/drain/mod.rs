//! `drain` for a whole cluster: which server is meant, and whether the nodes have left it.

pub mod notices;
pub mod target;
pub mod wait;
