//! The release and the build of this binary.

pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
/// A hash of the source, which tells two builds of one release apart.
pub const BUILD: &str = env!("LEASEGATE_BUILD");
pub const IN_WORDS: &str = concat!(env!("CARGO_PKG_VERSION"), " (build ", env!("LEASEGATE_BUILD"), ")");

/// A release and its build in one word, as semantic versioning joins them.
pub fn joined(release: &str, build: Option<&str>) -> String {
    build.map_or(release.into(), |build| format!("{release}+{build}"))
}
