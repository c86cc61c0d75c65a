//! Races leasegate against a direct connection, nginx and HAProxy on a real control plane, and writes the figures
//! into docs/performance.md. Start it with `tests/real/run --race`.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

use support::lab;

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
mod pace;
mod page;
mod parallel;
mod plot;
mod relay;
mod results;
mod rounds;
mod stalled;
mod tables;
mod targets;
mod trial;

use std::process::ExitCode;
use std::thread;
use std::time::Instant;

use clap::Parser;

use contender::Arena;
use lab::{Layout, secs};

type Part = (&'static str, fn(&Arena));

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
    /// `faults`, one fault by name, `none`, `pace`, `relay`, `idle`, `overhead`, `links`, `stalled`, `fleet`, or `page` to
    /// measure nothing. By default, everything. The page takes the other parts from earlier runs.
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
        COSTS.map(|(name, _)| name).iter().chain(&["faults", "pace", "relay", "fleet", "page"]).map(|n| n.to_string()),
    );
    if let Some(unknown) = args.parts.iter().find(|part| !known.contains(part)) {
        eprintln!("There is no part named {unknown}. Choose from: {}", known.join(", "));
        return ExitCode::from(2);
    }
    trial::set(args.trial);
    let failed = measure(&args);

    page::write(args.parts.is_empty() || args.parts == ["page"]);
    let missed = targets::missed();
    failed.iter().for_each(|part| eprintln!("Failed: the part {part}. Name it to run it alone."));
    missed.iter().for_each(|target| eprintln!("Missed: {target}"));
    if failed.is_empty() && missed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Returns the parts that failed.
fn measure(args: &Args) -> Vec<String> {
    let wanted = |part: &str| args.parts.is_empty() || args.parts.iter().any(|chosen| chosen == part);
    let rounds = args.rounds.map_or(trial::or(3, 1), usize::from);
    let mut failed = Vec::new();

    let mut venue = Venue::new(|| Layout::of(3).stacked().relays(), &mut failed);
    if wanted("pace") {
        venue.run("pace", pace::measure);
    }
    if wanted("relay") {
        venue.run("relay", relay::measure);
    }
    // Two-of-five adds servers, so it goes last.
    let mut scenarios: Vec<_> = faults::scenarios().filter(|f| wanted("faults") || wanted(&faults::name(*f))).collect();
    scenarios.sort_by_key(|scenario| faults::servers(*scenario));
    for scenario in scenarios {
        venue.run(&faults::name(scenario), |arena| faults::race(arena, scenario, rounds, secs(args.window)));
    }
    drop(venue);

    let mut venue = Venue::new(|| Layout::of(3), &mut failed);
    COSTS.into_iter().filter(|(name, _)| wanted(name)).for_each(|(name, part)| venue.run(name, part));
    drop(venue);

    if wanted("fleet") {
        Venue::new(|| Layout::of(3).stacked().relays(), &mut failed).run("fleet", |arena| fleet::measure(&arena.lab));
    }
    failed
}

/// A lab that is started when a part first needs it, and again after a part has failed in it.
struct Venue<'a> {
    layout: fn() -> Layout<'static>,
    arena: Option<Arena>,
    failed: &'a mut Vec<String>,
}

impl<'a> Venue<'a> {
    fn new(layout: fn() -> Layout<'static>, failed: &'a mut Vec<String>) -> Self {
        Venue { layout, arena: None, failed }
    }

    fn run(&mut self, name: &str, part: impl FnOnce(&Arena) + Send) {
        results::forget(name);
        let start = Instant::now();
        let layout = self.layout;
        let running = self.arena.take();
        // The thread owns the lab, which keeps its logs under the thread's name if a panic drops it.
        let work = move || {
            let arena = running.unwrap_or_else(|| Arena::new(layout()));
            part(&arena);
            arena
        };
        let named = thread::Builder::new().name(format!("race-{name}"));
        self.arena = thread::scope(|scope| named.spawn_scoped(scope, work).unwrap().join().ok());
        if self.arena.is_none() {
            self.failed.push(name.to_owned());
        }
        eprintln!("==> {name} took {} s", start.elapsed().as_secs());
    }
}
