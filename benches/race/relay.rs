//! The relay's port beside the TCP proxies. The node's own client renews through leasegate meanwhile, as a kubelet would.

use std::thread::sleep;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::contender::{Contender, Kind, LEASEGATE, Lineup, RELAY, RaceLab};
use crate::lab::{Client, Fault, KUBELET_CONF, secs, tick};
use crate::markdown::{numbers, table};
use crate::results::{load, median, save};
use crate::{faults, meter, trial};

pub const FAULTS: [Fault; 2] = [Fault::PowerOff, Fault::StorageLoss];
const PEERS: [Kind; 3] = [Kind::Nginx, Kind::HaproxyKubespray, Kind::HaproxyTcp];
const WINDOW: Duration = secs(8);
/// After this, the requests that opened a connection's watches can no longer be writes that are still running.
const SETTLED: Duration = secs(36);

/// One figure for each way through.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Row {
    pub relay: f64,
    /// Through the relay, on a connection that is only seconds old.
    pub young: f64,
    pub proxy: f64,
    /// In the order of [`PEERS`], so nginx is first.
    pub peers: [f64; 3],
}

#[derive(Serialize, Deserialize)]
pub struct Figures {
    /// For each of [`FAULTS`], the median round, in seconds.
    pub silence: [Row; 2],
    pub relists: usize,
    /// In ms.
    pub cpu_per_mib: Row,
}

impl Row {
    fn of(relay: f64, of_kind: impl Fn(usize) -> f64) -> Row {
        Row { relay, young: relay, proxy: of_kind(LEASEGATE), peers: PEERS.map(|kind| of_kind(kind as usize)) }
    }

    fn median(rows: &[Row]) -> Row {
        let of = |figure: &dyn Fn(&Row) -> f64| median(rows.iter().map(figure));
        Row {
            relay: of(&|measured| measured.relay),
            young: of(&|measured| measured.young),
            proxy: of(&|measured| measured.proxy),
            peers: [0, 1, 2].map(|n| of(&|measured| measured.peers[n])),
        }
    }
}

pub fn measure(race_lab: &RaceLab) {
    let mut relists = 0;
    let silence = FAULTS.map(|fault| {
        let rounds: Vec<_> =
            (0..trial::or(3, 1)).map(|_| faults::retry_set_up(|| round(race_lab, fault, &mut relists))).collect();
        Row::median(&rounds)
    });
    save("relay", &Figures { silence, relists, cpu_per_mib: cpu_per_mib(race_lab) });
}

fn relayed(lineup: &Lineup) -> Client {
    let node = &lineup.contenders[LEASEGATE].node;
    let server = format!("--server=https://{RELAY}");
    Client::start(
        node,
        &node.name,
        &["--kubeconfig", KUBELET_CONF, &server, "--tls-server-name=kubernetes.default.svc"],
    )
}

fn round(race_lab: &RaceLab, fault: Fault, relists: &mut usize) -> Option<Row> {
    let lab = &race_lab.lab;
    let start = Timestamp::now();
    let mut lineup = Lineup::start(race_lab);
    lab.prepare(fault, &lineup.ranking);
    let _ticking = tick(lineup.ranking.last().unwrap());
    let mut others = [trial::or(SETTLED, Duration::ZERO), Duration::ZERO].map(|age| {
        let mut other = relayed(&lineup);
        other.keep_watching(lineup.ranking.len());
        sleep(age);
        other
    });
    let is_warm = faults::warm_up(lab, &mut lineup, start).is_some();
    let seen = is_warm.then(|| {
        for other in &mut others {
            other.reset();
        }
        lab.strike(fault, &lineup.ranking);
        sleep(WINDOW);
        others.each_ref().map(Client::experience)
    });
    for other in &others {
        other.process.kill();
    }
    let [settled, young] = seen?;
    assert!(settled.watches_ended > 0, "the fault missed the relay");
    *relists += settled.relists + young.relists;
    let row = Row::of(settled.worst_silence, |kind| lineup.contenders[kind].client.experience().worst_silence);
    let row = Row { young: young.worst_silence, ..row };
    eprintln!("relay, {fault}: deaf {:.2} s; the proxy {:.2} s; the peers {:.2?}", row.relay, row.proxy, row.peers);
    drop(lineup);
    lab.heal();
    Some(row)
}

/// The contenders take turns, so that all meet the same noise.
fn cpu_per_mib(race_lab: &RaceLab) -> Row {
    let lineup = Lineup::start(race_lab);
    let other = relayed(&lineup);
    let list = race_lab.lab.repeated_list("large", trial::or(21, 2), 1_000_000).path;
    let cost = |through: &Contender, client: &Client| {
        let pids = through.pids();
        let before = meter::cpu(&through.pids());
        let bytes = client.download(&list);
        (meter::cpu(&pids) - before) * 1e3 / (bytes as f64 / f64::from(1 << 20))
    };
    let own = |kind: usize| cost(&lineup.contenders[kind], &lineup.contenders[kind].client);
    let rounds: Vec<_> =
        (0..trial::or(9, 1)).map(|_| Row::of(cost(&lineup.contenders[LEASEGATE], &other), own)).collect();
    other.process.kill();
    Row::median(&rounds)
}

pub fn as_table() -> String {
    let figures = load::<Figures>("relay");
    let row = |name: &str, row: Option<Row>| {
        let cells = [row.map(|it| it.relay), row.map(|it| it.young), row.map(|it| it.proxy)];
        numbers(name, 2, cells.into_iter().chain((0..PEERS.len()).map(|n| row.map(|measured| measured.peers[n]))))
    };
    let silence = FAULTS.iter().enumerate().map(|(n, fault)| {
        row(&format!("Watch silence, {fault}, s"), figures.as_ref().map(|measured| measured.silence[n]))
    });
    let cpu = row("CPU per MiB, ms", figures.as_ref().map(|measured| measured.cpu_per_mib));
    table(
        &format!("Measure|The relay|The relay, new connection|The proxy|{}", PEERS.map(Kind::label).join("|")),
        silence.chain([cpu]),
    )
}
