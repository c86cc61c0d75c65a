//! How much of a serving process's silence counts as a hang.
//!
//! One that waits for a CPU has not hung. Killing it would cut its client's connections, and its successor would wait
//! just as long, with more to do.

use std::time::Duration;

use procfs_core::FromRead;
use procfs_core::process::Stat;

use super::wire::HEARTBEAT;

/// The least that one missed heartbeat counts for, so that a process that spins on a starved host is replaced too.
const LEAST: Duration = HEARTBEAT.checked_div(8).unwrap();

/// What the kernel says of a process's first thread, which is the one that serves.
#[derive(Clone, Copy, Debug)]
pub struct ProcessStat {
    /// It has a CPU, or waits for one.
    pub is_runnable: bool,
    /// While one of its threads is stuck on a disk, a dead process keeps its descriptors and sends no SIGCHLD. It has
    /// given up its memory, though.
    pub is_dying: bool,
    pub cpu_time: Duration,
}

impl ProcessStat {
    pub fn of(pid: u32) -> Option<Self> {
        let stat = Stat::from_file(format!("/proc/{pid}/task/{pid}/stat")).ok()?;
        let cpu_time =
            Duration::from_millis((stat.utime + stat.stime) * 1000 / rustix::param::clock_ticks_per_second());
        Some(Self { is_runnable: stat.state == 'R', is_dying: stat.vsize == 0, cpu_time })
    }
}

/// Adds up missed heartbeats rather than elapsed time: after a pause of the whole host, both processes wake up late.
#[derive(Default)]
pub struct HangTimer {
    counted: Duration,
    /// The process's CPU time at the end of the last wait.
    cpu_time: Option<Duration>,
}

impl HangTimer {
    /// Adds a missed heartbeat, and returns the sum. A runnable process is charged for the CPU that it got.
    pub fn miss(&mut self, stat: Option<ProcessStat>) -> Duration {
        let before = std::mem::replace(&mut self.cpu_time, stat.map(|stat| stat.cpu_time));
        self.counted += match (before, stat) {
            (Some(before), Some(now)) if now.is_runnable => now.cpu_time.saturating_sub(before).clamp(LEAST, HEARTBEAT),
            _ => HEARTBEAT,
        };
        self.counted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many waits pass before 3 s have been counted.
    fn waits(is_runnable: bool, cpu_per_wait: Duration) -> u32 {
        let mut hang_timer = HangTimer::default();
        let stat = |wait| Some(ProcessStat { is_runnable, is_dying: false, cpu_time: cpu_per_wait * wait });
        (1..).find(|wait| hang_timer.miss(stat(*wait)) >= Duration::from_secs(3)).unwrap()
    }

    #[test]
    fn a_process_that_is_stopped_or_spins_has_hung_at_the_limit() {
        assert_eq!(waits(false, Duration::ZERO), 3);
        assert_eq!(waits(true, Duration::from_millis(1100)), 3);
    }

    #[test]
    fn one_that_is_short_of_cpu_gets_longer_but_not_for_ever() {
        assert_eq!(waits(true, Duration::from_millis(250)), 9);
        assert_eq!(waits(true, Duration::ZERO), 17);
    }

    #[test]
    fn one_that_cannot_be_looked_at_is_charged_in_full() {
        let mut hang_timer = HangTimer::default();
        assert_eq!([None, None].map(|stat| hang_timer.miss(stat)), [HEARTBEAT, 2 * HEARTBEAT]);
    }

    #[test]
    fn the_kernel_tells_a_spinning_process_from_a_stopped_one_and_a_dead_one() {
        use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
        let mut child = std::process::Command::new("sh").args(["-c", "while :; do :; done"]).spawn().unwrap();
        let id = child.id();
        let pid = Pid::from_child(&child);
        let after = |signal, change| {
            kill_process(pid, signal).unwrap();
            waitid(WaitId::Pid(pid), change | WaitIdOptions::NOWAIT).unwrap();
            ProcessStat::of(id)
        };
        let mut samples = (0..3000).filter_map(|_| {
            std::thread::sleep(Duration::from_millis(10));
            ProcessStat::of(id)
        });
        let spinning = samples.find(|stat| stat.is_runnable && !stat.cpu_time.is_zero());
        let stopped = after(Signal::STOP, WaitIdOptions::STOPPED);
        let dead = after(Signal::KILL, WaitIdOptions::EXITED);
        child.wait().unwrap();
        let seen = [spinning, stopped, dead].map(|stat| stat.map(|stat| (stat.is_runnable, stat.is_dying)));
        assert_eq!(seen, [Some((true, false)), Some((false, false)), Some((false, true))]);
    }
}
