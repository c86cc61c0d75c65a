//! Puts the stored figures between the markers of docs/performance.md. A table that lacks a part is left as it is.

use std::fs;
use std::path::Path;

use crate::contender::Kind;
use crate::faults::{self, Round};
use crate::fleet::{self, Fleet};
use crate::idle::{Idle, Slowdown};
use crate::lab::{Experience, Fault};
use crate::overhead::{self, Overhead};
use crate::plot;
use crate::results::{load, median, worst};

const US: usize = Kind::Leasegate as usize;
const DIRECT: usize = Kind::Direct as usize;
const HTTP: usize = Kind::HaproxyHttp as usize;
const SILENT_FAULTS: [Fault; 4] = [Fault::PowerOff, Fault::TwoOfFive, Fault::Freeze, Fault::StorageLoss];

/// Reads one figure from what a contender went through.
pub type Measure = fn(&Experience) -> f64;
pub const DELAY: Measure = |seen| seen.worst_delay;
pub const SILENCE: Measure = |seen| seen.worst_silence;

/// Every round of one scenario.
pub struct Rounds(Vec<Round>);

impl Rounds {
    pub fn of(scenario: Option<Fault>) -> Option<Rounds> {
        load(&faults::name(scenario)).map(Rounds)
    }

    pub fn median(&self, contender: usize, measure: Measure) -> f64 {
        median(self.0.iter().map(|round| measure(&round.contenders[contender])))
    }

    pub fn worst(&self, contender: usize, measure: Measure) -> f64 {
        worst(self.0.iter().map(|round| measure(&round.contenders[contender])))
    }

    /// A wait that filled the window had not ended.
    pub fn show(&self, seconds: f64) -> String {
        let window = self.0[0].window;
        match seconds {
            _ if seconds > window - 0.3 => format!("over {window}"),
            ..1.0 => format!("{seconds:.2}"),
            _ => format!("{seconds:.1}"),
        }
    }

    fn attempts(&self) -> f64 {
        worst(self.0.iter().map(|round| round.attempts))
    }
}

pub fn write() {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs");
    let mut page = fs::read_to_string(docs.join("performance.md")).unwrap();
    let tables = [
        ("delay", by_fault(DELAY)),
        ("silence", by_fault(SILENCE)),
        ("costs", costs()),
        ("servers", servers()),
        ("fleet", load("fleet").map(fleet_table)),
        ("targets", targets()),
    ];
    for (name, table) in tables {
        let Some(table) = table else { continue };
        println!("{name}:\n{table}");
        let marker = format!("<!-- race: {name} -->\n");
        let start = page.find(&marker).unwrap_or_else(|| panic!("the page lacks {marker}")) + marker.len();
        let length = page[start..].find("<!-- end -->").unwrap();
        page.replace_range(start..start + length, &format!("\n{table}\n"));
    }
    fs::write(docs.join("performance.md"), page).unwrap();
    if let Some(plot) = plot::draw() {
        fs::write(docs.join("performance.svg"), plot).unwrap();
    }
}

fn by_fault(measure: Measure) -> Option<String> {
    let row = |scenario| {
        let rounds = Rounds::of(scenario)?;
        Some(by_kind(&faults::name(scenario), |kind| {
            let [median, worst] = [rounds.median(kind, measure), rounds.worst(kind, measure)].map(|s| rounds.show(s));
            if median.starts_with("over") { median } else { format!("{median} ({worst})") }
        }))
    };
    let rows: Option<Vec<_>> = faults::scenarios().map(row).collect();
    Some(table(by_kind("Fault", label), rows?))
}

fn costs() -> Option<String> {
    let (busy, idle): (Vec<Overhead>, Vec<Idle>) = (load("overhead")?, load("idle")?);
    let row = |name: &str, digits: usize, figure: &dyn Fn(usize) -> f64| {
        by_kind(name, |kind| if kind == DIRECT { "–".to_owned() } else { format!("{:.digits$}", figure(kind)) })
    };
    let loaded = format!("Memory with {} watches, MiB", overhead::WATCHES);
    let rows = vec![
        row("Added latency, µs", 0, &|kind| busy[kind].added_latency),
        row("Its 95 % confidence interval, ± µs", 0, &|kind| busy[kind].latency_noise),
        row("CPU per call, µs", 0, &|kind| busy[kind].cpu_per_call(&idle[kind])),
        row("CPU per MiB, ms", 2, &|kind| busy[kind].cpu_per_mib),
        row("Idle CPU, % of a core", 3, &|kind| idle[kind].cpu),
        row("Memory at rest, MiB", 1, &|kind| idle[kind].memory),
        row(&loaded, 1, &|kind| busy[kind].loaded_memory),
    ];
    Some(table(by_kind("", label), rows))
}

fn servers() -> Option<String> {
    let (idle, fleet): (Vec<Idle>, Fleet) = (load("idle")?, load("fleet")?);
    let row = |name: &str, figure: &dyn Fn(&Idle) -> f64| {
        let one = [DIRECT, HTTP, US].map(|kind| format!("{:.2}", figure(&idle[kind])));
        let many = [500.0, 5000.0].map(|nodes| format!("{:.0}", nodes * figure(&idle[US])));
        [&[name.to_owned()][..], &one, &many].concat()
    };
    let cpu = (fleet.proxied_cpu - fleet.direct_cpu) / fleet::NODES as f64 * 1000.0;
    let added_cpu = format!("Server CPU above direct, millicores|–|–|{cpu:.2}|{:.0}|{:.0}", cpu * 500.0, cpu * 5000.0);
    let rows = vec![
        row("Requests of the proxy's own, a second", &|idle| idle.own_requests),
        row("Open connections", &|idle| idle.connections),
        row("New connections, a second", &|idle| idle.new_connections),
        row("Packets, pings included, a second", &|idle| idle.packets),
        row("KiB a second", &|idle| idle.bytes / 1024.0),
        cells(&added_cpu),
    ];
    Some(table(cells("|Direct|HAProxy HTTP, tuned|leasegate|× 500 nodes|× 5,000 nodes"), rows))
}

