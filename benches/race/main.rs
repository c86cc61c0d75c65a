//! Races leasegate against a direct connection, nginx and HAProxy on a real control plane, and writes the figures
//! into docs/performance.md. Start it with `tests/real/run --race`.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod attempts;
mod contender;
mod election;
mod faults;
mod fleet;
mod idle;
mod links;
mod markdown;
mod meter;
mod overhead;
mod overload;
mod pace;
mod page;
mod parallel;
mod plot;
mod relay;
mod results;
mod rounds;
mod sidecar;
mod stalled;
mod tables;
mod targets;
mod trial;

use std::process::ExitCode;
use std::thread;
use std::time::Instant;

use clap::Parser;
use support::lab;

use contender::RaceLab;
use lab::{Layout, secs};

type Part = (&'static str, fn(&RaceLab));

/// These measure the node and its link, so they share a lab whose single etcd takes the least from the cores.
const COSTS: [Part; 4] = [
    ("idle", idle::measure),
    ("overhead", overhead::measure),
    ("links", links::measure),
    ("stalled", stalled::measure),
];

/// Exits with 1 if a target is missed or a part fails.
#[derive(Parser)]
struct Args {
    /// `faults`, one fault by name, `none`, `pace`, `relay`, `idle`, `overhead`, `links`, `stalled`, `fleet`,
    /// `overload`, `overload-balancer`, `overload-sidecars`, `sidecar`, or `page` to measure nothing. By default,
    /// everything. The page keeps the other parts' last figures.
    parts: Vec<String>,
    /// How often each fault but quorum-loss is repeated [default: 3, or 1 in a trial]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: Option<u16>,
    /// For how many seconds each fault is watched.
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u64).range(1..))]
    window: u64,
    /// Go through the parts at a small size, to check the race itself, and leave the page alone.
    #[arg(long)]
    trial: bool,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> ExitCode {
    let args = Args::parse();
    if !args.bench {
        // `cargo test --all-targets` runs benchmarks too.
        return ExitCode::SUCCESS;
    }
    let mut known: Vec<_> = faults::scenarios().map(faults::name).collect();
    known.extend(
        COSTS
            .map(|(name, _)| name)
            .iter()
            .chain(&["faults", "pace", "relay", "fleet", "sidecar", "page"])
            .map(|n| n.to_string()),
    );
    known.extend(overload::PARTS.map(String::from));
    if let Some(unknown) = args.parts.iter().find(|part| !known.contains(part)) {
        eprintln!("There is no part named {unknown}. Choose from: {}", known.join(", "));
        return ExitCode::from(2);
    }
    trial::set(args.trial);
    meter::uncache(lab::binary());
    let failed = measure(&args);

    page::write(args.parts.is_empty() || args.parts == ["page"]);
    let missed = targets::missed();
    for part in &failed {
        eprintln!("Failed: the part {part}. Name it to run it alone.");
    }
    for target in &missed {
        eprintln!("Missed: {target}");
    }
    if failed.is_empty() && missed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Returns the parts that failed.
fn measure(args: &Args) -> Vec<String> {
    let wanted = |part: &str| args.parts.is_empty() || args.parts.iter().any(|chosen| chosen == part);
    let rounds = args.rounds.map_or(trial::or(3, 1), usize::from);
    let mut failed = Vec::new();

    let mut lazy_lab = LazyLab::new(|| Layout::of(3).stacked().relays(), &mut failed);
    if wanted("pace") {
        lazy_lab.run("pace", pace::measure);
    }
    if wanted("relay") {
        lazy_lab.run("relay", relay::measure);
    }
    // Two-of-five adds servers, so it goes last.
    let mut scenarios: Vec<_> = faults::scenarios().filter(|f| wanted("faults") || wanted(&faults::name(*f))).collect();
    scenarios.sort_by_key(|scenario| faults::servers(*scenario));
    for scenario in scenarios {
        lazy_lab.run(&faults::name(scenario), |race_lab| faults::race(race_lab, scenario, rounds, secs(args.window)));
    }
    drop(lazy_lab);

    let mut lazy_lab = LazyLab::new(|| Layout::of(3), &mut failed);
    for (name, part) in COSTS.into_iter().filter(|(name, _)| wanted(name)) {
        lazy_lab.run(name, part);
    }
    drop(lazy_lab);

    if wanted("fleet") {
        LazyLab::new(|| Layout::of(3).stacked().relays(), &mut failed)
            .run("fleet", |race_lab| fleet::measure(&race_lab.lab));
    }
    let behind_a_balancer = || Layout::of(3).flags(&["--advertise-address=10.77.2.1"]);
    let layouts: [fn() -> Layout<'static>; 3] = [|| Layout::of(3), behind_a_balancer, || Layout::of(3)];
    for (part, layout) in overload::PARTS.into_iter().zip(layouts).filter(|(part, _)| wanted(part)) {
        LazyLab::new(layout, &mut failed).run(part, |race_lab| overload::measure(&race_lab.lab, part));
    }
    if wanted("sidecar") {
        results::forget("sidecar");
        let measured = thread::Builder::new().name("race-sidecar".into()).spawn(sidecar::measure).unwrap().join();
        failed.extend(measured.err().map(|_| "sidecar".into()));
    }
    failed
}

/// A lab that is started when a part first needs it, and again after a part has failed in it.
struct LazyLab<'a> {
    layout: fn() -> Layout<'static>,
    race_lab: Option<RaceLab>,
    failed: &'a mut Vec<String>,
}

impl<'a> LazyLab<'a> {
    fn new(layout: fn() -> Layout<'static>, failed: &'a mut Vec<String>) -> Self {
        LazyLab { layout, race_lab: None, failed }
    }

    fn run(&mut self, name: &str, part: impl FnOnce(&RaceLab) + Send) {
        results::forget(name);
        let start = Instant::now();
        let layout = self.layout;
        let running = self.race_lab.take();
        // The thread owns the lab, which keeps its logs under the thread's name if a panic drops it.
        let work = move || {
            let race_lab = running.unwrap_or_else(|| RaceLab::new(layout()));
            part(&race_lab);
            race_lab
        };
        let named = thread::Builder::new().name(format!("race-{name}"));
        self.race_lab = thread::scope(|scope| named.spawn_scoped(scope, work).unwrap().join().ok());
        if self.race_lab.is_none() {
            self.failed.push(name.to_owned());
        }
        eprintln!("==> {name} took {} s", start.elapsed().as_secs());
    }
}
