mod routes;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::analysis::Analysis;
use super::incident::Incident;
use super::incident::IncidentKind::{self, *};
use super::interval::RenewalPeriod;
use super::journal_end::HostTime;
use super::model::OverallVerdict::*;
use super::reader::{JournalEntry, JournalReader};
use super::{Report, Window};
use crate::telemetry::record::{BackendState, Record};

const A: &str = "192.0.2.1:6443";
const B: &str = "192.0.2.2:6443";
const C: &str = "192.0.2.3:6443";
const FLOATING: &str = "192.0.2.9:6443";

/// Writes what a proxy would, on clocks that the test moves.
struct JournalBuilder {
    text: Vec<u8>,
    /// The watchdog's series.
    host: Vec<u8>,
    uptime: f64,
    /// The wall clock, less the uptime.
    epoch: f64,
    boot: &'static str,
    client: &'static str,
    namespace: &'static str,
}

impl JournalBuilder {
    fn new() -> Self {
        Self::of("system:node:w", "kube-node-lease").renew(6)
    }

    fn of(client: &'static str, namespace: &'static str) -> Self {
        Self { text: Vec::new(), host: Vec::new(), uptime: 100.0, epoch: 1.7e9, boot: "one", client, namespace }.start()
    }

    fn start(self) -> Self {
        let start = json!({"kind": "start", "version": "0", "client": self.client});
        let journal = [A, B, C].into_iter().fold(self.put(start), Self::heal).state(FLOATING, "fallback", None);
        journal.put(json!({"kind": "active", "backend": A}))
    }

    fn time(&self) -> Timestamp {
        Timestamp::from_millisecond(((self.epoch + self.uptime) * 1e3) as i64).unwrap()
    }

    fn put(mut self, mut event: Value) -> Self {
        let stamp = json!({"v": 1, "time": self.time(), "boot": self.boot, "uptime_ms": (self.uptime * 1e3) as u64});
        event.as_object_mut().unwrap().extend(stamp.as_object().unwrap().clone());
        let series = if event["kind"] == "route" { &mut self.host } else { &mut self.text };
        series.extend(format!("{event}\n").bytes());
        self
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.text.extend(bytes);
        self
    }

    fn wait(mut self, seconds: f64) -> Self {
        self.uptime += seconds;
        self
    }

    fn idle(self, records: usize) -> Self {
        self.times(records, |journal| journal.wait(15.0).put(json!({"kind": "alive"})))
    }

    fn times(self, n: usize, step: impl Fn(Self) -> Self) -> Self {
        (0..n).fold(self, |journal, _| step(journal))
    }

    fn state(self, backend: &str, state: &str, cause: Option<&str>) -> Self {
        self.put(json!({"kind": "backend", "backend": backend, "state": state, "cause": cause, "reason": "a reason"}))
    }

    fn fail(self, backend: &str, cause: &str) -> Self {
        self.state(backend, "failed", Some(cause))
    }

    fn heal(self, backend: &str) -> Self {
        self.state(backend, "healthy", None)
    }

    /// Each attempt is a backend, an outcome and milliseconds.
    fn request(self, mut line: Value, status: Option<u16>, attempts: &[(&str, &str, f64)]) -> Self {
        let latency = attempts.iter().map(|attempt| attempt.2).fold(0.0, f64::max);
        let attempts = attempts.iter().map(|(backend, outcome, ms)| {
            let status = status.filter(|_| matches!(*outcome, "won" | "answered"));
            let (outcome, lost) = if *outcome == "lost" { ("cancelled", true) } else { (*outcome, false) };
            json!({"backend": backend, "start_ms": latency - ms, "latency_ms": ms, "outcome": outcome, "status": status,
                "lost": lost, "audit_id": format!("id-{ms}")})
        });
        let rest = json!({"kind": "lease", "namespace": self.namespace, "name": "w", "status": status,
            "latency_ms": latency, "attempts": attempts.collect::<Vec<_>>()});
        line.as_object_mut().unwrap().extend(rest.as_object().unwrap().clone());
        self.put(line).wait(latency / 1e3)
    }

    fn attempt(self, status: Option<u16>, attempts: &[(&str, &str, f64)]) -> Self {
        self.request(json!({"method": "PUT"}), status, attempts)
    }

