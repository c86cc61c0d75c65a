//! Connections to one API server, and requests on them.

mod body;
mod connection;
mod dial;
mod failure;
mod head;
mod pool;
mod pulse;

pub use self::body::{Download, Payload};
pub use self::connection::{Connection, Slot};
pub use self::dial::{Lane, Target, dial};
pub use self::failure::Failure;
pub use self::head::{Head, strip_hop_by_hop};
pub use self::pool::Route;
