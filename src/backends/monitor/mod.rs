//! Finds out how each backend is doing.

mod canary;
mod check;
mod probe;

pub(super) use self::canary::Latest;
pub(super) use self::check::Proof;