    fn due(self, status: u16, attempts: &[(&str, &str, f64)]) -> Self {
        self.wait(10.0).attempt(Some(status), attempts)
    }

    fn renew(self, n: usize) -> Self {
        self.times(n, |journal| journal.due(200, &[(A, "won", 4.0)]))
    }

    fn hedge(self) -> Self {
        self.due(200, &[(A, "cancelled", 55.0), (B, "won", 5.0)])
    }

    fn time_out(self) -> Self {
        self.attempt(Some(504), &[(A, "timed_out", 1e4), (B, "timed_out", 9e3)])
    }

    /// A renewal that etcd drops on every server, and takes from B after `ms`.
    fn resend(self, ms: f64) -> Self {
        self.due(200, &[(A, "cancelled", ms), (B, "lost", ms - 50.0), (C, "cancelled", ms - 100.0), (B, "won", 8.0)])
    }

    fn report_since(&self, since: Option<Timestamp>) -> Report {
        self.report_of(Window { since, until: None })
    }

    fn report_until(&self, until: Timestamp) -> Report {
        self.report_of(Window { since: None, until: Some(until) })
    }

    fn report_of(&self, window: Window) -> Report {
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir(dir.path().join("journal")).unwrap();
        std::fs::write(dir.path().join("journal/client-00000001.jsonl"), &self.text).unwrap();
        std::fs::write(dir.path().join("journal/host-00000001.jsonl"), &self.host).unwrap();
        Report::read(dir.path(), window).unwrap()
    }

    fn report(&self) -> Report {
        self.report_since(None)
    }

    fn verdicts(&self) -> Vec<IncidentKind> {
        self.report().incidents.iter().map(|incident| incident.verdict).collect()
    }

    #[track_caller]
    fn incident(&self, verdict: IncidentKind) -> Incident {
        assert_eq!(self.verdicts(), [verdict], "{}", self.report());
        self.report().incidents.remove(0)
    }
}

#[test]
fn a_quiet_run_with_the_odd_hedge_and_conflict_points_at_the_controller_manager() {
    let journal = JournalBuilder::new().hedge().state(A, "overtaken", None).heal(A).due(409, &[(A, "won", 4.0)]);
    let report = journal.attempt(Some(200), &[(A, "won", 90.0), (B, "cancelled", 40.0)]).renew(92).report();
    assert_eq!((report.verdict, report.incidents.len(), report.renewals), (RenewalsFine, 0, 100));
    assert!(report.summary.contains("controller manager"));
    assert_eq!((report.hedges.total, report.hedges.won_by_hedge, report.hedges.won_by_first), (2, 1, 1));
    let latency = report.latency.unwrap();
    assert_eq!([latency.p50_ms, latency.p99_ms, latency.max_ms].map(f64::round), [4.0, 55.0, 90.0]);
    let b = &report.backends[1];
    assert_eq!((b.attempts, b.won, b.hedges_won, b.latency.unwrap().max_ms), (2, 1, 1, 5.0));
}

#[test]
fn one_failed_backend_is_named_with_how_for_how_long_and_at_what_cost() {
    let journal =
        JournalBuilder::new().hedge().state(A, "overtaken", None).wait(1.0).fail(A, "hung").fail(FLOATING, "hung");
    let incident = journal.fail(A, "silent").wait(-1.0).renew(30).heal(A).renew(3).incident(BackendFailed);
    assert_eq!(incident.backends, [A]);
    assert!(incident.summary.contains("lost its etcd"), "{}", incident.summary);
    assert_eq!(incident.failures[0].duration_seconds.map(f64::round), Some(299.0));
    assert_eq!(incident.longest_gap_seconds, Some(10.055));
    assert!(incident.evidence.iter().any(|line| line.starts_with("Another backend answered 1 lease request")));
}