fn fleet_table(fleet: Fleet) -> String {
    let rows = [
        format!("Nodes that were using it|{} of {}", fleet.struck, fleet::NODES),
        format!("New connections to the survivors|{}", fleet.new_connections),
        format!("The most in one second|{}", fleet.peak_connections),
        format!(
            "Requests in the busiest second|{} (before the fault: {})",
            fleet.peak_requests, fleet.quiet_peak_requests
        ),
        format!("Worst renewal delay|{:.2} s", fleet.worst_delay),
        format!("Failed renewals|{}", fleet.failures),
        format!("Relists|{}", fleet.relists),
    ];
    let heading = format!("In the {} s after a server is powered off|", fleet::AFTERMATH.as_secs());
    table(cells(&heading), rows.iter().map(|row| cells(row)).collect())
}

fn targets() -> Option<String> {
    let (busy, idle, pace): (Vec<Overhead>, Vec<Idle>, Slowdown) =
        (load("overhead")?, load("idle")?, load("slowdown")?);
    let (calm, slow) = (Rounds::of(None)?, Rounds::of(Some(Fault::SlowStorage))?);
    let silent = SILENT_FAULTS.map(|fault| Rounds::of(Some(fault))).into_iter().collect::<Option<Vec<_>>>()?;
    let terminate = Rounds::of(Some(Fault::Terminate))?;
    let failures = || silent.iter().chain([&terminate]);

    let above_calm = |rounds: &Rounds, kind| rounds.median(kind, DELAY) - calm.median(kind, DELAY);
    let best_peer =
        |rounds: &Rounds| (1..Kind::ALL.len()).map(|kind| rounds.median(kind, SILENCE)).fold(f64::MAX, f64::min);
    let cpu_per_call = |kind: usize| busy[kind].cpu_per_call(&idle[kind]);
    let upsets: Measure = |seen| (seen.failures + seen.watches_ended) as f64;
    let rows = [
        (
            "Renewal delay above no fault, worst round, s",
            0.25,
            worst(failures().map(|r| r.worst(US, DELAY))) - calm.median(US, DELAY),
        ),
        (
            "The same, median round ÷ HAProxy HTTP's",
            0.2,
            worst(silent.iter().map(|r| above_calm(r, US) / above_calm(r, HTTP))),
        ),
        ("Watch silence, worst round, s", 3.0, worst(failures().map(|r| r.worst(US, SILENCE)))),
        (
            "The same, median round ÷ the best peer's",
            0.5,
            worst(silent.iter().map(|r| r.median(US, SILENCE) / best_peer(r))),
        ),
        ("Relists", 0.0, worst(failures().map(|r| r.worst(US, |seen| seen.relists as f64)))),
        ("Slow storage: renewal delay ÷ direct", 1.1, slow.worst(US, DELAY) / slow.worst(DIRECT, DELAY)),
        ("Slow storage: failed renewals and moved watches", 0.0, slow.worst(US, upsets)),
        ("Attempts per write, healthy", 1.02, calm.attempts().max(pace.healthy_attempts)),
        ("Attempts per write, slow storage", 1.2, slow.attempts().max(pace.slow_attempts)),
        ("Added latency ÷ HAProxy HTTP's", 0.5, busy[US].added_latency / busy[HTTP].added_latency),
        ("CPU per call ÷ HAProxy HTTP's", 0.7, cpu_per_call(US) / cpu_per_call(HTTP)),
        ("CPU per MiB ÷ HAProxy HTTP's", 0.5, busy[US].cpu_per_mib / busy[HTTP].cpu_per_mib),
        ("Memory at rest ÷ HAProxy HTTP's", 1.0, idle[US].memory / idle[HTTP].memory),
        ("Memory with idle watches, MiB", 64.0, busy[US].loaded_memory),
        ("The same ÷ with a tenth of them", 10.0, busy[US].loaded_memory / busy[US].lightly_loaded_memory),
        ("Own requests a second", 0.5, idle[US].own_requests),
        ("The same ÷ tuned HAProxy's", 1.0 / 6.0, idle[US].own_requests / idle[HTTP].own_requests),
        ("Idle CPU, % of a core", 0.2, idle[US].cpu),
    ];
    let row = |(name, limit, figure): (&str, f64, f64)| {
        cells(&format!("{name}|{limit:.2}|{figure:.2}|{}", if figure <= limit { "met" } else { "**missed**" }))
    };
    Some(table(cells("Measure|At most|Measured|"), rows.map(row).into()))
}

fn label(kind: usize) -> String {
    Kind::ALL[kind].label().to_owned()
}

fn by_kind(first: &str, cell: impl Fn(usize) -> String) -> Vec<String> {
    [first.to_owned()].into_iter().chain((0..Kind::ALL.len()).map(cell)).collect()
}

fn cells(row: &str) -> Vec<String> {
    row.split('|').map(str::to_owned).collect()
}

fn table(heading: Vec<String>, rows: Vec<Vec<String>>) -> String {
    let rule = vec!["---".to_owned(); heading.len()];
    [heading, rule].into_iter().chain(rows).map(|cells| format!("| {} |\n", cells.join(" | "))).collect()
}
