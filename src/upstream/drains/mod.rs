//! The drains in force on this node, and the news from the cluster's ConfigMap.

mod table;
mod watcher;

pub use self::table::Book;
pub(super) use self::watcher::Listener;
