//! Memory and upstream connections, budgeted across all streams.
//!
//! Each level of [`Trust`] has one share, and each caller an [`Account`] with it. A response waits for its reader first
//! in a [`RecvBody`], where it can still be let go, and then in a [`SendBody`], where it cannot. Nothing here has a
//! timer: a share is swept whenever enough bytes have come through a [`MeteredIo`].

mod account;
mod backlog;
mod metered_io;
mod recv_body;
mod send_body;
mod share;
mod shed;
mod usage;

pub use self::account::{Account, Budget, Usage};
pub use self::metered_io::{MeteredIo, Permit};
pub use self::recv_body::RecvBody;
pub use self::send_body::SendBody;
pub use self::usage::{BLOCK, CHUNK_OVERHEAD, Charge, Trust, Use};
