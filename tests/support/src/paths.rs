//! Where cargo has put things. It tells only the tests of the package that has the binary, and this is another.

use std::path::PathBuf;
use std::sync::LazyLock;

/// The leasegate that was built with the running test or benchmark.
pub fn binary() -> &'static str {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| profile_dir().join("leasegate"));
    PATH.to_str().unwrap()
}

/// `target/tmp`, for files that outlast a test.
pub fn target_tmp() -> PathBuf {
    profile_dir().with_file_name("tmp")
}

/// Test programs are in its `deps`.
fn profile_dir() -> PathBuf {
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned()
}
