//! The stored figures as the tables of the page.

use crate::attempts::{ExtraLoad, OUTAGE};
use crate::contender::{DIRECT, HTTP, Kind, LEASEGATE};
use crate::idle::Idle;
use crate::lab::Fault;
use crate::links::{Far, Lossy, Transfer};
use crate::markdown::{numbers, row, table};
use crate::overhead::{Overhead, WATCHES};
use crate::pace::{self, Column, Pace};
use crate::results::{load, median, worst};
use crate::rounds::{self, DELAY, Measure, Rounds, SILENCE};
use crate::stalled::{Conditions, Stalled};
use crate::{faults, fleet};

/// Each with the name of its marker.
pub fn all() -> Vec<(&'static str, String)> {
    vec![
        ("delay", by_fault(DELAY)),
        ("silence", by_fault(SILENCE)),
        ("election", election()),
        ("pace", pace()),
        ("relay", crate::relay::as_table()),
        ("far", far()),
        ("lossy", lossy()),
        ("costs", costs()),
        ("stalled", stalled()),
        ("servers", servers()),
        ("fleet", fleet_power_off()),
        ("surplus", surplus()),
        ("overload", crate::overload::as_table(&crate::overload::PARTS[..2])),
        ("sidecar", crate::sidecar::as_table()),
        ("sidecars", crate::overload::as_table(&crate::overload::PARTS[2..])),
    ]
}

fn by_fault(measure: Measure) -> String {
    let of_scenario = |scenario| {
        let rounds = Rounds::of(scenario);
        by_kind(&faults::name(scenario), |kind| {
            let rounds = rounds.as_ref()?;
            let [median, worst] = [rounds.median(kind, measure), rounds.worst(kind, measure)].map(|s| rounds.show(s));
            Some(if median.starts_with("over") || rounds.0.len() == 1 { median } else { format!("{median} ({worst})") })
        })
    };
    table(&labels("Fault"), faults::scenarios().map(of_scenario))
}

fn election() -> String {
    let of_fault = |fault: Fault| {
        let rounds = Rounds::of(fault);
        let show = |seconds: f64| if seconds.is_finite() { format!("{seconds:.2}") } else { "no renewal".to_owned() };
        by_kind(&fault.to_string(), |kind| {
            let rounds = rounds.as_ref()?;
            let [median, worst] = [median(rounds.after_election(kind)), worst(rounds.after_election(kind))];
            Some(match median.is_finite() && rounds.0.len() > 1 {
                true => format!("{} ({})", show(median), show(worst)),
                false => show(median),
            })
        })
    };
    table(&labels("Fault"), [Fault::LeaderPowerOff, Fault::QuorumLoss].map(of_fault))
}

fn pace() -> String {
    let of_fault = |fault: Fault| {
        let figures: Option<Pace> = load(&pace::result_name(fault));
        let show = |column: &Column| rounds::show(column.silence, pace::WINDOW.as_secs_f64());
        let figures = figures.as_ref();
        row(&fault.to_string(), [figures.map(|f| show(&f.with_lookout)), figures.map(|f| show(&f.without))])
    };
    table("Fault|With the coordinator|Without", pace::FAULTS.map(of_fault))
}

fn far() -> String {
    let heading = "10 MB of|Round trip, ms|leasegate, s|Direct, s";
    let Some(figures) = load::<Vec<Far>>("links.far") else {
        return table(heading, [row("Lists and initial watch events", [None, None, None])]);
    };
    let of_case = |far: &Far| {
        let what = match far.transfer {
            Transfer::InitialEvents => "Initial watch events",
            Transfer::List => "A list",
        };
        numbers(&format!("{what}|{}", far.round_trip_ms), 1, [Some(far.proxied), Some(far.direct)])
    };
    table(heading, figures.iter().map(of_case))
}

fn lossy() -> String {
    let figures: Option<[Lossy; 2]> = load("links.lossy");
    let of = |name: &str, digits, figure: fn(&Lossy) -> f64| {
        numbers(name, digits, [1, 0].map(|twin| Some(figure(&figures.as_ref()?[twin]))))
    };
    let rows = [
        of("Lists completed", 0, |lossy| lossy.lists as f64),
        of("Lists failed", 0, |lossy| lossy.failed_lists as f64),
        of("Writes completed", 0, |lossy| lossy.writes as f64),
        of("Writes failed", 0, |lossy| lossy.failed_writes as f64),
        of("Watches ended", 0, |lossy| lossy.watches_ended as f64),
        of("Worst delay to a renewal, s", 1, |lossy| lossy.worst_delay),
    ];
    table("|leasegate|Direct", rows)
}

