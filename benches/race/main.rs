//! Races leasegate against a direct connection, nginx and HAProxy on a real control plane, and writes the figures
//! into docs/performance.md. Start it with `tests/real/run --race`.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[path = "../../tests/real/lab/mod.rs"]
mod lab;

mod contender;
mod faults;
mod fleet;
mod idle;
mod meter;
mod overhead;
mod page;
mod plot;
mod results;

use clap::Parser;

const PARTS: [&str; 4] = ["overhead", "idle", "slowdown", "fleet"];

#[derive(Parser)]
struct Args {
    /// `faults`, one fault by name, `none`, `overhead`, `idle`, `slowdown`, `fleet`, or `page` to measure nothing.
    /// By default, everything. The page takes the other parts from earlier runs.
    parts: Vec<String>,
    /// How often each fault is repeated.
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// For how many seconds each fault is watched.
    #[arg(long, default_value_t = 8)]
    window: u64,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() {
    let args = Args::parse();
    if !args.bench {
        // `cargo test --all-targets` runs benchmarks too.
        return;
    }
    let mut known: Vec<_> = faults::scenarios().map(faults::name).collect();
    known.extend(PARTS.iter().chain(&["faults", "page"]).map(|part| part.to_string()));
    if let Some(unknown) = args.parts.iter().find(|part| !known.contains(part)) {
        eprintln!("There is no part named {unknown}. Choose from: {}", known.join(", "));
        std::process::exit(2);
    }
    let wanted = |part: &str| args.parts.is_empty() || args.parts.iter().any(|chosen| chosen == part);

    let scenarios: Vec<_> = faults::scenarios().filter(|f| wanted("faults") || wanted(&faults::name(*f))).collect();
    if !scenarios.is_empty() {
        faults::race(&scenarios, args.rounds, lab::secs(args.window));
    }
    let measures: [fn(); 4] = [overhead::measure, idle::measure, idle::measure_slowdown, fleet::measure];
    for (part, measure) in PARTS.into_iter().zip(measures) {
        if wanted(part) {
            measure();
        }
    }
    page::write();
}
