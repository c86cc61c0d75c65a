//! The drains in force on this node, and the news from the cluster's ConfigMap.

mod book;
mod listener;

pub use self::book::Book;
pub(super) use self::listener::Listener;
