//! Connections to one API server, and requests on them.

mod body;
mod connection;
mod dial;
mod failure;
mod handle;
mod head;
mod pool;
mod upload;
mod window;

pub use self::body::{Download, Payload};
pub use self::connection::{Connection, Slot};
pub use self::dial::{Dialler, Target};
pub use self::failure::Failure;
pub use self::handle::{Metered, Pulse};
pub use self::head::{Head, strip_hop_by_hop};
pub use self::pool::{Line, Outbound, Route};
pub use self::upload::Upload;
