//! `report`, `compare`, `demo` and what ships beside them, as a user runs them.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

use support::{crowd, harness, sample};

mod compare;
mod demo;
mod drill;
mod fleet_compare;
mod fleet_report;
mod fleet_status;
mod manual;
mod monitoring;
mod report;
mod report_causes;

use std::fs::{self, File};
use std::process::Stdio;

use harness::*;

/// A command that runs while the test goes on.
struct BackgroundCommand {
    child: tokio::process::Child,
    dir: tempfile::TempDir,
}

impl BackgroundCommand {
    fn start(arguments: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let [stdout, stderr] = ["stdout", "stderr"].map(|name| File::create(dir.path().join(name)).unwrap());
        fs::create_dir(dir.path().join("tmp")).unwrap();
        let mut command = tokio::process::Command::from(isolated(binary()));
        command
            .args(arguments)
            .env("TMPDIR", dir.path().join("tmp"))
            .stdin(Stdio::null())
            .stdout(stdout)
            .stderr(stderr);
        Self { child: command.kill_on_drop(true).spawn().unwrap(), dir }
    }

    fn read(&self, stream: &str) -> String {
        fs::read_to_string(self.dir.path().join(stream)).unwrap()
    }

    /// Waits until a `compare` has begun to measure.
    async fn until_measuring(mut self) -> Self {
        self.until_output("stderr", "Measuring").await;
        self
    }

    /// Waits until `text` is on `stream`, and asserts that the command is still running.
    async fn until_output(&mut self, stream: &str, text: &str) {
        until(&format!("it says {text:?}"), async || {
            let has_said = self.read(stream).contains(text);
            assert!(self.child.try_wait().unwrap().is_none(), "it has ended: {}", self.read("stderr"));
            has_said
        })
        .await;
    }

    async fn interrupt(&mut self) -> Option<i32> {
        signal(rustix::process::Pid::from_raw(self.child.id().unwrap() as i32).unwrap(), Signal::INT);
        soon("it to exit", self.child.wait()).await.unwrap().code()
    }

    fn json(&self) -> Value {
        serde_json::from_str(&self.read("stdout")).unwrap_or_else(|error| panic!("{error}: {}", self.read("stderr")))
    }
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}
