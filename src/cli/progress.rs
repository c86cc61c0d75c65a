//! Shows a measurement's progress on standard error.

use std::convert::Infallible;
use std::io::Write;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish};

const REDRAW: Duration = Duration::from_millis(250);

/// Runs until it is dropped. With no terminal, it prints a line every `interval`.
pub async fn show(interval: Duration, progress: impl Fn() -> String) -> Infallible {
    let bar = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    loop {
        if bar.is_hidden() {
            tokio::time::sleep(interval).await;
            // Progress that nobody reads must not end the measurement.
            _ = writeln!(std::io::stderr(), "{}", progress());
        } else {
            tokio::time::sleep(REDRAW).await;
            bar.set_message(progress());
            bar.tick();
        }
    }
}
