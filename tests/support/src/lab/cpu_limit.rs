//! A cap on one process's CPU time, by a control group of its own.

use std::fs;
use std::path::{Path, PathBuf};

use super::Process;

const ROOT: &str = "/sys/fs/cgroup";
/// The kernel's default, as on a node.
const PERIOD_MICROSECONDS: f64 = 100_000.0;

/// Dropping it puts the process back, and removes the group.
pub struct CpuLimit {
    pid: u32,
    group: PathBuf,
    is_unified: bool,
}

impl CpuLimit {
    /// It has no cap yet.
    pub fn on(process: &Process) -> CpuLimit {
        let is_unified = Path::new(ROOT).join("cgroup.controllers").exists();
        let group =
            Path::new(ROOT).join(if is_unified { "" } else { "cpu" }).join(format!("leasegate-lab-{}", process.pid));
        fs::create_dir(&group).unwrap_or_else(|error| panic!("cannot make the cgroup {}: {error}", group.display()));
        let limit = CpuLimit { pid: process.pid, group, is_unified };
        fs::write(limit.group.join("cgroup.procs"), limit.pid.to_string()).unwrap();
        limit
    }

    /// `None` lifts the cap.
    pub fn set(&self, cores: Option<f64>) {
        let (file, unlimited) = if self.is_unified { ("cpu.max", "max") } else { ("cpu.cfs_quota_us", "-1") };
        let quota = cores.map_or(unlimited.to_owned(), |cores| format!("{:.0}", cores * PERIOD_MICROSECONDS));
        fs::write(self.group.join(file), quota).unwrap();
    }
}

impl Drop for CpuLimit {
    fn drop(&mut self) {
        _ = fs::write(self.group.with_file_name("cgroup.procs"), self.pid.to_string());
        _ = fs::remove_dir(&self.group);
    }
}
