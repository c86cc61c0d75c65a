//! What leasegate must achieve, beside what was measured.

use crate::attempts::ExtraLoad;
use crate::contender::{DIRECT, HTTP, Kind, LEASEGATE};
use crate::fleet;
use crate::idle::Idle;
use crate::lab::Fault;
use crate::links::{Far, Lossy};
use crate::markdown::{self, MISSING};
use crate::overhead::Overhead;
use crate::overload;
use crate::pace::{self, Pace};
use crate::relay::{self, Row};
use crate::results::{load, worst};
use crate::rounds::{DELAY, Measure, Rounds, SILENCE};
use crate::sidecar;
use crate::stalled::Stalled;

/// The faults of one server that close no connection.
const SILENT_FAULTS: [Fault; 5] =
    [Fault::PowerOff, Fault::TwoOfFive, Fault::Freeze, Fault::StorageLoss, Fault::MemberRemoval];
/// The bound that docs/configuration.md states, in MiB.
const STALLED_MEMORY: f64 = 256.0;

struct Target {
    name: String,
    limit: f64,
    /// `None` if its part failed or has not been run.
    figure: Option<f64>,
}

pub fn table() -> String {
    let row = |target: Target| {
        let verdict = if target.is_missed() { "**missed**" } else { "met" };
        let outcome = target.figure.map_or(format!("{MISSING}|"), |figure| format!("{figure:.2}|{verdict}"));
        format!("{}|{:.2}|{outcome}", target.name, target.limit)
    };
    markdown::table("Measure|At most|Measured|", all().map(row))
}

pub fn missed() -> Vec<String> {
    let describe = |target: Target| Some(format!("{}: {:.3} against {:.3}", target.name, target.figure?, target.limit));
    all().filter(Target::is_missed).filter_map(describe).collect()
}

impl Target {
    fn is_missed(&self) -> bool {
        self.figure.is_some_and(|figure| figure.is_nan() || figure > self.limit)
    }
}

fn target(name: &str, limit: f64, figure: impl FnOnce() -> Option<f64>) -> Target {
    Target { name: name.to_owned(), limit, figure: figure() }
}

fn all() -> impl Iterator<Item = Target> {
    [
        one_server(),
        all_of_etcd(),
        at_pace(),
        of_the_relay(),
        on_bad_links(),
        on_the_node(),
        on_the_servers(),
        under_overload(),
        of_the_sidecar(),
    ]
    .into_iter()
    .flatten()
}

/// Over those of the faults that have been run, so that one part alone is judged too.
fn worst_of(faults: &[Fault], figure: impl Fn(&Rounds) -> f64) -> Option<f64> {
    faults.iter().filter_map(|fault| Rounds::of(*fault)).map(|rounds| figure(&rounds)).reduce(f64::max)
}

fn one_server() -> Vec<Target> {
    let failures = [&SILENT_FAULTS[..], &[Fault::Terminate]].concat();
    let best_peer =
        |rounds: &Rounds| (1..Kind::ALL.len()).map(|kind| rounds.median(kind, SILENCE)).fold(f64::MAX, f64::min);
    vec![
        target("Renewal delay above no fault, worst round, s", 0.25, || {
            Some(
                worst_of(&failures, |rounds| rounds.worst(LEASEGATE, DELAY))?
                    - Rounds::of(None)?.median(LEASEGATE, DELAY),
            )
        }),
        target("The same, median round ÷ HAProxy HTTP's", 0.2, || {
            let calm = Rounds::of(None)?;
            let above_calm = |rounds: &Rounds, kind| rounds.median(kind, DELAY) - calm.median(kind, DELAY);
            worst_of(&SILENT_FAULTS, |rounds| above_calm(rounds, LEASEGATE) / above_calm(rounds, HTTP))
        }),
        target("Watch silence, worst round, s", 3.0, || worst_of(&failures, |rounds| rounds.worst(LEASEGATE, SILENCE))),
        target("The same, median round ÷ the best peer's", 0.5, || {
            worst_of(&SILENT_FAULTS, |rounds| rounds.median(LEASEGATE, SILENCE) / best_peer(rounds))
        }),
        target("Relists", 0.0, || {
            let faults = [&failures[..], &[Fault::LeaderPowerOff]].concat();
            worst_of(&faults, |rounds| rounds.worst(LEASEGATE, |seen| seen.relists as f64))
        }),
    ]
}

