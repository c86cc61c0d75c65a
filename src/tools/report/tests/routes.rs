//! Time in which the watchdog says that the client did not go through the proxy.

use super::*;

impl JournalBuilder {
    fn route(self, route: &str) -> Self {
        self.put(json!({"kind": "route", "route": route, "reason": "a reason"}))
    }

    /// Stays on `route` for `records` times 15 s.
    fn unproxied(self, route: &str, records: usize) -> Self {
        self.route(route).times(records, |journal| journal.wait(15.0).route(route))
    }

    fn reboot(mut self, seconds: f64) -> Self {
        self.epoch = self.epoch + self.uptime + seconds - 5.0;
        self.uptime = 5.0;
        self.boot = "two";
        self
    }
}

#[test]
fn time_on_the_relay_that_nobody_observed_is_no_gap_and_is_not_called_fine() {
    for (unnoticed, stops) in [(9.9, true), (0.1, false), (15.0, false)] {
        let journal = JournalBuilder::new().wait(unnoticed);
        let journal = if stops { journal.put(json!({"kind": "stop"})) } else { journal };
        let journal = journal.unproxied("relayed", 6).start().wait(7.0).route("protected").renew(3);
        let report = journal.report();
        assert_eq!(
            (report.verdict, report.relayed_seconds.round(), report.restarts),
            (RenewalsUnknown, 97.0, 1),
            "{report}"
        );
        assert!(report.longest_gaps[0].seconds < 11.0 && report.summary.contains("nobody saw"), "{report}");
        assert!(!journal.incident(Relayed).ongoing);
    }
}

#[test]
fn a_client_that_was_sent_direct_is_charged_only_for_the_time_with_no_route() {
    let journal =
        JournalBuilder::new().wait(6.0).route("unserved").wait(15.0).route("unserved").wait(10.0).route("direct");
    let journal =
        journal.wait(3.0).start().times(5, |journal| journal.idle(1).route("direct")).route("protected").renew(3);
    let report = journal.report();
    assert_eq!(journal.verdicts(), [ProxyNotRunning, Direct], "{report}");
    assert_eq!((report.longest_gaps[0].seconds.round(), report.direct_seconds.round()), (31.0, 78.0), "{report}");
}

#[test]
fn a_relay_that_still_serves_is_reported_even_if_no_proxy_ever_ran() {
    let mut journal = JournalBuilder::new().unproxied("relayed", 40);
    for verdict in [RenewalsUnknown, NoRenewals] {
        let incident = journal.incident(Relayed);
        assert_eq!(
            (incident.ongoing, incident.duration_seconds.round(), journal.report().verdict),
            (true, 600.0, verdict)
        );
        journal.text.clear();
    }
}

#[test]
fn a_window_counts_only_its_own_part_of_an_unproxied_period() {
    let journal = JournalBuilder::new().unproxied("relayed", 4);
    let since = journal.time();
    let journal = journal.unproxied("relayed", 2);
    let until = journal.time();
    let journal = journal.unproxied("relayed", 4).start().route("protected").renew(2);
    let report = journal.report_of(Window { since: Some(since), until: Some(until) });
    assert_eq!(report.relayed_seconds.round(), 30.0, "{report}");
}

#[test]
fn a_reboot_stands_between_the_relays_of_the_shutdown_and_the_boot_whatever_the_wall_clock_says() {
    for away in [120.0, -1e9] {
        let journal = JournalBuilder::new().put(json!({"kind": "stop"})).unproxied("relayed", 2).reboot(away);
        let journal = journal.unproxied("relayed", 1).start().wait(6.0).route("protected").renew(3);
        assert_eq!(journal.verdicts(), [Relayed, HostRebooted, Relayed], "{}", journal.report());
        assert_eq!((journal.report().reboots, journal.report().relayed_seconds.round()), (1, 51.0));
        assert_eq!(journal.report().summary.contains("The longest gap was at least"), away > 0.0);
    }
}

#[test]
fn a_watchdog_that_stops_writing_is_not_believed_for_ever() {
    let journal = JournalBuilder::new().unproxied("relayed", 1).start().renew(4).idle(4).renew(1);
    assert_eq!(journal.verdicts(), [Relayed, ClientSilent], "{}", journal.report());
    let journal = JournalBuilder::new().unproxied("relayed", 1).wait(300.0).start().renew(2);
    assert_eq!(journal.verdicts(), [Relayed, ProxyNotRunning], "{}", journal.report());
}
