//! A made-up journal of any length, for the tests and the benchmark.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use jiff::Timestamp;

/// A day, in periods of 10 s.
pub const DAY: u64 = 8640;

/// Writes `slots` periods of 10 s into the state directory `dir`. Each day brings one incident: in turn a failed
/// backend, slow storage and a silent kubelet. Returns the number of renewals.
pub fn write(dir: &Path, slots: u64) -> u64 {
    fs::create_dir_all(dir.join("journal")).unwrap();
    let mut file = BufWriter::new(File::create(dir.join("journal/client-00000001.jsonl")).unwrap());
    let mut put = |slot: u64, event: &str| {
        let uptime = 60_000 + slot * 10_000;
        let time = Timestamp::from_microsecond(1_700_000_000_123_456 + uptime as i64 * 1000).unwrap();
        writeln!(file, r#"{{"v":1,"time":"{time}","boot":"5f0c2a9e","uptime_ms":{uptime},{event}}}"#).unwrap();
    };
    let address = |server: u64| format!("192.0.2.{}:6443", 11 + server % 3);
    let state = |server, rest: &str| format!(r#""kind":"backend","backend":"{}",{rest}"#, address(server));
    let healthy = |server| state(server, r#""state":"healthy","reason":"passes its checks""#);
    let active = |server| format!(r#""kind":"active","backend":"{}""#, address(server));
    let attempt = |server, start: f64, latency_ms: f64, rest: &str| {
        format!(
            r#"{{"backend":"{}","start_ms":{start:.3},"latency_ms":{latency_ms:.3},"outcome":{rest}}}"#,
            address(server)
        )
    };

    put(0, r#""kind":"start","version":"0.1.0","client":"system:node:worker-1""#);
    for server in 0..3 {
        put(0, &healthy(server));
    }
    put(0, &active(0));
    let mut rng = fastrand::Rng::with_seed(1);
    let mut server = 0;
    let mut renewals = 0;
    for slot in 0..slots {
        let mut latency_ms = 3.0 + rng.f64() * 2.0 + 0.02 / (rng.f64() + 0.0005);
        let mut attempts = String::new();
        let mut start = 0.0;
        match (slot / DAY % 3, slot % DAY) {
            (0, 4000) => {
                start = 50.0;
                attempts = attempt(server, 0.0, start + latency_ms, r#""cancelled""#) + ",";
                put(slot, &state(server, r#""state":"failed","cause":"hung","reason":"no answer to a check in 1 s""#));
                server += 1;
                put(slot, &active(server));
            }
            (0, 4090) => put(slot, &healthy(server - 1)),
            (1, 2000..2060) => latency_ms += 2500.0,
            (2, 7000..7012) => {
                put(slot, r#""kind":"alive""#);
                continue;
            }
            _ => {}
        }
        attempts += &attempt(server, start, latency_ms, r#""won","status":200"#);
        let request = r#""kind":"lease","namespace":"kube-node-lease","name":"worker-1","method":"PUT","status":200"#;
        put(slot, &format!(r#"{request},"latency_ms":{:.3},"attempts":[{attempts}]"#, start + latency_ms));
        renewals += 1;
    }
    renewals
}
