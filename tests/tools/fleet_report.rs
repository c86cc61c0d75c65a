//! `report --fleet`.

use std::path::Path;
use std::sync::atomic::Ordering;

use crate::crowd::{Answer, Crowd, Member};
use crate::*;

/// Just after the sample's third day.
const UNTIL: &str = "--until=2023-11-18T00:00:00Z";

/// A node's real report of three days: a failed server, slow storage and a silent kubelet.
async fn three_days() -> Value {
    let dir = tempfile::tempdir().unwrap();
    sample::write(dir.path(), 3 * sample::DAY);
    serde_json::from_str(&leasegate(&["report", "--json", "--state-dir", dir.path().to_str().unwrap()]).await.stdout)
        .unwrap()
}

fn printing(name: &str, report: &Value) -> Member {
    Member::new(name, Answer::Prints(report.to_string().into()))
}

/// Runs `report --fleet`, and returns its JSON, its text and its HTML page.
async fn fleet_report(dir: &Path, more: &[&str]) -> (Value, String, String) {
    let [kubeconfig, page] = ["admin.conf", "page.html"].map(|name| dir.join(name).display().to_string());
    let arguments = [&["report", "--fleet", UNTIL, "--kubeconfig", &kubeconfig, "--html", &page], more].concat();
    let with_json = [&arguments[..], &["--json"]].concat();
    let json = leasegate(&with_json).await;
    let text = leasegate(&arguments).await;
    assert!(json.success && text.success && text.stderr.contains("Asked "), "{}", text.stderr);
    (serde_json::from_str(&json.stdout).unwrap(), text.stdout, fs::read_to_string(page).unwrap())
}

#[tokio::test]
async fn what_many_nodes_saw_is_one_incident_and_few_are_asked_at_once() {
    let dir = tempfile::tempdir().unwrap();
    let report = three_days().await;
    let members = (0..24).map(|number| {
        let mut report = report.clone();
        report["incidents"].as_array_mut().unwrap().truncate(if number == 0 { 3 } else { 2 });
        let failure = &mut report["incidents"][0];
        for key in ["start", "end"] {
            let time: jiff::Timestamp = failure[key].as_str().unwrap().parse().unwrap();
            failure[key] = json!(time + ms(number * 3000));
        }
        failure["longest_gap_seconds"] = json!(10 + number);
        printing(&format!("worker-{number}"), &report)
    });
    let crowd = Crowd::start(members, ms(250), &dir.path().join("admin.conf")).await;
    let (found, text, page) = fleet_report(dir.path(), &["--concurrency=4"]).await;

    let incidents = found["incidents"].as_array().unwrap();
    let outline: Vec<_> = incidents.iter().map(|incident| json!([incident["verdict"], incident["nodes"]])).collect();
    assert_eq!(json!(outline), json!([["backend_failed", 24], ["all_slow", 24], ["client_silent", 1]]));
    assert_eq!(
        incidents[0]["servers"],
        json!([{"address": "192.0.2.11:6443", "nodes": 24, "cause": "hung", "failed_seconds": 900.0, "recovered": true, "drained_by": null}])
    );
    assert_eq!(incidents[0]["worst_nodes"][0], json!({"name": "worker-23", "gap_seconds": 33.0}));
    assert_eq!(incidents[1]["servers"], json!([]));
    assert!([text, page].iter().all(|form| form.contains("24 nodes saw it")));
    assert!((2..=4).contains(&crowd.most_running.load(Ordering::SeqCst)));
}

#[tokio::test]
async fn nodes_that_fail_or_lie_are_listed_or_kept_as_text_and_spoil_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let report = three_days().await;
    let changed = |change: fn(&mut Value)| {
        let mut report = report.clone();
        change(&mut report);
        Answer::Prints(report.to_string().into())
    };
    let refused = [
        ("a", Answer::Hangs, "no answer in 8s"),
        ("b", Answer::Refused("is forbidden"), "is forbidden"),
        ("c", Answer::Fails("no journal <script>\u{1b}[2J"), "no journal"),
        ("d", Answer::Prints("[".repeat(100_000).into()), "no report"),
        ("e", Answer::Prints(vec![b' '; 3 << 20].into()), "over 2048 KiB"),
        ("f", changed(|report| report["version"] = json!(2)), "later leasegate"),
        ("g", Answer::Refused("error: Post \"https://192.0.2.7:10250/exec\": refused"), "reach its kubelet: refused"),
    ];
    let liar = changed(|report| {
        report["client"] = json!("system:node:sound");
        report["from"] = json!("0001-01-01T00:00:00Z");
        report["to"] = json!("9998-01-01T00:00:00Z");
        report["renewals"] = json!(u64::MAX);
        report["incidents"][0]["backends"] = json!(["<script>\u{1b}[2J"]);
        report["incidents"][0]["longest_gap_seconds"] = json!(1e300);
        report["incidents"][1]["verdict"] = json!("novel");
    });
    let mut members = Vec::from(refused.clone().map(|(name, answer, _)| Member::new(name, answer)));
    members.extend([printing("sound", &report), Member::new("liar", liar)]);
    Crowd::start(members, ms(0), &dir.path().join("admin.conf")).await;
    let (found, text, page) = fleet_report(dir.path(), &["--timeout=8s"]).await;

    assert_eq!(found["unanswered"].as_array().unwrap().len(), refused.len(), "{found:#}");
    for ((name, _, reason), listed) in refused.iter().zip(found["unanswered"].as_array().unwrap()) {
        assert!(listed["name"] == *name && listed["reason"].as_str().unwrap().contains(reason), "{listed}");
    }
    assert_eq!([0, 1].map(|at| &found["nodes"][at]["name"]), ["liar", "sound"]);
    assert!(text.contains("192.0.2.11:6443") && !text.contains('\u{1b}'), "{text}");
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script") && !page.contains("NaN"));
}

#[tokio::test]
async fn copied_directories_of_any_age_are_merged_and_a_wrong_or_second_one_is_named() {
    let dir = tempfile::tempdir().unwrap();
    let copies = ["a", "b", "again", "empty"].map(|name| dir.path().join(name).display().to_string());
    for copy in &copies[..3] {
        sample::write(copy.as_ref(), sample::DAY);
    }
    let journal = Path::new(&copies[1]).join("journal/client-00000001.jsonl");
    fs::write(&journal, fs::read_to_string(&journal).unwrap().replace("worker-1", "worker-2")).unwrap();

    let copies = copies.each_ref().map(String::as_str);
    let output = leasegate(&[&["report", "--fleet", "--json", "--state-dir"][..], &copies].concat()).await;
    let found: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!([0, 1].map(|at| &found["nodes"][at]["name"]), ["worker-1", "worker-2"]);
    assert_eq!((&found["incidents"][0]["nodes"], &found["unanswered"][0]["name"]), (&json!(2), &json!(copies[3])));
    assert!(found["notes"][0].as_str().unwrap().contains("second journal of worker-1"), "{found:#}");
    assert!(leasegate(&["report", "--fleet"]).await.stderr.contains("--kubeconfig"));
}
