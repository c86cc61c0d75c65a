//! The drains in force on this node, and the watch on the cluster's ConfigMap.

mod table;
mod watcher;

pub use self::table::DrainTable;
pub(super) use self::watcher::DrainWatcher;
