//! leasegate's memory, and its other callers, while thousands of watches have events that nobody reads.

use std::thread::sleep;
use std::time::{Duration, Instant};

use bytes::Bytes;
use h2::RecvStream;
use h2::client::SendRequest;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::timeout;

use crate::contender::RaceLab;
use crate::lab::{Client, Node, Proxy, secs};
use crate::overhead::WATCHES;
use crate::{meter, results, trial};

/// Each watch is offered 5 MB, which is more than client-go would buffer for it.
const CHANGES: usize = 50;
const OBJECT_BYTES: usize = 100_000;
const CHANGE_PAUSE: Duration = Duration::from_millis(100);
/// What the reader takes of each watch before it stalls.
const READER_WINDOW: u32 = 16 * 1024;
const MAPS: &str = "/api/v1/namespaces/stalled/configmaps";

#[derive(Debug, Serialize, Deserialize)]
pub struct Stalled {
    /// While the same watches were idle.
    pub before: Conditions,
    pub during: Conditions,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Conditions {
    /// The most that was seen, in MiB.
    pub memory: f64,
    /// The median of another caller's renewals, in ms.
    pub renewal: f64,
    /// The median of its lists of 5 MB, in ms.
    pub list: f64,
}

pub fn measure(RaceLab { lab, .. }: &RaceLab) {
    let watches = trial::or(WATCHES, 200);
    let list = lab.repeated_list("stalled", CHANGES, OBJECT_BYTES).path;
    let node = lab.node("stalled");
    let proxy = node.start_proxy(&[]);
    proxy.wait_for_healthy(3);
    let pids = meter::family(proxy.process());
    let neighbour = Client::start(&node, &node.name, &["--kubeconfig", &proxy.kubeconfig()]);

    // They open with nothing to send. A server counts a watch against its flow control until it has sent the past.
    let version = lab.api().get(&format!("{MAPS}?limit=1")).json()["metadata"]["resourceVersion"].take();
    let watch =
        format!("{MAPS}?watch=true&fieldSelector=metadata.name%3Dmap-0&resourceVersion={}", version.as_str().unwrap());
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let opening = async { timeout(secs(120), open_watches(&node, &proxy, &watch, watches)).await };
    let _unread = runtime.block_on(opening).expect("the watches did not open");
    let before = conditions(meter::pss(&pids), &neighbour, &list);

    let received = meter::traffic(&node).1;
    let mut peak: f64 = 0.0;
    for change in 0..CHANGES {
        let patch = json!({"data": {"change": change.to_string()}});
        assert_eq!(lab.api().send("PATCH", &format!("{MAPS}/map-0"), &patch).status, 200);
        sleep(CHANGE_PAUSE);
        peak = peak.max(meter::pss(&pids));
    }
    wait_until_quiet(&node, || peak = peak.max(meter::pss(&pids)));
    let offered = meter::traffic(&node).1 - received;
    assert!(offered > watches as f64 * f64::from(READER_WINDOW), "the watches got only {offered} bytes");

    let figures = Stalled { before, during: conditions(peak, &neighbour, &list) };
    assert_eq!(meter::family(proxy.process()), pids, "the serving process was replaced");
    eprintln!("{figures:.1?}");
    results::save("stalled", &figures);
    proxy.process().kill();
}

/// Until less than a megabyte arrives in a second, or for a minute.
fn wait_until_quiet(node: &Node, mut each_second: impl FnMut()) {
    for _ in 0..60 {
        let before = meter::traffic(node).1;
        sleep(secs(1));
        each_second();
        if meter::traffic(node).1 - before < 1e6 {
            return;
        }
    }
}

fn conditions(memory: f64, client: &Client, list: &str) -> Conditions {
    let time_list = |_| {
        let start = Instant::now();
        client.download(list);
        start.elapsed()
    };
    let median_ms = |times: Vec<Duration>| results::median(times.iter().map(|time| time.as_secs_f64() * 1e3));
    Conditions {
        memory,
        renewal: median_ms(client.time_renewals(51)),
        list: median_ms((0..5).map(time_list).collect()),
    }
}

/// This speaks HTTP/2 itself, because client-go would take 4 MiB of each watch before the proxy felt the stall.
async fn open_watches(node: &Node, proxy: &Proxy, path: &str, count: usize) -> (SendRequest<Bytes>, Vec<RecvStream>) {
    let api = proxy.api(Some(&node.identity));
    let mut tls = (*api.tls).clone();
    tls.alpn_protocols = vec![b"h2".to_vec()];
    let socket = node.connect(api.address).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket.set_nodelay(true).unwrap();
    let socket = tokio::net::TcpStream::from_std(socket).unwrap();
    let connector = tokio_rustls::TlsConnector::from(std::sync::Arc::new(tls));
    let stream = connector.connect(api.address.ip().into(), socket).await.unwrap();
    let mut settings = h2::client::Builder::new();
    settings.initial_window_size(READER_WINDOW).initial_connection_window_size(1 << 30);
    let (mut sender, connection) = settings.handshake(stream).await.unwrap();
    tokio::spawn(connection);

    let mut bodies = Vec::new();
    for _ in 0..count {
        sender = sender.ready().await.unwrap();
        let request = http::Request::get(format!("https://{}{path}", api.address)).body(()).unwrap();
        let response = sender.send_request(request, true).unwrap().0.await.unwrap();
        assert_eq!(response.status(), 200, "after {} watches", bodies.len());
        bodies.push(response.into_body());
    }
    (sender, bodies)
}
