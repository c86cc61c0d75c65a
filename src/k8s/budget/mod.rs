//! Memory and upstream connections, budgeted across all streams.
//!
//! Each level of [`Trust`] has one share, and each caller an [`Account`] with it. A response waits for its reader first
//! in an [`Inbox`], where it can still be let go, and then in an [`Outbox`], where it cannot. Nothing here has a timer:
//! a share is swept whenever enough bytes have come through an [`Intake`].

mod account;
mod backlog;
mod metered_io;
mod recv_body;
mod send_body;
mod share;
mod shed;
mod usage;

pub use self::account::{Account, Budget, Usage};
pub use self::metered_io::{Intake, Permit};
pub use self::recv_body::Inbox;
pub use self::send_body::Outbox;
pub use self::usage::{BLOCK, CHUNK_OVERHEAD, Charge, Trust, Use};
