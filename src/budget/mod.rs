//! Memory and upstream connections, budgeted across all streams.
//!
//! Each level of [`Trust`] has one share, and each caller an [`Account`] with it. A response waits for its reader first
//! in an [`Inbox`], where it can still be let go, and then in an [`Outbox`], where it cannot. Nothing here has a timer:
//! a share is swept whenever enough bytes have come through an [`Intake`].

mod account;
mod backlog;
mod inbox;
mod intake;
mod ledger;
mod outbox;
mod share;
mod triage;

pub use self::account::{Account, Budget, Usage};
pub use self::inbox::Inbox;
pub use self::intake::{Intake, Permit};
pub use self::ledger::{BLOCK, CHUNK_OVERHEAD, Charge, Trust, Use};
pub use self::outbox::Outbox;