#[test]
fn a_backend_that_never_returns_hides_no_later_incident_and_is_not_found_twice() {
    let journal =
        JournalBuilder::new().state(C, "draining", Some("shutting_down")).renew(9).fail(A, "silent").fail(B, "silent");
    let journal = journal.renew(9).put(json!({"kind": "start", "version": "0", "client": "system:node:w"}));
    let report = journal.state(C, "unverified", None).fail(C, "refused").renew(9).report();
    let named: Vec<_> = report.incidents.iter().map(|incident| (incident.verdict, incident.backends.clone())).collect();
    assert_eq!(named, [(BackendFailed, vec![C.into()]), (BackendFailed, vec![A.into(), B.into()])]);
    assert_eq!(report.incidents[0].failures[0].duration_seconds, None);
}

#[test]
fn a_real_server_is_named_though_the_kubeconfig_names_it_too() {
    let journal = JournalBuilder::new().state(A, "fallback", None).heal(A).fail(A, "silent").fail(B, "silent");
    assert_eq!(journal.incident(BackendFailed).backends, [A, B]);
}

#[test]
fn a_server_that_stops_long_after_it_left_the_list_is_no_incident() {
    let departed = || JournalBuilder::new().state(C, "departed", None);
    assert_eq!(departed().renew(9).fail(C, "silent").renew(2).verdicts(), []);
    assert_eq!(departed().renew(1).fail(C, "refused").renew(2).verdicts(), [BackendFailed]);
}

#[test]
fn slow_storage_blames_no_single_backend_though_its_checks_fail() {
    let slow = |journal: JournalBuilder| journal.due(200, &[(A, "won", 2500.0), (B, "cancelled", 2450.0)]);
    slow(JournalBuilder::new().fail(A, "unready")).heal(A).renew(5).incident(AllSlow);
    assert!(JournalBuilder::new().times(9, slow).incident(AllSlow).ongoing);
    JournalBuilder::new().times(5, slow).time_out().times(5, slow).renew(1).incident(AllSlow);
    JournalBuilder::new().wait(2.0).fail(C, "silent").times(5, slow).renew(1).incident(AllSlow);
}

#[test]
fn an_overloaded_control_plane_is_told_from_a_slow_etcd() {
    for (state, verdict) in [("all_slow", AllSlow), ("overloaded", Overloaded)] {
        let budget = |state| json!({"kind": "budget", "state": state});
        let journal =
            JournalBuilder::new().renew(3).put(budget(state)).times(3, |it| it.due(200, &[(A, "won", 3000.0)]));
        let incident = journal.put(budget("available")).renew(6).incident(verdict);
        assert!(incident.evidence.iter().any(|line| line.contains("held back")), "{:?}", incident.evidence);
    }
}

#[test]
fn refused_and_silent_backends_are_all_unreachable() {
    let refused =
        |journal: JournalBuilder| journal.due(503, &[(A, "failed", 1.0), (B, "failed", 0.5), (C, "failed", 0.2)]);
    let journal = JournalBuilder::new().times(6, refused).renew(5);
    assert_eq!(journal.incident(AllUnreachable).longest_gap_seconds.map(f64::round), Some(70.0));
    assert_eq!((journal.report().verdict, journal.report().requests.failed), (RenewalsLate, 6));

    let journal = [A, B, C, FLOATING].into_iter().fold(JournalBuilder::new(), |journal, at| journal.fail(at, "silent"));
    let given_up = |journal: JournalBuilder| journal.attempt(None, &[(A, "cancelled", 1e4), (B, "cancelled", 9e3)]);
    journal.times(4, given_up).heal(A).renew(5).incident(AllUnreachable);
}

#[test]
fn refused_credentials_and_rejected_renewals_are_told_apart_from_outages() {
    for status in [401, 403] {
        let denied = |journal: JournalBuilder| journal.due(status, &[(A, "won", 3.0), (B, "answered", 1.0)]);
        assert!(JournalBuilder::new().fail(A, "denied").times(5, denied).incident(CredentialsRefused).ongoing);
    }
    JournalBuilder::new().times(5, |journal| journal.due(409, &[(A, "won", 3.0)])).renew(2).incident(RenewalsRejected);
}

