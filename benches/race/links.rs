//! A far node and a lossy link: leasegate beside a direct client, each on a link of its own.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::contender::RaceLab;
use crate::idle::KUBELET_PACE;
use crate::lab::{Client, Lab, Shape, Tally, Twins, secs};
use crate::{parallel, results, trial};

pub const ROUND_TRIPS_MS: [u64; 2] = [200, 600];
const REPEATS: usize = 3;
/// Together they are 10 MB.
const OBJECTS: usize = 100;
const OBJECT_BYTES: usize = 100_000;
/// Between the starts of transfers, so that their bursts seldom compete for a core.
const STAGGER: Duration = secs(1);

pub const LOSSES: [f64; 12] = [0.2; 12];
pub const LOSSY_PERIOD: Duration = secs(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transfer {
    InitialEvents,
    List,
}

/// The median time of one transfer at one distance, in seconds.
#[derive(Debug, Serialize, Deserialize)]
pub struct Far {
    pub round_trip_ms: u64,
    pub transfer: Transfer,
    pub direct: f64,
    pub proxied: f64,
}

/// What the clients of one kind got done on all the lossy links together.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Lossy {
    pub lists: usize,
    pub failed_lists: usize,
    pub writes: usize,
    pub failed_writes: usize,
    pub watches_ended: usize,
    pub worst_delay: f64,
}

pub fn measure(RaceLab { lab, .. }: &RaceLab) {
    // A lossy link carries too little to disturb the far ones.
    thread::scope(|scope| {
        scope.spawn(|| results::save("links.lossy", &lossy(lab)));
        results::save("links.far", &far(lab));
    });
}

/// Each transfer has new hosts, so it is the first large one on its connection, as when a kubelet starts.
fn far(lab: &Lab) -> Vec<Far> {
    let list = lab.repeated_list("far", OBJECTS, OBJECT_BYTES).path;
    let repeats = trial::or(REPEATS, 1);
    // The slowest go first.
    let cases = ROUND_TRIPS_MS.iter().rev().flat_map(|ms| [(*ms, Transfer::InitialEvents), (*ms, Transfer::List)]);
    let runs: Vec<_> = cases.flat_map(|case| vec![case; repeats]).collect();
    let all_twins = parallel::map(runs.iter().enumerate(), |(number, (ms, _))| {
        let mut twins = Twins::start(lab, &format!("far-{number}"), Shape::far(Duration::from_millis(*ms)));
        twins.keep_busy(KUBELET_PACE);
        twins
    });

    let clients = all_twins.iter().flat_map(Twins::both).map(|twin| &twin.client);
    let times = parallel::map(clients.enumerate(), |(turn, client)| {
        sleep(STAGGER * turn as u32);
        time(client, runs[turn / 2].1, &list)
    });
    let figure = |(runs, times): (&[(u64, Transfer)], &[f64])| {
        eprintln!("far {:?}: direct and proxied in turn {times:.2?}", runs[0]);
        let [direct, proxied] = [0, 1].map(|twin| results::median(times.iter().copied().skip(twin).step_by(2)));
        Far { round_trip_ms: runs[0].0, transfer: runs[0].1, direct, proxied }
    };
    runs.chunks(repeats).zip(times.chunks(2 * repeats)).map(figure).rev().collect()
}

fn time(client: &Client, transfer: Transfer, list: &str) -> f64 {
    let start = Instant::now();
    match transfer {
        Transfer::List => assert!(client.download(list) > OBJECTS * OBJECT_BYTES),
        // A watch from version 0 begins with every object.
        Transfer::InitialEvents => client.read_events(&format!("{list}&watch=true"), OBJECTS).unwrap(),
    }
    start.elapsed().as_secs_f64()
}

/// The direct clients, then the proxied ones.
fn lossy(lab: &Lab) -> [Lossy; 2] {
    let period = trial::or(LOSSY_PERIOD, secs(10));
    let list = lab.repeated_list("lossy", 5, OBJECT_BYTES);
    lab.allow_writes();
    let write = lab.repeated_slow_write();
    let runs = parallel::map(LOSSES.into_iter().enumerate(), |(number, loss)| {
        let mut twins = Twins::start(lab, &format!("lossy-{number}"), Shape::CLEAN);
        twins.keep_busy(KUBELET_PACE);
        twins.set_links(Shape::lossy(loss));
        let tallies = twins.work([&list, &write], period, || {
            sleep(period);
            twins.set_links(Shape::CLEAN);
        });
        (twins, tallies)
    });
    let mut figures = [Lossy::default(), Lossy::default()];
    for (twins, tallies) in &runs {
        for ((figure, twin), tallies) in figures.iter_mut().zip(twins.both()).zip(tallies) {
            figure.add(&twin.client, tallies);
        }
    }
    eprintln!("lossy: direct and proxied {figures:.2?}");
    figures
}

impl Lossy {
    fn add(&mut self, client: &Client, [lists, writes]: &[Tally; 2]) {
        let seen = client.experience();
        self.lists += lists.times.len();
        self.failed_lists += lists.failures.len();
        self.writes += writes.times.len();
        self.failed_writes += writes.failures.len();
        self.watches_ended += seen.watches_ended;
        self.worst_delay = self.worst_delay.max(seen.worst_delay);
    }

    pub fn failures(&self) -> usize {
        self.failed_lists + self.failed_writes
    }
}
