//! A greedy neighbour stays within its share of memory and descriptors, and the client never notices it.

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::*;

/// The default of `stranger_bytes`, in KiB.
const STRANGER_MEMORY: usize = 32 << 10;

async fn with_1024_descriptors() -> (Rig, MockCaller) {
    // Checks and heartbeats are slow in a debug build that shares its cores with several floods. Speed is not tested here.
    let mut rig = Rig::new(2, &LONG_TIMEOUTS).await;
    rig.prelude = Some("ulimit -n 1024");
    let client = rig.start_and_settle().await;
    (rig, client)
}

/// The client's old connection works, and so do a new one and a newcomer with a token.
async fn assert_others_are_served(rig: &Rig, client: &MockCaller, watch: &mut Watch) {
    rig.renew(client).await;
    assert_eq!(call(client, new_event(&fastrand::u64(..).to_string())).await.status(), 201);
    watch.hears(rig).await;
    rig.renew(&rig.client().await).await;
    let alice = rig.connect(&Login::token(&rig.cluster.token("alice")), Protocol::Http2).await.unwrap();
    assert_eq!(get(&alice, SERVICES).await.status(), 200);
}

/// Sends `count` requests on each of 24 connections, and reads no body.
async fn flood_is_contained(path: &str, count: usize, has_token: bool) {
    let _alone = run_alone().await;
    let (rig, client) = with_1024_descriptors().await;
    let mut watch = Watch::open(&client).await;
    assert_others_are_served(&rig, &client, &mut watch).await;
    let before = memory(rig.serving());
    let peak = PeakUsage::of(rig.serving());
    let login = if has_token { Login::token(&rig.cluster.token("mallory")) } else { Login::default() };
    let greedy = join_all((0..24).map(|_| SlowReader::connect(&rig, &login, 0))).await;
    soon("a first answer", join_all(greedy.iter().map(|caller| caller.get(SERVICES)))).await;
    let mut unread = Vec::new();
    for _ in 0..8 {
        let asked: Vec<_> =
            greedy.iter().flat_map(|caller| (0..count / 8).filter_map(|_| caller.try_get(path))).collect();
        rig.renew(&client).await;
        for answer in asked {
            unread.push(soon("the headers", answer).await);
        }
    }
    assert_others_are_served(&rig, &client, &mut watch).await;
    let held = peak.memory().saturating_sub(before);
    assert!(held < STRANGER_MEMORY, "the flood took {held} KiB");
    assert!(peak.descriptors() < 512, "the flood took {} descriptors", peak.descriptors());
    assert!(unread.iter().flatten().any(|answer| answer.status() == 429));
}

#[tokio::test]
async fn a_flood_that_reads_none_of_its_refusals_stays_within_stranger_bytes() {
    flood_is_contained(SERVICES, 4096, false).await;
}

#[tokio::test]
async fn a_token_does_not_let_a_flood_take_more() {
    flood_is_contained(SERVICES, 1024, true).await;
}

#[tokio::test]
async fn a_flood_that_leaves_large_responses_unread_stays_within_stranger_bytes() {
    flood_is_contained("/mock/bytes/50000000", 256, false).await;
}

#[tokio::test]
async fn requests_that_each_cost_a_connection_cannot_use_up_the_descriptors() {
    let (rig, client) = with_1024_descriptors().await;
    let mut watch = Watch::open(&client).await;
    // A server sends GOAWAY after each anonymous request, so each that stays open has a connection to itself.
    rig.cluster.script(Script::new("GET", POD, Action::Hang).always());
    let peak = PeakUsage::of(rig.serving());
    let anonymous = Login::default();
    let greedy = join_all((0..24).map(|_| SlowReader::connect(&rig, &anonymous, 0))).await;
    let mut held = Vec::new();
    for _ in 0..30 {
        held.extend(greedy.iter().map(|caller| caller.get(POD)));
        rig.renew_for(&client, ms(100)).await;
    }
    assert_others_are_served(&rig, &client, &mut watch).await;
    assert!(rig.seen("GET", POD).len() >= 24);
    assert!(peak.descriptors() < 256, "strangers took {} descriptors", peak.descriptors());
}

#[tokio::test]
async fn a_controller_with_a_token_keeps_its_watches_and_lists_beside_a_flood() {
    let _alone = run_alone().await;
    let (rig, _) = with_1024_descriptors().await;
    let greedy = SlowReader::connect(&rig, &Login::default(), 0).await;
    let _unread = soon("the headers", join_all((0..4000).map(|_| greedy.get(SERVICES)))).await;
    let login = Login::token(&rig.cluster.token("system:serviceaccount:kube-system:generic-garbage-collector"));
    let controller = rig.connect(&login, Protocol::Http2).await.unwrap();
    assert_eq!(get(&controller, SERVICES).await.status(), 200);
    let mut watches = Vec::new();
    for _ in 0..3 {
        watches.extend(Watch::open_many(&controller, 600).await);
    }
    for list in join_all((0..8).map(|_| get(&controller, "/mock/bytes/10000000"))).await {
        assert_eq!(list.body().len(), 10_000_000);
    }
    watches[0].hears(&rig).await;
    watches[1799].hears(&rig).await;
}

/// Writes the whole request before it reads, as most programs do, and returns the status line.
async fn send_headers(rig: &Rig, login: &Login, count: usize, size: usize) -> String {
    let mut socket = login.handshake(&rig.path("state/kubeconfig"), Protocol::Http1).await.unwrap();
    let fields: String = (0..count).map(|index| format!("x-{index}: {}\r\n", "a".repeat(size))).collect();
    let request = format!("GET {SERVICES} HTTP/1.1\r\nhost: localhost\r\n{fields}\r\n");
    soon("the request to be taken", socket.write_all(request.as_bytes())).await.unwrap();
    socket.flush().await.unwrap();
    let mut status = [0; 12];
    soon("the answer", socket.read_exact(&mut status)).await.unwrap();
    String::from_utf8_lossy(&status).into_owned()
}

#[tokio::test]
async fn headers_that_a_server_would_find_too_large_get_431_and_touch_nobody_else() {
    let (rig, client) = Rig::running(2, &[]).await;
    let release = CancellationToken::new();
    rig.cluster.script(Script::new("POST", EVENTS, Action::Hold(release.clone())));
    let write = in_background(&client, new_event("a"));
    rig.until_received("POST", EVENTS, 1).await;
    // The third is under 1 MiB as it is written, and over it as HTTP/2 counts.
    for (count, size) in [(1, 1_200_000), (20, 60_000), (90, 11_630), (50_000, 1), (1, 16_000_000)] {
        for login in [&rig.login, &Login::default()] {
            assert_eq!(send_headers(&rig, login, count, size).await, "HTTP/1.1 431", "{count} of {size} bytes");
        }
    }
    assert!(rig.seen("GET", SERVICES).is_empty());

    assert_eq!(send_headers(&rig, &rig.login, 20, 50_000).await, "HTTP/1.1 200");
    let shared = rig.seen("POST", EVENTS)[0].connection;
    assert_ne!(rig.seen("GET", SERVICES)[0].connection, shared, "a server with a lower limit would close it");
    release.cancel();
    assert_eq!(write.await.unwrap().status(), 201);
}
