//! `--relay-listen` passes TCP on to the best backend, and closes it when that backend is left.

use std::net::SocketAddr;

use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

use crate::harness::*;

async fn relaying(servers: usize, settings: &[(&str, &str)]) -> (Rig, MockCaller, SocketAddr) {
    let mut rig = Rig::new(servers, settings).await;
    rig.serve_metrics();
    rig.arguments.extend(["--relay-listen".into(), "127.0.0.1:0".into()]);
    let client = rig.start_and_settle().await;
    let status = rig.until_status("the relay is open", |status| status["relay"]["open"] == true).await;
    let address: SocketAddr = status["relay"]["listen"].as_str().unwrap().parse().unwrap();
    let mut kubeconfig = KubeconfigBuilder::new(address, rig.cluster.server_ca());
    kubeconfig.cluster["tls-server-name"] = "kubernetes.default.svc".into();
    rig.write("other.conf", kubeconfig);
    (rig, client, address)
}

/// A caller on the relay's port. It has a certificate of its own, which the proxy's port would refuse.
async fn relayed_caller(rig: &Rig) -> MockCaller {
    let login = Login::certificate(&rig.cluster.client_ca().client("system:kube-proxy").unwrap());
    soon("a handshake", MockCaller::connect(&rig.path("other.conf"), &login, Protocol::Http2)).await.unwrap()
}

async fn closed_count(rig: &Rig, reason: &str) -> f64 {
    rig.metric(&format!("relay_closed_total{{reason=\"{reason}\"}}")).await
}

#[tokio::test]
async fn a_caller_keeps_its_identity_and_leaves_a_backend_that_fails_in_any_way() {
    let faults = [MockFault::Silent, MockFault::StorageLoss, MockFault::Hung, MockFault::StalledCache];
    futures_util::future::join_all(faults.map(|fault| async move {
        let (rig, client, _) = relaying(2, &[HEDGING]).await;
        let [first, second] = rig.ranked().await;
        let caller = relayed_caller(&rig).await;
        assert_eq!(rig.user_of(&caller).await.as_deref(), Some("system:kube-proxy"));
        let mut watch = Watch::open(&caller).await;
        watch.hears(&rig).await;
        assert_eq!(
            (watch.server, &rig.status().await["relay"]["connections"]),
            (first.address(), &json!({first.address().to_string(): 1}))
        );

        first.fail(fault);
        tokio::select! {
            _ = soon("the watch's end", async { while let WatchItem::Event(_) = watch.next().await {} }) => {}
            () = rig.renew_for(&client, ms(600_000)) => {}
        }
        assert_eq!(served_by(&get(&relayed_caller(&rig).await, SERVICES).await), second.address(), "{fault:?}");
        assert_eq!(closed_count(&rig, "failed").await, 1.0);
        assert!(rig.metric("relay_bytes_total{to=\"callers\"}").await > 0.0);
    }))
    .await;
}

#[tokio::test]
async fn connections_that_wait_on_a_failed_backend_are_not_counted_as_drained() {
    let (rig, client, _) = relaying(2, &[HEDGING, ("watch_min_age", "0s")]).await;
    let [first, _] = rig.ranked().await;
    let mut watches = Vec::new();
    for _ in 0..16 {
        watches.push(Watch::open(&relayed_caller(&rig).await).await);
    }
    first.fail(MockFault::StalledCache);
    let ends = watches.iter_mut().map(async |watch| while let WatchItem::Event(_) = watch.next().await {});
    tokio::select! {
        _ = soon("the last end", futures_util::future::join_all(ends)) => {}
        () = rig.renew_for(&client, ms(600_000)) => {}
    }
    assert_eq!((closed_count(&rig, "failed").await, closed_count(&rig, "drained").await), (16.0, 0.0));
}