fn costs() -> String {
    let all_busy: Option<Vec<Overhead>> = load("overhead");
    let all_idle: Option<Vec<Idle>> = load("idle");
    let busy = |kind: usize| all_busy.as_ref()?.get(kind);
    let idle = |kind: usize| all_idle.as_ref()?.get(kind);
    let of = |name: &str, digits: usize, figure: &dyn Fn(usize) -> Option<f64>| {
        by_kind(name, |kind| {
            Some(if kind == DIRECT { "–".to_owned() } else { format!("{:.digits$}", figure(kind)?) })
        })
    };
    let rows = [
        of("Added latency, µs", 0, &|kind| Some(busy(kind)?.added_latency)),
        of("Its 95 % confidence interval, ± µs", 0, &|kind| Some(busy(kind)?.latency_noise)),
        of("CPU per call, µs", 0, &|kind| Some(busy(kind)?.cpu_per_call(idle(kind)?))),
        of("CPU per MiB, ms", 2, &|kind| Some(busy(kind)?.cpu_per_mib)),
        of("Idle CPU, % of a core", 3, &|kind| Some(idle(kind)?.cpu)),
        of("Memory at rest, MiB", 1, &|kind| Some(idle(kind)?.memory)),
        of(&format!("Memory with {WATCHES} watches, MiB"), 1, &|kind| Some(busy(kind)?.loaded_memory)),
    ];
    table(&labels(""), rows)
}

fn stalled() -> String {
    let figures: Option<Stalled> = load("stalled");
    let columns = [figures.as_ref().map(|stalled| &stalled.before), figures.as_ref().map(|stalled| &stalled.during)];
    let of = |name: &str, figure: fn(&Conditions) -> f64| numbers(name, 1, columns.map(|column| column.map(figure)));
    let rows = [
        of("Memory, MiB", |conditions| conditions.memory),
        of("Another caller's renewal, ms", |conditions| conditions.renewal),
        of("Its list of 5 MB, ms", |conditions| conditions.list),
    ];
    table(&format!("With {WATCHES} watches|Idle|Stalled"), rows)
}

fn servers() -> String {
    let idle: Option<Vec<Idle>> = load("idle");
    let with_fleets = |peers: [Option<String>; 2], ours: Option<f64>| {
        let times = |nodes: f64| ours.map(|ours| format!("{:.0}", nodes * ours));
        peers.into_iter().chain([ours.map(|ours| format!("{ours:.2}")), times(500.0), times(5000.0)])
    };
    let of = |name: &str, figure: fn(&Idle) -> f64| {
        let of_kind = |kind: usize| Some(figure(&idle.as_ref()?[kind]));
        row(name, with_fleets([DIRECT, HTTP].map(|kind| Some(format!("{:.2}", of_kind(kind)?))), of_kind(LEASEGATE)))
    };
    let millicores = load::<fleet::Cost>("fleet.cost").map(|cost| cost.millicores);
    let rows = [
        of("Requests of the proxy's own, a second", |idle| idle.own_requests),
        of("Open connections", |idle| idle.connections),
        of("New connections, a second", |idle| idle.new_connections),
        of("Packets, pings included, a second", |idle| idle.packets),
        of("KiB a second", |idle| idle.bytes / 1024.0),
        row("Server CPU above direct, millicores", with_fleets(["–"; 2].map(|dash| Some(dash.into())), millicores)),
    ];
    table("|Direct|HAProxy HTTP, tuned|leasegate|× 500 nodes|× 5,000 nodes", rows)
}

fn fleet_power_off() -> String {
    let figures: Option<fleet::PowerOff> = load("fleet.power-off");
    let of = |name: &str, cell: fn(&fleet::PowerOff) -> String| row(name, [figures.as_ref().map(cell)]);
    let rows = [
        of("Nodes that were using it", |seen| format!("{} of {}", seen.struck, fleet::NODES)),
        of("New connections to the survivors", |seen| seen.new_connections.to_string()),
        of("The most in one second", |seen| seen.peak_connections.to_string()),
        of("Requests in the busiest second", |seen| {
            format!("{} (before the fault: {})", seen.peak_requests, seen.quiet_peak_requests)
        }),
        of("Worst renewal delay", |seen| format!("{:.2} s", seen.worst_delay)),
        of("Failed renewals", |seen| seen.failures.to_string()),
        of("Relists", |seen| seen.relists.to_string()),
    ];
    table(&format!("In the {} s after a server is powered off|", fleet::AFTER_FAULT.as_secs()), rows)
}

fn surplus() -> String {
    let alone = Rounds::of(Fault::QuorumLoss).and_then(|mut rounds| rounds.0.pop()?.surplus);
    let many: Option<ExtraLoad> = load("fleet.quorum-loss");
    let of = |name: &str, figure: fn(&ExtraLoad) -> f64| {
        let name = format!("No quorum for {} s: {name}, a second", OUTAGE.as_secs());
        numbers(&name, 2, [&alone, &many].map(|surplus| surplus.as_ref().map(figure)))
    };
    let slow = [
        Rounds::of(Fault::SlowStorage).and_then(|rounds| rounds.attempts()),
        load::<fleet::Slowdown>("fleet.slow-storage").and_then(|slowdown| slowdown.attempts),
    ];
    let rows = [
        of("further attempts", |surplus| surplus.attempts),
        of("requests of the proxy's own", |surplus| surplus.own_requests),
        numbers("Slow storage: attempts per write", 2, slow),
    ];
    table("For each node|One proxy, a renewal every 50 ms|A hundred, a renewal every 10 s", rows)
}

fn labels(first: &str) -> String {
    by_kind(first, |kind| Some(Kind::ALL[kind].label().to_owned()))
}

fn by_kind(first: &str, cell: impl Fn(usize) -> Option<String>) -> String {
    row(first, (0..Kind::ALL.len()).map(cell))
}
