//! Time and memory of `status --fleet` and `report --fleet` on 5,000 made-up nodes, beside a peer that only parses the
//! same JSON and keeps it, as `kubectl get -o json` does.

#![allow(clippy::unwrap_used)]

mod meter;

use std::fs::{self, File};
use std::io::{BufReader, Write};
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use serde_json::{Value, json};
use support::crowd::{Answer, Crowd, Member};
use support::sample;

const LEASEGATE: &str = env!("CARGO_BIN_EXE_leasegate");
const NODES: usize = 5000;
const DAYS: u64 = 14;
/// For the API server, the kubelet and the runtime to start a program, and for that to read its journal.
const ANSWER_TIME: Duration = Duration::from_millis(300);
const TARGET_SECONDS: f64 = 30.0;
const TARGET_MIB: f64 = 256.0;

fn main() -> ExitCode {
    if let Some(file) = std::env::var_os("PEER_READS") {
        let values = serde_json::Deserializer::from_reader(BufReader::new(File::open(file).unwrap())).into_iter();
        std::hint::black_box(values.collect::<Result<Vec<Value>, _>>().unwrap());
        return ExitCode::SUCCESS;
    }
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("fleet");
    sample::write(&dir, DAYS * sample::DAY);
    let report = Command::new(LEASEGATE).args(["report", "--json", "--state-dir"]).arg(&dir).output().unwrap().stdout;
    let answer = Answer::Prints(report.clone().into());
    let members = (0..NODES).map(|number| realistic(Member::new(&format!("worker-{number:04}"), answer.clone())));
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let crowd = runtime.block_on(Crowd::start(members, ANSWER_TIME, &dir.join("admin.conf")));

    let mut input = File::create(dir.join("input.json")).unwrap();
    for item in crowd.lists.values().flatten() {
        input.write_all(item.as_bytes()).unwrap();
    }
    let status = run(&dir, "status --fleet");
    for _ in 0..NODES {
        input.write_all(&report).unwrap();
    }
    let fleet_report = run(&dir, "report --fleet --until 2023-11-30T00:00:00Z --html fleet.html");
    fs::remove_file(dir.join("input.json")).unwrap();
    if status && fleet_report { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Whether the command meets the targets.
fn run(dir: &Path, line: &str) -> bool {
    let input = dir.join("input.json");
    let output = dir.join("output.json");
    let peer = meter::measure(Command::new(std::env::current_exe().unwrap()).env("PEER_READS", &input));
    let mut command = Command::new(LEASEGATE);
    command.args(line.split(' ')).args(["--json", "--kubeconfig", "admin.conf"]).current_dir(dir);
    let (seconds, mib) = meter::measure(command.stdout(File::create(&output).unwrap()));
    let result: Value = serde_json::from_slice(&fs::read(output).unwrap()).unwrap();
    assert_eq!(result["nodes"].as_array().unwrap().len(), NODES, "{}", result["unanswered"][0]);
    assert!(result["incidents"].as_array().is_none_or(|incidents| incidents.len() as u64 == DAYS));
    println!("{line}: {} MiB of JSON", fs::metadata(input).unwrap().len() >> 20);
    println!("  {seconds:.1} s (target {}), {:.2} of the peer's {:.1}", TARGET_SECONDS, seconds / peer.0, peer.0);
    println!("  {mib:.0} MiB (target {}), {:.2} of the peer's {:.0}", TARGET_MIB, mib / peer.1, peer.1);
    seconds <= TARGET_SECONDS && mib <= TARGET_MIB
}

/// A kubelet lists up to 50 images, which are most of a Node.
fn realistic(mut member: Member) -> Member {
    let image = |number| {
        let name = format!("registry.example/team/application-{number}");
        json!({"names": [format!("{name}@sha256:{number:064}"), format!("{name}:1.2.3")], "sizeBytes": 123_456_789})
    };
    member.node["status"]["images"] = (0..50).map(image).collect();
    member
}
