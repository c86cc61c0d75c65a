//! The process's resource limits.

use rustix::process::{Resource, Rlimit};

/// Raises the soft limit on open files to the hard one, for a command that holds a descriptor for each caller or node.
pub fn raise_descriptor_limit() {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