#[tokio::test]
async fn a_dial_that_fails_is_not_seen_by_the_caller() {
    let (rig, ..) = relaying(2, &[NO_PROBES, NO_STANDBY_PROBES, NO_DISCOVERY]).await;
    let [first, second] = rig.ranked().await;
    first.fail(MockFault::Terminated);
    until("its port is closed", async || TcpStream::connect(first.address()).await.is_err()).await;
    assert_eq!(served_by(&get(&relayed_caller(&rig).await, SERVICES).await), second.address());
}

#[tokio::test]
async fn a_drain_spreads_the_connections_even_if_they_are_all_that_the_backend_has() {
    let (rig, ..) = relaying(2, &[("drain_spread", "20s")]).await;
    let [first, second] = rig.ranked().await;
    let mut watches = Vec::new();
    for _ in 0..16 {
        watches.push(Watch::open(&relayed_caller(&rig).await).await);
    }
    assert!(rig.ask(&["drain", &first.address().to_string()]).await.success);
    assert_eq!(served_by(&get(&relayed_caller(&rig).await, SERVICES).await), second.address());
    let ends = watches.iter_mut().map(async |watch| {
        while let WatchItem::Event(_) = watch.next().await {}
        Instant::now()
    });
    let ends = soon("the last end", futures_util::future::join_all(ends)).await;
    assert!(*ends.iter().max().unwrap() - *ends.iter().min().unwrap() > ms(1000));
    assert_eq!(closed_count(&rig, "drained").await, 16.0);
}

#[tokio::test]
async fn past_its_limit_a_connection_is_closed_and_the_client_goes_on() {
    let (rig, _, address) = relaying(1, &[("max_relayed", "2")]).await;
    let held = [relayed_caller(&rig).await, relayed_caller(&rig).await];
    let mut refused = TcpStream::connect(address).await.unwrap();
    assert_eq!(soon("the refusal", refused.read(&mut [0])).await.unwrap_or(0), 0);
    assert_eq!((closed_count(&rig, "limit").await, get(&held[0], SERVICES).await.status().as_u16()), (1.0, 200));
    rig.renew(&rig.client().await).await;
}

#[tokio::test]
async fn a_relay_that_takes_over_the_kubeconfigs_address_never_dials_itself() {
    let mut rig = Rig::new(1, &[]).await;
    rig.serve_metrics();
    let address = free_address();
    let balancer = std::net::TcpListener::bind(address).unwrap();
    let server = rig.cluster.servers[0].clone();
    let flags = format!("--relay-listen {address} --backend {address} --backend {}", server.address());
    rig.arguments.extend(flags.split(' ').map(Into::into));
    rig.start().await;
    let is_listed = |status: &Value| status["backends"].to_string().contains(&format!("\"{address}\""));
    rig.until_status("the balancer is a backend", is_listed).await;
    rustix::net::shutdown(balancer, rustix::net::Shutdown::Both).unwrap();
    rig.until_status("it is none", |status| status["relay"]["open"] == true && !is_listed(status)).await;
    server.fail(MockFault::Terminated);
    until("its port is closed", async || TcpStream::connect(server.address()).await.is_err()).await;
    let before = closed_count(&rig, "no_backend").await;
    let mut caller = TcpStream::connect(address).await.unwrap();
    assert_eq!(soon("the refusal", caller.read(&mut [0])).await.unwrap_or(0), 0);
    assert_eq!((closed_count(&rig, "no_backend").await - before, closed_count(&rig, "limit").await), (1.0, 0.0));
}

#[tokio::test]
async fn a_port_that_is_taken_is_a_warning_until_it_is_free() {
    let mut rig = Rig::new(1, &[]).await;
    let address = free_address();
    let holder = std::net::TcpListener::bind(address).unwrap();
    rig.arguments.extend(["--relay-listen".into(), address.to_string()]);
    let client = rig.start_and_settle().await;
    rig.renew(&client).await;
    assert_mentions(&rig.status().await["warnings"].to_string(), &[&address.to_string(), "in use", "--relay-listen"]);
    rustix::net::shutdown(holder, rustix::net::Shutdown::Both).unwrap();
    rig.until_status("it is open", |status| status["relay"]["open"] == true && status["warnings"] == json!([])).await;
}