#[test]
fn a_silent_kubelet_is_blamed_even_while_others_call_and_a_backend_fails() {
    assert_eq!(JournalBuilder::new().idle(4).renew(3).incident(ClientSilent).duration_seconds, 70.0);
    assert!(JournalBuilder::of("system:node:w", "").idle(4).incident(ClientSilent).ongoing);
    for line in [json!({"method": "PUT", "dry_run": true}), json!({"method": "GET"})] {
        let calls = |journal: JournalBuilder| journal.wait(5.0).request(line.clone(), Some(200), &[(A, "won", 4.0)]);
        JournalBuilder::new().times(12, calls).renew(1).incident(ClientSilent);
    }
    let report = JournalBuilder::new().wait(1.0).fail(C, "silent").idle(8).renew(1).report();
    let costs: Vec<_> = report.incidents.iter().map(|i| (i.verdict, i.longest_gap_seconds.map(f64::round))).collect();
    assert_eq!(costs, [(ClientSilent, Some(131.0)), (BackendFailed, None)]);
}

#[test]
fn each_client_is_held_to_its_own_renewal_period() {
    let every =
        |period: f64| move |journal: JournalBuilder| journal.wait(period).attempt(Some(200), &[(A, "won", 4.0)]);
    let leader = || JournalBuilder::of("system:kube-scheduler", "kube-system");
    leader().times(20, every(2.0)).times(1, every(12.0)).incident(ClientSilent);
    assert_eq!(JournalBuilder::of("system:node:w", "kube-node-lease").times(20, every(20.0)).verdicts(), []);
    let standby = leader().times(60, |j| j.wait(2.0).request(json!({"method": "GET"}), Some(200), &[(A, "won", 4.0)]));
    assert_eq!((standby.verdicts(), standby.report().verdict), (vec![], NoRenewals));
}

#[test]
fn a_stopped_killed_or_frozen_proxy_was_not_running_and_a_quick_restart_is_no_incident() {
    let stop = || JournalBuilder::new().put(json!({"kind": "stop"}));
    let says = |journal: JournalBuilder, words| {
        assert!(journal.renew(3).incident(ProxyNotRunning).evidence[0].contains(words), "{words}");
    };
    says(stop().wait(60.0).start(), "told to stop");
    says(JournalBuilder::new().raw(b"{\"v\":1,\"ti\n").wait(60.0).start(), "crashed");
    says(JournalBuilder::new().wait(12.0).start(), "crashed");
    says(JournalBuilder::new().wait(60.0), "frozen");
    let report = stop().wait(1.0).start().renew(3).wait(2.0).start().renew(3).report();
    assert_eq!((report.incidents.len(), report.restarts), (0, 2));
}

#[test]
fn a_stepped_wall_clock_makes_no_gap_and_hides_none() {
    for step in [-86_400.0, 86_400.0] {
        let mut journal = JournalBuilder::new();
        journal.epoch += step;
        let journal = journal.renew(3);
        let report = journal.report();
        assert_eq!((report.incidents.len(), report.clock_steps, report.longest_gaps[0].seconds), (0, 1, 10.004));
        assert_eq!(journal.idle(4).renew(1).incident(ClientSilent).duration_seconds, 70.0);
    }
}

#[test]
fn a_reboot_lasts_at_least_the_new_uptime_whatever_the_wall_clock_says() {
    for (wall_jump, expected) in [(300.0, 300.0), (-1e9, 40.0)] {
        let mut journal = JournalBuilder::new();
        journal.epoch = journal.epoch + journal.uptime + wall_jump - 40.0;
        journal.uptime = 40.0;
        journal.boot = "two";
        assert_eq!(journal.start().renew(2).incident(HostRebooted).duration_seconds.round(), expected);
    }
}

#[test]
fn lost_records_blame_nobody_and_make_no_gap() {
    let dropped = JournalBuilder::new().wait(300.0).put(json!({"kind": "dropped", "count": 30}));
    for journal in [dropped, JournalBuilder::new().wait(300.0).raw(&b"\0\0\0\n".repeat(30))] {
        let journal = journal.renew(2);
        journal.incident(RecordsMissing);
        assert!(journal.report().longest_gaps[0].seconds < 11.0);
    }
}