fn all_of_etcd() -> Vec<Target> {
    let delay_over_direct =
        |fault| worst_of(&[fault], |rounds| rounds.worst(LEASEGATE, DELAY) / rounds.worst(DIRECT, DELAY));
    let upsets: Measure = |seen| (seen.failures + seen.watches_ended) as f64;
    let slowdown = || load::<fleet::Slowdown>("fleet.slow-storage");
    vec![
        target("Leader's power-off: from the new leader to a renewal, worst round, s", 0.3, || {
            worst_of(&[Fault::LeaderPowerOff], |rounds| worst(rounds.after_election(LEASEGATE)))
        }),
        target("No quorum: renewal delay ÷ direct", 1.1, || delay_over_direct(Fault::QuorumLoss)),
        target("No quorum: further attempts a second", 1.0, || {
            Some(Rounds::of(Fault::QuorumLoss)?.0.pop()?.surplus?.attempts)
        }),
        target("The same, on the worst of a hundred nodes", 1.0, || {
            Some(load::<ExtraLoad>("fleet.quorum-loss")?.attempts)
        }),
        target("Slow storage: renewal delay ÷ direct", 1.1, || delay_over_direct(Fault::SlowStorage)),
        target("Slow storage: failed renewals and moved watches", 0.0, || {
            worst_of(&[Fault::SlowStorage], |rounds| rounds.worst(LEASEGATE, upsets))
        }),
        target("Attempts per write, healthy", 1.02, || Rounds::of(None)?.attempts()),
        target("The same, for real kubelets", 1.02, || load::<fleet::Cost>("fleet.cost")?.kubelet_attempts),
        target("Attempts per write, slow storage", 1.2, || Rounds::of(Fault::SlowStorage)?.attempts()),
        target("The same, for real kubelets", 1.2, || slowdown()?.kubelet_attempts),
        target("The same, for a hundred nodes", 1.2, || slowdown()?.attempts),
    ]
}

fn at_pace() -> Vec<Target> {
    let figures = |fault| load::<Pace>(&pace::result_name(fault));
    let limits = [(Fault::StorageLoss, 2.5, 13.0), (Fault::WatchStall, 4.0, 13.0), (Fault::PowerOff, 2.5, 2.5)];
    let of_fault = |(fault, with_lookout, without)| {
        let name = format!("Watch silence at a kubelet's pace, {fault}, with the coordinator, s");
        [
            target(&name, with_lookout, || Some(figures(fault)?.with_lookout.silence)),
            target("The same without it, s", without, || Some(figures(fault)?.without.silence)),
        ]
    };
    let worst_of_all =
        |figure: fn(Pace) -> f64| pace::FAULTS.into_iter().filter_map(figures).map(figure).reduce(f64::max);
    let overall = [
        target("Relists at a kubelet's pace", 0.0, || {
            worst_of_all(|pace| (pace.with_lookout.relists + pace.without.relists) as f64)
        }),
        target("Open connections, with the coordinator", 4.0, || worst_of_all(|pace| pace.with_lookout.connections)),
    ];
    limits.into_iter().flat_map(of_fault).chain(overall).collect()
}

fn of_the_relay() -> Vec<Target> {
    let figures = || load::<relay::Figures>("relay");
    let of_silence = |figure: fn(Row) -> f64| figures()?.silence.map(figure).into_iter().reduce(f64::max);
    vec![
        target("The relay's port: watch silence above the proxy's, s", 0.5, || {
            of_silence(|measured| measured.relay - measured.proxy)
        }),
        target("The same silence ÷ the best TCP peer's", 0.5, || {
            of_silence(|measured| measured.relay / measured.peers.into_iter().fold(f64::MAX, f64::min))
        }),
        target("Its relists", 0.0, || Some(figures()?.relists as f64)),
        target("Its CPU per MiB ÷ nginx's", 1.2, || {
            figures().map(|measured| measured.cpu_per_mib.relay / measured.cpu_per_mib.peers[0])
        }),
    ]
}

