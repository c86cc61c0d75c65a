//! What `report` says of time that the proxy did not see, and of trouble that was not the servers'.

use crate::*;

const SERVERS: [&str; 2] = ["192.0.2.1:6443", "192.0.2.2:6443"];

/// A node's journal. Times are in seconds.
struct Journal {
    dir: tempfile::TempDir,
    records: Vec<(u64, Value)>,
}

impl Journal {
    fn new(node: &str) -> Self {
        let mut journal = Self { dir: tempfile::tempdir().unwrap(), records: Vec::new() };
        journal.add(0, json!({"kind": "start", "version": "1", "client": format!("system:node:{node}")}));
        for server in SERVERS {
            journal.add(0, json!({"kind": "backend", "backend": server, "state": "healthy", "reason": ""}));
        }
        journal.add(0, json!({"kind": "active", "backend": SERVERS[0]}));
        journal
    }

    fn add(&mut self, at: u64, event: Value) {
        self.records.push((at, event));
    }

    fn renew(&mut self, times: std::ops::Range<u64>, latency_ms: u64) {
        for at in times.step_by(10) {
            let attempt = json!({"backend": SERVERS[0], "start_ms": 0, "latency_ms": latency_ms, "outcome": "won"});
            self.add(
                at,
                json!({"kind": "lease", "namespace": "kube-node-lease", "name": "a", "method": "PUT",
                "status": 200, "latency_ms": latency_ms, "attempts": [attempt]}),
            );
        }
    }

    fn change(&mut self, at: u64, state: &str, cause: Option<&str>, reason: &str) {
        self.add(
            at,
            json!({"kind": "backend", "backend": SERVERS[1], "state": state, "cause": cause, "reason": reason}),
        );
    }

    fn relay(&mut self, times: std::ops::Range<u64>) {
        self.add(times.end, json!({"kind": "route", "route": "protected", "reason": ""}));
        for at in times.step_by(15) {
            self.add(at, json!({"kind": "route", "route": "relayed", "reason": "the proxy is away"}));
        }
    }

    fn write(&mut self) -> String {
        let mut files = [("client", String::new()), ("host", String::new())];
        self.records.sort_by_key(|(at, _)| *at);
        for (at, mut record) in self.records.clone() {
            let time = jiff::Timestamp::from_second(1_700_000_000 + at as i64).unwrap();
            let stamp = json!({"v": 1, "time": time, "boot": "b", "uptime_ms": 60_000 + at * 1000});
            record.as_object_mut().unwrap().extend(stamp.as_object().unwrap().clone());
            let is_the_watchdogs = record["kind"] == "route" || record["kind"] == "lease_seen";
            files[usize::from(is_the_watchdogs)].1 += &format!("{record}\n");
        }
        fs::create_dir_all(self.dir.path().join("journal")).unwrap();
        for (series, text) in files {
            fs::write(self.dir.path().join(format!("journal/{series}-00000001.jsonl")), text).unwrap();
        }
        self.dir.path().display().to_string()
    }
}

/// One node's own report, and that of all.
async fn reports(journals: &mut [Journal]) -> [Value; 2] {
    let dirs: Vec<_> = journals.iter_mut().map(Journal::write).collect();
    let dirs: Vec<_> = dirs.iter().map(String::as_str).collect();
    let own = leasegate(&["report", "-o", "json", "--state-dir", dirs[0]]).await;
    let fleet = leasegate(&[&["report", "--fleet", "-o", "json", "--state-dir"], &dirs[..]].concat()).await;
    [own, fleet].map(|output| serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{}", output.stderr)))
}

fn unobserved(report: &Value) -> f64 {
    number(&report.pointer("/nodes/0").unwrap_or(report)["unobserved_seconds"])
}

fn relayed_node() -> Journal {
    let mut journal = Journal::new("a");
    journal.renew(0..101, 5);
    journal.relay(105..225);
    journal.renew(227..300, 5);
    journal
}

#[tokio::test]
async fn a_gap_while_relayed_is_known_from_the_watchdogs_reads() {
    let mut journal = relayed_node();
    for at in (106..226).step_by(5) {
        let renewed = [100, 110, 187, 197, 207, 217].into_iter().rfind(|renewed| *renewed <= at).unwrap();
        journal.add(at, json!({"kind": "lease_seen", "age_ms": (at - renewed) * 1000}));
    }
    for report in reports(&mut [journal]).await {
        assert_mentions(report["summary"].as_str().unwrap(), &["77"]);
        assert_eq!(unobserved(&report), 0.0, "{report:#}");
    }
}

#[tokio::test]
async fn time_that_nobody_observed_is_in_the_headline_and_is_not_called_fine() {
    for report in reports(&mut [relayed_node()]).await {
        assert!(unobserved(&report) >= 120.0, "{report:#}");
        let summary = report["summary"].as_str().unwrap();
        assert!(summary.to_lowercase().contains("nobody") && !summary.contains("fine"), "{summary}");
    }
}

#[tokio::test]
async fn a_failure_lasts_as_long_as_the_server_failed_though_it_cost_nothing() {
    let mut journal = Journal::new("a");
    journal.renew(0..300, 5);
    journal.change(101, "failed", Some("hung"), "no answer");
    journal.change(161, "recovering", None, "passes");
    let [own, fleet] = reports(&mut [journal]).await;
    assert_eq!(number(&own["incidents"][0]["failed_seconds"]), 60.0, "{own:#}");
    let incident = &fleet["incidents"][0];
    assert!(number(&incident["servers"][0]["failed_seconds"]) == 60.0 && incident["late_nodes"] == 0, "{fleet:#}");

    let mut journal = Journal::new("a");
    journal.renew(0..161, 5);
    journal.change(101, "failed", Some("hung"), "no answer");
    for report in reports(&mut [journal]).await {
        assert_mentions(report["incidents"][0]["summary"].as_str().unwrap(), &["59.0 s"]);
    }
}

#[tokio::test]
async fn a_server_that_was_drained_before_it_stopped_is_no_failure() {
    let mut journal = Journal::new("a");
    journal.renew(0..300, 5);
    journal.change(91, "draining", None, "drained by the coordinator, as its Node cp-2 is cordoned");
    journal.change(101, "failed", Some("refused"), "connection refused");
    for report in reports(&mut [journal]).await {
        let incident = &report["incidents"][0];
        assert_eq!(incident["verdict"], "backend_drained", "{report:#}");
        assert_mentions(&incident.to_string(), &["coordinator", "in time"]);
    }
}

#[tokio::test]
async fn one_slow_node_is_weighed_against_the_rest_and_a_starved_one_says_so() {
    for (is_starved, own_verdict, fleet_verdict) in
        [(false, "all_slow", "local_trouble"), (true, "host_starved", "host_starved")]
    {
        let mut journals = ["slow", "b", "c"].map(Journal::new);
        for (journal, latency_ms) in journals.iter_mut().zip([3000, 5, 5]) {
            journal.renew(0..100, 5);
            journal.renew(100..160, latency_ms);
            journal.renew(160..300, 5);
        }
        for at in (100..160).step_by(10).filter(|_| is_starved) {
            journals[0].add(at, json!({"kind": "starved", "waited_ms": 2800, "of_ms": 3000}));
        }
        let [own, fleet] = reports(&mut journals).await;
        assert_eq!([&own["incidents"][0]["verdict"], &fleet["incidents"][0]["verdict"]], [own_verdict, fleet_verdict]);
        assert!(!fleet["incidents"].to_string().contains("Look at etcd"), "{fleet:#}");
    }
}
