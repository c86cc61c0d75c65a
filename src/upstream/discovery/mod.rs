//! Finds the API servers: by the names that an operator gave, in the cluster's own list, and on disk.

mod list;
mod memory;
mod names;

pub use self::list::{ServerListPoller, ask};
pub use self::memory::remembered_in;
pub(super) use self::memory::{recall, remember};
pub(super) use self::names::NameResolver;
