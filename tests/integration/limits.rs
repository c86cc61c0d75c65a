//! Past a limit the refusal is quick and clear, and no local caller can keep the client out.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::*;

/// Connections that stay idle, every other one after the start of a TLS record.
async fn idle_connections(rig: &Rig, count: usize) -> Vec<TcpStream> {
    let address = rig.listener().await;
    let mut sockets = Vec::new();
    for index in 0..count {
        let mut socket = soon("a connection", TcpStream::connect(address)).await.unwrap();
        if index % 2 == 0 {
            let _ = socket.write_all(&[0x16, 3, 1, 2]).await;
        }
        sockets.push(socket);
    }
    sockets
}

#[tokio::test]
async fn large_headers_pass_up_to_the_limit_and_are_refused_beyond() {
    let (rig, _) = Rig::running(1, &[("max_header_bytes", "65536")]).await;
    for protocol in [Protocol::Http2, Protocol::Http1] {
        let send = async |size: usize| {
            let client = rig.connect(&rig.login, protocol).await.unwrap();
            let padded = (0..size / 50_000)
                .fold(Request::get(SERVICES), |request, _| request.header("x-pad", "x".repeat(50_000)));
            soon("an answer", client.fetch(padded.body(full("")).unwrap())).await.map(|answer| answer.status().as_u16())
        };
        assert_eq!(send(50_000).await.unwrap(), 200);
        // The refusal can be a closed connection, since the caller is still writing.
        assert_eq!(send(200_000).await.unwrap_or(431), 431);
    }
    assert_eq!(rig.seen("GET", SERVICES).len(), 2);
}

#[tokio::test]
async fn an_oversized_lease_is_refused_and_on_record() {
    let (rig, client) = Rig::running(2, &[]).await;
    let answer = call(&client, request("PUT", LEASE, "x".repeat(4 << 20))).await;
    assert_eq!(answer.status(), 413);
    own_error(&answer);
    assert_eq!(rig.lease_records(1).await[0]["status"], 413);
    rig.renew(&client).await;
}

#[tokio::test]
async fn a_lease_body_that_never_ends_is_given_up_at_the_deadline() {
    let (rig, client) = Rig::running(1, &[]).await;
    let endless = http_body_util::StreamBody::new(futures_util::stream::pending()).boxed_unsync();
    own_error(&call(&client, Request::put(format!("{LEASE}?timeout=1s")).body(endless).unwrap()).await);
    rig.lease_records(1).await;
}

#[tokio::test]
async fn a_handshake_that_stalls_or_is_not_tls_is_closed() {
    let (rig, _) = Rig::running(1, &[("handshake_timeout", "3s")]).await;
    let mut sockets = idle_connections(&rig, 4).await;
    sockets[3].write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
    for socket in &mut sockets {
        let _ = soon("the close", socket.read_to_end(&mut Vec::new())).await;
    }
    rig.renew(&rig.client().await).await;
}

#[tokio::test]
async fn thousands_of_idle_connections_do_not_keep_the_client_out() {
    let (rig, client) = Rig::running(1, &[("handshake_timeout", "5m"), ("max_strangers", "16")]).await;
    let mut watch = Watch::open(&client).await;
    let _idle = idle_connections(&rig, 2000).await;
    let mut strangers = Vec::new();
    for _ in 0..20 {
        strangers.push(rig.connect(&Login::default(), Protocol::Http2).await);
    }
    rig.renew(&rig.client().await).await;
    watch.hears(&rig).await;
    assert!(descriptors(rig.serving()) < 100);
}

#[tokio::test]
async fn idle_connections_do_not_evict_a_client_that_has_only_a_token() {
    let mut rig = Rig::new(1, &[("max_strangers", "16")]).await;
    rig.login = Login::token(&rig.cluster.token(NODE));
    rig.write("kubelet.conf", rig.kubeconfig().user(json!({"token": rig.login.token})));
    let client = rig.start_and_settle().await;
    let mut watch = Watch::open(&client).await;
    let _idle = idle_connections(&rig, 200).await;
    rig.renew(&rig.client().await).await;
    watch.hears(&rig).await;
}