#[test]
fn damaged_lines_are_counted_and_files_as_people_save_them_are_not() {
    let huge = [vec![b'x'; 3 << 20], b"\n".to_vec()].concat();
    let journal = JournalBuilder::new().raw(b"\xff\xfe\n[]\n\n{\"v\":2}\n").raw(&huge).put(json!({"kind": "novel"}));
    let report = journal.renew(1).raw(b"{\"v\":1,").report();
    assert_eq!((report.renewals, report.damaged_lines, report.incidents.len()), (7, 4, 0));
    assert!(report.to_string().contains("1 line from a later release"));

    let mut journal = JournalBuilder::new();
    journal.text = format!("\u{feff}{}", String::from_utf8(journal.text).unwrap().replace('\n', "\r\n")).into();
    assert_eq!((journal.report().renewals, journal.report().damaged_lines), (6, 0));
}

#[test]
fn since_leaves_out_earlier_figures_and_keeps_a_gap_that_reaches_into_it() {
    let journal = JournalBuilder::new().fail(C, "silent").renew(9).idle(4);
    let since = journal.time();
    let journal = journal.idle(4).renew(3);
    let report = journal.report_since(Some(since));
    assert_eq!((report.renewals, report.incidents.len(), report.longest_gaps[0].seconds), (3, 1, 130.004));
    assert_eq!(report.backends[2].state, Some(BackendState::Failed));
    assert_eq!(journal.report_since(Some(Timestamp::MAX)).summary, "The journal has no record of this time.");
}

#[test]
fn the_time_since_the_journals_end_is_noted_and_not_judged() {
    for (boot, stops) in [("one", false), ("one", true), ("another", false)] {
        let journal =
            JournalBuilder::new().times(stops.into(), |journal| journal.put(json!({"kind": "stop"}))).wait(600.0);
        let mut analysis = Analysis::new(Window::default(), RenewalPeriod::learn(std::iter::empty()));
        for line in str::from_utf8(&journal.text).unwrap().lines() {
            analysis.observe(&JournalEntry { record: serde_json::from_str(line).unwrap(), skipped: 0 });
        }
        let now = HostTime { time: journal.time(), boot: boot.into(), uptime_ms: (journal.uptime * 1e3) as u64 };
        let report = analysis.finish(&now);
        assert_eq!((report.verdict, report.incidents.len()), (RenewalsFine, 0));
        assert_eq!(report.ends_seconds_ago.map(f64::round), Some(600.0));
        assert!(report.notes[0].contains(" ago") && report.notes[0].contains("told to stop") == stops);
    }
}

#[test]
fn until_leaves_out_later_trouble_even_after_a_boot_in_1970() {
    let journal = JournalBuilder::new().wait(3.0);
    let until = journal.time();
    let mut journal = journal.renew(1).fail(A, "silent").idle(9).renew(2);
    journal.epoch = 0.0;
    journal.uptime = 40.0;
    journal.boot = "two";
    let report = journal.start().renew(3).report_until(until);
    assert_eq!((report.verdict, report.renewals, report.incidents.len()), (RenewalsFine, 6, 0));
    assert!(report.to <= Some(until) && report.notes.is_empty(), "{report}");
    assert_eq!(JournalBuilder::new().report_until(Timestamp::MIN).summary, "The journal has no record of this time.");
    assert_eq!(JournalBuilder::new().report_until(Timestamp::MAX).verdict, RenewalsFine);
}

#[test]
fn until_cuts_short_an_absence_or_dropped_records_that_run_across_it() {
    for (next, verdict) in [
        (json!({"kind": "start", "version": "0", "client": "system:node:w"}), ProxyNotRunning),
        (json!({"kind": "dropped", "count": 60}), RecordsMissing),
    ] {
        let journal = JournalBuilder::new().wait(100.0);
        let until = journal.time();
        let report = journal.wait(500.0).put(next).renew(2).report_until(until);
        let found: Vec<_> =
            report.incidents.iter().map(|i| (i.verdict, i.duration_seconds.round(), i.ongoing)).collect();
        assert_eq!(found, [(verdict, 100.0, true)]);
    }
}

#[test]
fn until_is_not_reached_by_a_clock_that_was_ahead_for_a_while() {
    let mut journal = JournalBuilder::new();
    journal.epoch += 86_400.0;
    let mut journal = journal.renew(5);
    journal.epoch -= 86_400.0;
    let journal = journal.renew(4);
    let report = journal.report_until(journal.time());
    assert_eq!((report.renewals, report.verdict), (10, RenewalsUnknown), "{report}");
}

