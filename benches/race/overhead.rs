//! What each contender costs while nothing fails. They take turns in short bursts, so that all meet the same noise.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::contender::{Contender, Kind, Lineup, RaceLab};
use crate::idle::Idle;
use crate::{meter, results, trial};

const BURSTS: usize = 400;
const BURST: usize = 10;
const DOWNLOADS: usize = 8;
pub const WATCHES: usize = 2500;
const MIB: f64 = 1024.0 * 1024.0;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Overhead {
    /// Added to a renewal, in µs: the median, over the rounds, of its burst's median less the direct one's.
    pub added_latency: f64,
    /// Half the width of that figure's 95 % confidence interval.
    pub latency_noise: f64,
    /// In µs, background work included.
    cpu_per_call: f64,
    /// In µs.
    time_per_call: f64,
    /// In ms.
    pub cpu_per_mib: f64,
    /// In MiB, with [`WATCHES`] idle watches.
    pub loaded_memory: f64,
    /// In MiB, with a tenth as many watches.
    pub lightly_loaded_memory: f64,
}

impl Overhead {
    /// In µs, less what health checks would have cost in the same time anyway.
    pub fn cpu_per_call(&self, idle: &Idle) -> f64 {
        self.cpu_per_call - self.time_per_call * idle.cpu / 100.0
    }
}

pub fn measure(race_lab: &RaceLab) {
    let bursts = trial::or(BURSTS, 5);
    let downloads = trial::or(DOWNLOADS, 1);
    let watches = trial::or(WATCHES, 20);
    let mut lineup = Lineup::start(race_lab);
    let mut figures = Kind::ALL.map(|_| Overhead::default());

    let mut latencies = Kind::ALL.map(|_| Vec::new());
    for turn in turns(bursts) {
        let began = Instant::now();
        let (times, cpu) = with_cpu(&lineup.contenders[turn], |contender| contender.client.time_renewals(BURST));
        // A burst begins with a GET.
        let calls = (bursts * (BURST + 1)) as f64;
        figures[turn].time_per_call += began.elapsed().as_secs_f64() * 1e6 / calls;
        figures[turn].cpu_per_call += cpu * 1e6 / calls;
        latencies[turn].push(results::median(times.iter().map(|time| time.as_secs_f64() * 1e6)));
    }
    for (figure, own) in figures.iter_mut().zip(&latencies) {
        let added = own.iter().zip(&latencies[Kind::Direct as usize]).map(|(own, direct)| own - direct);
        let (median, noise) = results::median_and_noise(added);
        figure.added_latency = median;
        figure.latency_noise = noise;
    }

    let list = race_lab.lab.repeated_list("large", trial::or(21, 2), 1_000_000).path;
    for turn in turns(downloads) {
        let (bytes, cpu) = with_cpu(&lineup.contenders[turn], |contender| contender.client.download(&list));
        figures[turn].cpu_per_mib += cpu * 1e3 / (bytes as f64 / MIB) / downloads as f64;
    }

    for (figure, mut contender) in figures.iter_mut().zip(lineup.contenders.drain(..)) {
        if !contender.pids().is_empty() {
            contender.client.keep_watching(watches / 10);
            figure.lightly_loaded_memory = meter::pss(&contender.pids());
            contender.client.keep_watching(watches - watches / 10);
            figure.loaded_memory = meter::pss(&contender.pids());
        }
        eprintln!("{:18} {figure:.2?}", contender.node.name);
    }
    results::save("overhead", &figures);
}

/// Each contender `count` times, in an order that favours none.
fn turns(count: usize) -> Vec<usize> {
    let mut random = fastrand::Rng::with_seed(1);
    let shuffled = |_| {
        let mut order = Kind::ALL.map(|kind| kind as usize);
        random.shuffle(&mut order);
        order
    };
    (0..count).flat_map(shuffled).collect()
}

fn with_cpu<T>(contender: &Contender, work: impl FnOnce(&Contender) -> T) -> (T, f64) {
    let pids = contender.pids();
    let before = meter::cpu(&pids);
    (work(contender), meter::cpu(&pids) - before)
}
