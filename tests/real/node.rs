//! The proxy installed on a real node.