#[test]
fn an_election_is_told_from_the_loss_of_a_follower() {
    let election =
        JournalBuilder::new().resend(1400.0).fail(A, "silent").fail(B, "hung").fail(FLOATING, "silent").renew(5);
    let incident = election.incident(EtcdElection);
    assert!(incident.backends == [A] && incident.summary.contains("for 1.4"), "{incident}");
    // A leader that hands over, or whose etcd alone restarts, takes no API server with it.
    assert!(JournalBuilder::new().resend(400.0).renew(5).incident(EtcdElection).backends.is_empty());
    // A read waits the election out, and so does a dropped write that nothing sends again.
    let read =
        JournalBuilder::new().due(200, &[(A, "cancelled", 1500.0), (B, "won", 1450.0), (C, "cancelled", 1400.0)]);
    read.fail(A, "silent").renew(5).incident(EtcdElection);
    JournalBuilder::new().wait(9.0).fail(A, "silent").time_out().renew(5).incident(EtcdElection);

    JournalBuilder::new().hedge().fail(A, "silent").renew(5).incident(BackendFailed);
    let two_dead =
        JournalBuilder::new().due(200, &[(A, "cancelled", 1500.0), (B, "cancelled", 800.0), (C, "won", 5.0)]);
    two_dead.fail(A, "silent").fail(B, "silent").renew(5).incident(BackendFailed);
}

#[test]
fn a_write_that_was_given_up_for_lost_and_then_committed_is_no_election() {
    let conflict = JournalBuilder::new().due(409, &[(A, "lost", 400.0), (A, "won", 150.0)]);
    assert_eq!(conflict.attempt(Some(200), &[(A, "won", 4.0)]).renew(5).verdicts(), []);
}

#[test]
fn a_brief_outage_of_the_nodes_link_is_no_election() {
    let outage = JournalBuilder::new().due(200, &[(A, "won", 3000.0), (B, "cancelled", 2950.0)]);
    assert_ne!(outage.fail(B, "silent").wait(1.0).heal(B).renew(5).verdicts(), [EtcdElection]);
}

#[test]
fn a_lost_quorum_is_told_from_slow_storage_and_from_a_cut_link() {
    let hung = JournalBuilder::new().fail(A, "hung").fail(B, "hung").times(6, JournalBuilder::time_out);
    assert!(hung.incident(QuorumLost).ongoing);
    assert!(hung.renew(1).incident(QuorumLost).summary.contains("lost its quorum"));
    JournalBuilder::new().resend(8000.0).renew(5).incident(QuorumLost);

    // Two hosts of three are off, and the third answers for itself.
    let off = [A, B, FLOATING].into_iter().fold(JournalBuilder::new(), |journal, at| journal.fail(at, "silent"));
    let erring = |journal: JournalBuilder| journal.attempt(Some(500), &[(C, "won", 7000.0), (A, "failed", 3000.0)]);
    off.times(4, erring).heal(A).renew(5).incident(QuorumLost);

    // An admission webhook that is down fails at once.
    let quick = |journal: JournalBuilder| journal.due(500, &[(A, "won", 9.0), (B, "answered", 5.0)]);
    assert_ne!(JournalBuilder::new().times(4, quick).renew(5).verdicts(), [QuorumLost]);
}

#[test]
fn slow_renewals_are_shown_with_their_audit_ids() {
    let report =
        (1..9).fold(JournalBuilder::new(), |journal, n| journal.resend(1000.0 + f64::from(n))).renew(1).report();
    let slowest: Vec<_> = report.slow_requests.iter().map(|request| request.latency_ms).collect();
    assert_eq!(slowest, [1008.0, 1007.0, 1006.0, 1005.0, 1004.0]);
    for shown in [report.to_string(), report.html()] {
        assert!(
            ["id-958", "presumed lost", "--audit-log-path", "auditID id-1008"].iter().all(|text| shown.contains(text))
        );
    }
    assert!(JournalBuilder::new().hedge().report().slow_requests.is_empty());
}

