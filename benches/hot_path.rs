//! What the proxy computes for each lease request, apart from TLS and HTTP/2.

use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, criterion_group, criterion_main};
use http::{HeaderMap, Method, Uri};
use leasegate::hot_path::{Hedge, Record, Reply, classify};
use tokio::time::Instant;

const RENEWAL: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/worker-1?timeout=10s";
const LINE: &str = r#"{"v":1,"time":"2026-01-01T00:00:00.123Z","boot":"0a1b2c3d","uptime_ms":1000,"kind":"lease",
    "namespace":"kube-node-lease","name":"worker-1","method":"PUT","status":200,"latency_ms":3.21,
    "attempts":[{"backend":"192.0.2.1:6443","start_ms":0.01,"latency_ms":3.2,"outcome":"won","status":200}]}"#;

#[allow(clippy::unwrap_used)]
fn renewal(c: &mut Criterion) {
    let uri = Uri::from_static(RENEWAL);
    let headers = HeaderMap::new();
    c.bench_function("classify", |b| b.iter(|| classify(&Method::PUT, black_box(&uri), &headers)));

    let now = Instant::now();
    c.bench_function("hedge", |b| {
        b.iter(|| {
            let mut hedge = Hedge::new(black_box(3), Duration::from_millis(50), now + Duration::from_secs(10));
            black_box((hedge.step(now, |_, _| true), hedge.step(now, |_, _| true)));
            hedge.ended(0, Reply::Success, now);
            hedge.step(now, |_, _| true)
        });
    });

    let record = serde_json::from_str::<Record>(LINE).unwrap();
    let mut line = Vec::new();
    c.bench_function("journal line", |b| {
        b.iter(|| {
            line.clear();
            serde_json::to_writer(&mut line, black_box(&record))
        });
    });
}

criterion_group!(benches, renewal);
criterion_main!(benches);