#[tokio::test]
async fn an_anonymous_flood_neither_keeps_the_client_out_nor_pushes_out_its_records() {
    let (mut rig, client) = Rig::running(2, &[("journal_bytes", "16384")]).await;
    rig.renew(&client).await;
    let stranger = rig.connect(&Login::default(), Protocol::Http2).await.unwrap();
    for _ in 0..3 {
        let flood: Vec<_> = (0..50).map(|_| in_background(&stranger, request("GET", LEASE, ""))).collect();
        rig.renew(&client).await;
        for answer in flood {
            assert!(!answer.await.unwrap().status().is_success());
        }
    }
    rig.stop().await;
    assert_eq!(rig.records("lease").len(), 4);
    assert_eq!(rig.records_in("strangers", "lease")[0]["stranger"], true);
    assert!(rig.journal_text("").len() < 2 * 16_384);
    assert!(rig.log().lines().count() < 30, "a stranger can flood the log");
}

#[tokio::test]
async fn running_out_of_descriptors_is_survived() {
    let mut rig = Rig::new(2, &[]).await;
    rig.prelude = Some("ulimit -n 64");
    let client = rig.start_and_settle().await;
    let listener = rig.listener().await;
    let mut watch = Watch::open(&client).await;
    rig.renew(&client).await;
    // Only connections with the client's key are unlimited.
    let serving = rig.serving();
    let mut idle = Vec::new();
    while descriptors(serving) < 64 {
        assert!(idle.len() < 200, "it never ran out");
        idle.push(tokio::time::timeout(ms(1000), rig.connect(&rig.login, Protocol::Http2)).await);
    }
    let unaccepted = TcpStream::connect(listener).await.unwrap();
    rig.renew_for(&client, ms(1500)).await;
    drop(idle);
    drop(unaccepted);
    rig.until_renewing().await;
    watch.hears(&rig).await;
    assert_eq!(rig.until_status("status answers", |_| true).await["restarts"], 0);
}

#[tokio::test]
async fn many_watches_and_stalled_readers_hold_up_nothing_and_memory_stays_bounded() {
    const LIST: u64 = 500 << 20;
    let (rig, client) = Rig::running(1, &[]).await;
    let mut watches = Vec::new();
    let mut stalled = Vec::new();
    for _ in 0..10 {
        watches.extend(Watch::open_many(&client, 250).await);
    }
    let before = memory(rig.serving());
    assert!(before < 24 << 10, "2,500 idle watches hold {before} KiB, and the program's code comes on top");
    for _ in 0..6 {
        stalled.push(client.send(request("GET", &format!("/mock/bytes/{LIST}"), "")).await.unwrap());
    }
    assert!(rig.until_backpressure().await < LIST / 4);
    let held = memory(rig.serving()).saturating_sub(before);
    assert!(held < 48 << 10, "six stalled readers hold {held} KiB");

    // One reader goes on to the end, past the five that stay stalled.
    let mut list = stalled.pop().unwrap().into_body();
    let mut read = 0;
    while read < LIST {
        rig.renew(&client).await;
        let pause = LIST.min(read + (20 << 20));
        while read < pause {
            let data = soon("the list", list.frame()).await.unwrap().unwrap().into_data().unwrap();
            assert_eq!(u64::from(data[0]), read % 251);
            read += data.len() as u64;
        }
        let held = memory(rig.serving()).saturating_sub(before);
        assert!(held < 48 << 10, "{held} KiB are held after {read} bytes");
    }
    assert!(soon("the end", list.collect()).await.unwrap().to_bytes().is_empty());
    watches[2499].hears(&rig).await;
}

#[tokio::test]
async fn strangers_past_their_share_of_memory_get_429_and_the_client_does_not() {
    let (rig, client) = Rig::running(1, &[("stranger_bytes", "262144")]).await;
    rig.cluster.script(Script::new("GET", SERVICES, Action::Hang).always());
    let stranger = rig.connect(&Login::token("wrong"), Protocol::Http2).await.unwrap();
    let held: Vec<_> = (0..40).map(|_| in_background(&stranger, request("GET", SERVICES, ""))).collect();
    let (refused, _, held) = futures_util::future::select_all(held).await;
    let refused = refused.unwrap();
    own_error(&refused);
    assert_eq!(refused.status(), 429);
    rig.renew(&client).await;

    for task in held {
        task.abort();
    }
    until("their share is given back", async || get(&stranger, LEASE).await.status() == 401).await;
}
