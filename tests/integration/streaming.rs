//! Bodies stream both ways with backpressure, and upgrades tunnel.

use http_body::Frame;
use http_body_util::StreamBody;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::*;

#[tokio::test]
async fn large_bodies_arrive_unaltered_over_both_protocols() {
    let (rig, _) = Rig::running(1, &[]).await;
    let expected = (0..251).collect::<Vec<u8>>().repeat(40_000);
    for protocol in [Protocol::Http2, Protocol::Http1] {
        let client = rig.connect(&rig.login, protocol).await.unwrap();
        assert!(get(&client, &format!("/mock/bytes/{}", expected.len())).await.body() == &expected);
        let event = json!({"metadata": {"name": format!("{protocol:?}")}, "note": "x".repeat(2_900_000)});
        let answer = call(&client, request("POST", EVENTS, &event)).await;
        assert_eq!(answer.status(), 201);
        assert!(rig.seen("POST", EVENTS).pop().unwrap().body().unwrap() == &event.to_string());
    }
}

#[tokio::test]
async fn a_request_body_flows_before_it_has_ended() {
    let (_rig, client) = Rig::running(1, &[]).await;
    let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
    let chunks = futures_util::stream::poll_fn(move |context| receiver.poll_recv(context));
    let send = |text: &'static str| sender.send(Ok(Frame::data(Bytes::from(text)))).unwrap();
    send("first");
    let upload = Request::post("/mock/echo").body(StreamBody::new(chunks).boxed_unsync()).unwrap();
    let mut echo = soon("the headers", client.send(upload)).await.unwrap().into_body();
    for text in ["first", "second"] {
        assert_eq!(soon("the echo", echo.frame()).await.unwrap().unwrap().into_data().unwrap(), text);
        send("second");
    }
}

#[tokio::test]
async fn a_log_outlives_its_timeout_and_is_reset_when_its_server_dies() {
    let (rig, client) = Rig::running(2, &[]).await;
    let mut log = client.send(request("GET", &format!("{POD}/log?follow=true&timeout=3s"), "")).await.unwrap();
    let start = Instant::now();
    while start.elapsed() < ms(3500) {
        assert!(soon("a line", log.frame()).await.unwrap().is_ok());
    }
    rig.active().await.fail(MockFault::Silent);
    assert!(soon("the reset", log.collect()).await.is_err());
}

async fn tunnel(rig: &Rig, login: &Login, method: &str, protocol: &str) -> TokioIo<Upgraded> {
    let caller = rig.connect(login, Protocol::Http1).await.unwrap();
    let upgrade =
        Request::builder().method(method).uri(format!("{POD}/exec?command=sh")).header("connection", "Upgrade");
    let upgrade = upgrade.header("upgrade", protocol).header("x-stream-protocol-version", "v4.channel.k8s.io");
    let answer = soon("the upgrade", caller.send(upgrade.body(full("")).unwrap())).await.unwrap();
    assert_eq!(answer.status(), 101);
    assert_eq!(answer.headers()["upgrade"], protocol);
    assert_mentions(answer.headers()["connection"].to_str().unwrap(), &["upgrade"]);
    TokioIo::new(hyper::upgrade::on(answer).await.unwrap())
}

async fn echoes(tunnel: &mut TokioIo<Upgraded>) {
    tunnel.write_all(b"\x00ping\xff").await.unwrap();
    let mut echo = [0; 6];
    soon("the echo", tunnel.read_exact(&mut echo)).await.unwrap();
    assert_eq!(&echo, b"\x00ping\xff");
}

#[tokio::test]
async fn websocket_and_spdy_upgrades_tunnel_as_their_caller() {
    let (rig, _) = Rig::running(1, &[]).await;
    let alice = Login::token(&rig.cluster.token("alice"));
    for (login, user, method, protocol) in
        [(&rig.login, NODE, "GET", "websocket"), (&alice, "alice", "POST", "SPDY/3.1")]
    {
        let mut tunnel = tunnel(&rig, login, method, protocol).await;
        echoes(&mut tunnel).await;
        let request = rig.seen(method, "/exec?command=sh").remove(0);
        assert_eq!((request.user.as_deref(), request.version), (Some(user), http::Version::HTTP_11));
        assert_eq!(request.headers["x-stream-protocol-version"], "v4.channel.k8s.io");

        tunnel.write_all(b"last words").await.unwrap();
        tunnel.shutdown().await.unwrap();
        let mut rest = String::new();
        soon("the end", tunnel.read_to_string(&mut rest)).await.unwrap();
        assert_eq!(rest, "last words");
    }
}

#[tokio::test]
async fn a_tunnel_closes_when_its_server_is_powered_off() {
    let (rig, _) = Rig::running(2, &[]).await;
    let mut tunnel = tunnel(&rig, &rig.login, "GET", "websocket").await;
    echoes(&mut tunnel).await;
    rig.active().await.fail(MockFault::Silent);
    assert_eq!(soon("the close", tunnel.read(&mut [0])).await.unwrap_or(0), 0);
}

#[tokio::test]
async fn a_backend_that_speaks_only_http_1_and_tls_1_2_works() {
    let mut rig = Rig::new(1, &[]).await;
    rig.cluster.servers[0].present(&rig.cluster.server_ca().serving(&["127.0.0.11"]).unwrap(), false).unwrap();
    let client = rig.start_and_settle().await;
    let mut watches = Watch::open_many(&client, 3).await;
    rig.renew(&client).await;
    assert_eq!(call(&client, new_event("a")).await.status(), 201);
    watches[2].hears(&rig).await;
}

#[tokio::test]
async fn headers_about_one_http_1_hop_go_no_further() {
    let (rig, _) = Rig::running(1, &[]).await;
    let client = rig.connect(&rig.login, Protocol::Http1).await.unwrap();
    let asked =
        Request::get(SERVICES).header("connection", "keep-alive, x-hop").header("x-hop", "1").header("keep-alive", "5");
    assert_eq!(call(&client, asked.body(full("")).unwrap()).await.status(), 200);
    let headers = rig.seen("GET", SERVICES).remove(0).headers;
    assert!(!headers.contains_key("x-hop") && !headers.contains_key("keep-alive"), "{headers:?}");
}
