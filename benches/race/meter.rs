//! What the kernel has counted.

use std::fs;

use crate::lab::{Host, Process, children_of, words};

/// A process and its children.
pub fn family(process: &Process) -> Vec<u32> {
    [vec![process.pid], children_of(process.pid)].concat()
}

/// Seconds on a core, over all threads.
pub fn cpu(pids: &[u32]) -> f64 {
    let threads = pids.iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten());
    let stats = threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
    stats.map(|stat| words(&stat)[0].parse::<f64>().unwrap() / 1e9).sum()
}

/// Resident memory in MiB, with each shared page split among the processes that map it.
pub fn pss(pids: &[u32]) -> f64 {
    let of_one = |pid| {
        let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
        words(rollup.lines().find(|line| line.starts_with("Pss:")).unwrap())[1].parse::<f64>().unwrap()
    };
    pids.iter().map(of_one).sum::<f64>() / 1024.0
}

/// A linker leaves a program in the page cache in large pieces, which are mapped whole. A node reads it from disk.
pub fn uncache(program: &str) {
    let file = fs::File::open(program).unwrap();
    file.sync_all().unwrap();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
}

/// Packets and bytes over a host's link, both ways.
pub fn traffic(host: &Host) -> (f64, f64) {
    let table = network_table(host, "dev");
    let fields = words(table.lines().find(|line| line.trim_start().starts_with("eth0:")).unwrap());
    let field = |index: usize| fields[index].parse::<f64>().unwrap();
    (field(2) + field(10), field(1) + field(9))
}

/// TCP connections that a host has opened (`ActiveOpens`) or accepted (`PassiveOpens`).
pub fn tcp_counter(host: &Host, name: &str) -> f64 {
    let table = network_table(host, "snmp");
    let rows: Vec<_> = table.lines().filter(|line| line.starts_with("Tcp:")).map(words).collect();
    rows[1][rows[0].iter().position(|heading| *heading == name).unwrap()].parse().unwrap()
}

fn network_table(host: &Host, name: &str) -> String {
    host.in_network(|| fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap())
}
