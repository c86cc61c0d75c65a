//! Time and peak memory of one run of a program.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

/// Seconds and MiB.
pub fn measure(command: &mut Command) -> (f64, f64) {
    let began = Instant::now();
    let mut child = command.spawn().unwrap();
    let mut peak_kib = 0;
    while child.try_wait().unwrap().is_none() {
        peak_kib = peak_memory(child.id()).unwrap_or(peak_kib);
        std::thread::sleep(Duration::from_millis(2));
    }
    assert!(child.wait().unwrap().success(), "{command:?}");
    (began.elapsed().as_secs_f64(), peak_kib as f64 / 1024.0)
}

fn peak_memory(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?.parse().ok()
}
