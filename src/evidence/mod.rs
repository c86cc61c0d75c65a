//! What the proxy leaves behind for people to read.

pub mod record;
pub mod status;