#[test]
fn a_conflict_with_our_own_copy_is_named_as_that() {
    let line = json!({"method": "PUT", "own_conflict": true});
    let conflict = |journal: JournalBuilder| journal.wait(5.0).request(line.clone(), Some(409), &[(A, "won", 4.0)]);
    let report = conflict(JournalBuilder::new()).attempt(Some(200), &[(A, "won", 4.0)]).renew(2).report();
    assert_eq!((report.requests.own_conflicts, report.incidents.len()), (1, 0));
    assert!(report.to_string().contains("1 lease request got 409 after a copy from the proxy"), "{report}");
    let incident = JournalBuilder::new().times(5, conflict).renew(1).incident(RenewalsRejected);
    assert!(incident.evidence[1].starts_with("5 lease requests got 409 after a copy"));
}

#[test]
fn dropped_records_are_an_incident_however_few_and_across_a_restart() {
    let drop_records =
        |journal: JournalBuilder, seconds| journal.wait(seconds).put(json!({"kind": "dropped", "count": 18}));
    let replaced = drop_records(JournalBuilder::new(), 20.0).start().renew(3);
    replaced.incident(RecordsMissing);
    assert!(replaced.report().summary.contains("records are missing"));
    assert_eq!(drop_records(JournalBuilder::new(), 2.0).renew(3).incident(RecordsMissing).duration_seconds, 2.0);
    drop_records(JournalBuilder::of("system:kube-scheduler", "kube-system"), 20.0).idle(2).incident(RecordsMissing);
    let unrecorded = drop_records(JournalBuilder::of("system:node:w", "kube-node-lease"), 300.0).report();
    assert_eq!(unrecorded.summary, "No renewal is on record. For 5m records are missing, or nobody saw the Lease.");
}

#[test]
fn endless_trouble_and_backends_keep_the_report_bounded() {
    let troubled = |journal: JournalBuilder, n| journal.fail(&format!("backend-{n}"), "silent").renew(4);
    let report = (0..1100).fold(JournalBuilder::new(), troubled).report();
    assert_eq!((report.incidents.len(), report.omitted_incidents, report.backends.len()), (1000, 100, 512));
    assert_eq!(report.html().matches("class=\"lane\"").count(), 24);
}

#[test]
fn words_from_the_journal_stay_text() {
    let hostile = "<script>\x1b[2J\u{202e}\"&";
    let failed = json!({"kind": "backend", "backend": hostile, "state": "failed", "cause": "hung", "reason": hostile});
    let report = JournalBuilder::of(hostile, "").renew(3).put(failed).renew(3).report();
    assert!(report.html().contains("&lt;script&gt;") && !report.html().contains("<script"));
    assert!(report.to_string().contains("\\u{1b}") && !report.to_string().contains(['\x1b', '\u{202e}']));
}

#[test]
fn a_mutated_journal_never_panics_and_keeps_its_intact_lines() {
    let journal = JournalBuilder::of("system:node:w", "kube-node-lease").hedge().fail(A, "hung").idle(2).heal(A);
    let journal = journal.request(json!({"method": "PUT", "dry_run": true, "error": "e"}), None, &[(A, "failed", 2e3)]);
    let journal = journal.put(json!({"kind": "dropped", "count": 3})).put(json!({"kind": "stop"})).start().renew(2);
    let dir = tempfile::tempdir().unwrap();
    let mut read = 0;
    let files = [dir.path().join("journal")];
    std::fs::write(&files[0], &journal.text).unwrap();
    let stored = str::from_utf8(&journal.text).unwrap().lines().map(|line| serde_json::from_str(line).unwrap());
    let stored: Vec<Record> = stored.collect();
    assert_eq!(Vec::from_iter(JournalReader::new(&files).map(|entry| entry.unwrap().record)), stored);

    for text in crate::base::fuzz::mutations([journal.text.as_slice()], 1000) {
        std::fs::write(&files[0], &text).unwrap();
        let mut analysis = Analysis::new(Window::default(), RenewalPeriod::learn(std::iter::empty()));
        for entry in JournalReader::new(&files).map(Result::unwrap) {
            analysis.observe(&entry);
            read += 1;
        }
        let report = analysis.finish(&HostTime::read());
        assert!(!report.html().contains("NaN") && !report.to_string().is_empty());
        serde_json::to_string(&report).unwrap();
    }
    assert!(read > 1000 * (stored.len() - 3), "{read}");
}
