//! Measures a direct connection and the proxy side by side.
//!
//! A [`heartbeat`] on each side, or the real Leases of a [`fleet`], feed a [`Measurement`]. It ends as a
//! [`Comparison`], which [`verdict`] gives a verdict.

mod comparison;
pub mod fleet;
pub mod heartbeat;
mod measurement;
pub mod node;
mod render;
mod side;
mod tally;
mod verdict;
mod view;

pub use self::comparison::Comparison;
pub use self::measurement::Measurement;
pub use self::side::{ComparedSide, Mode};
pub use self::verdict::Winner;