fn on_bad_links() -> Vec<Target> {
    let lossy = |count: fn(&Lossy) -> usize| Some(load::<[Lossy; 2]>("links.lossy")?.map(|side| count(&side) as f64));
    let shortfall = |[direct, proxied]: [f64; 2]| 1.0 - proxied / direct;
    let excess = |[direct, proxied]: [f64; 2]| proxied - 1.25 * direct;
    vec![
        target("Far node: time for 10 MB ÷ direct", 1.2, || {
            Some(worst(load::<Vec<Far>>("links.far")?.iter().map(|far| far.proxied / far.direct)))
        }),
        target("Lossy link: lists done, short of direct's by this share", 0.25, || lossy(|it| it.lists).map(shortfall)),
        target("The same for writes", 0.25, || lossy(|it| it.writes).map(shortfall)),
        target("Those that failed, less 1.25 × direct's", 0.0, || lossy(Lossy::failures).map(excess)),
        target("Watches ended, less 1.25 × direct's", 0.0, || lossy(|lossy| lossy.watches_ended).map(excess)),
    ]
}

fn on_the_node() -> Vec<Target> {
    let busy = |kind| Some(load::<Vec<Overhead>>("overhead")?.swap_remove(kind));
    let over_http = |figure: &dyn Fn(usize) -> Option<f64>| Some(figure(LEASEGATE)? / figure(HTTP)?);
    vec![
        target("Added latency ÷ HAProxy HTTP's", 0.5, || over_http(&|kind| Some(busy(kind)?.added_latency))),
        target("CPU per call ÷ HAProxy HTTP's", 1.1, || {
            over_http(&|kind| Some(busy(kind)?.cpu_per_call(&idle(kind)?)))
        }),
        target("CPU per MiB ÷ HAProxy HTTP's", 0.5, || over_http(&|kind| Some(busy(kind)?.cpu_per_mib))),
        target("Idle CPU, % of a core", 0.2, || Some(idle(LEASEGATE)?.cpu)),
        target("Memory at rest ÷ HAProxy HTTP's", 1.1, || over_http(&|kind| Some(idle(kind)?.memory))),
        target("Memory with idle watches, MiB", 32.0, || Some(busy(LEASEGATE)?.loaded_memory)),
        target("The same ÷ with a tenth of them", 10.0, || {
            busy(LEASEGATE).map(|us| us.loaded_memory / us.lightly_loaded_memory)
        }),
        target("Memory with stalled readers, MiB", STALLED_MEMORY, || Some(load::<Stalled>("stalled")?.during.memory)),
    ]
}

fn on_the_servers() -> Vec<Target> {
    let cost = || load::<fleet::Cost>("fleet.cost");
    vec![
        target("Own requests a second", 0.2, || Some(idle(LEASEGATE)?.own_requests)),
        target("The same ÷ tuned HAProxy's", 1.0 / 6.0, || {
            Some(idle(LEASEGATE)?.own_requests / idle(HTTP)?.own_requests)
        }),
        target("Own requests a second, mean of a hundred nodes", 0.2, || Some(cost()?.own_requests)),
        target("Open connections", 4.0, || Some(idle(LEASEGATE)?.connections)),
        target("The same, mean of a hundred nodes", 4.0, || Some(cost()?.connections)),
        target("Server CPU above direct, millicores a node", 0.6, || Some(cost()?.millicores)),
    ]
}

fn under_overload() -> Vec<Target> {
    vec![
        target("Busy servers after a freeze: recovery later than direct's, s", 15.0, || {
            overload::worst_of(|case| case.proxied.recovery - case.direct.recovery)
        }),
        target("Its late nodes, less direct's", 0.0, || {
            overload::worst_of(|case| case.proxied.late_nodes as f64 - case.direct.late_nodes as f64)
        }),
    ]
}

fn idle(kind: usize) -> Option<Idle> {
    Some(load::<Vec<Idle>>("idle")?.swap_remove(kind))
}

fn of_the_sidecar() -> Vec<Target> {
    vec![
        target("A sidecar at rest, MiB", 16.0, || sidecar::figure(|costs| costs.memory)),
        target("What it adds to a pod's start, s", 1.0, || sidecar::figure(|costs| costs.start[0] - costs.start[1])),
        target("What the webhook adds to a pod's creation, ms", 10.0, || {
            sidecar::figure(|costs| costs.creation[0] - costs.creation[1])
        }),
    ]
}
