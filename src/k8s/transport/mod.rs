//! Connections to one API server, and requests on them.

mod ack_repeater;
mod body;
mod connection;
mod dial;
mod exchange;
mod failure;
mod handle;
mod head;
mod pool;
mod target;
mod upload;
mod window;

pub use self::body::{Download, Payload};
pub use self::connection::{Connection, Slot};
pub use self::dial::Dialler;
pub use self::failure::Failure;
pub use self::handle::{ConnHandle, Metered};
pub use self::head::{Head, strip_hop_by_hop};
pub use self::pool::{Checkout, Outbound, Pool};
pub use self::target::DialTarget;
pub use self::upload::Upload;
