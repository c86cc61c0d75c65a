//! Time and memory of `leasegate report` on ten times the default journal, beside merely parsing each line.

#![allow(clippy::unwrap_used)]

mod meter;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::Command;
use std::time::Instant;

use support::sample;

const MIB: u64 = 1 << 20;
const TARGET_BYTES: u64 = 10 * 64 * MIB;

fn main() {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let journal = dir.path().join("journal/client-00000001.jsonl");
    let size = || fs::metadata(&journal).unwrap().len();
    sample::write(dir.path(), sample::DAY);
    let renewals = sample::write(dir.path(), TARGET_BYTES.div_ceil(size()) * sample::DAY);

    let began = Instant::now();
    for line in BufReader::new(File::open(&journal).unwrap()).lines() {
        std::hint::black_box(serde_json::from_str::<serde_json::Value>(&line.unwrap()).unwrap());
    }
    let parsing = began.elapsed().as_secs_f64();

    let output = dir.path().join("report.json");
    let mut command = Command::new(env!("CARGO_BIN_EXE_leasegate"));
    command.args(["report", "--json", "--state-dir"]).arg(dir.path()).arg("--html").arg(dir.path().join("report.html"));
    let (reporting, peak) = meter::measure(command.stdout(File::create(&output).unwrap()));
    let report: serde_json::Value = serde_json::from_slice(&fs::read(output).unwrap()).unwrap();
    assert_eq!(report["renewals"], renewals);

    println!("journal: {} MiB, {renewals} renewals", size() / MIB);
    println!("parsing each line as JSON: {parsing:.2} s");
    println!("report: {reporting:.2} s (target 5 s), {:.2} times the parsing", reporting / parsing);
    println!("peak memory: {peak:.1} MiB (target 100 MiB)");
}
