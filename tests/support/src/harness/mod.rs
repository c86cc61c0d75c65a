//! A mock cluster, a node's files and a proxy, with the requests and assertions that tests share.

pub mod keys;
mod observe;
mod process;
mod requests;
mod rig;
mod slow_reader;
mod start;
mod wait;
mod watch;

pub use std::time::{Duration, Instant, SystemTime};

pub use bytes::Bytes;
pub use http::{Request, Response};
pub use http_body_util::BodyExt;
pub use leasegate::mock::*;
pub use rustix::process::Signal;
pub use serde_json::{Value, json};
pub use tokio::time::sleep;
pub use tokio_util::sync::CancellationToken;

pub use self::process::*;
pub use self::requests::*;
pub use self::rig::*;
pub use self::slow_reader::*;
pub use self::wait::*;
pub use self::watch::*;
pub use crate::paths::binary;
