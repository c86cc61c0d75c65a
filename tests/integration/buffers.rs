//! Flow-control windows, and request bodies kept for a retry, stay within one memory budget.

use futures_util::future::join_all;
use http_body::Frame;
use http_body_util::StreamBody;

use crate::harness::*;

const MIB: usize = 1 << 20;

fn watch_path() -> String {
    format!("{SERVICES}?watch=true")
}

/// Makes the next watches begin with `length` bytes like those of `/mock/bytes/N`.
fn script_initial_events(rig: &Rig, length: usize) {
    let events = (0..251).collect::<Vec<u8>>().repeat(length / 251 + 1);
    let body = Action::Body(Bytes::from(events).slice(..length));
    rig.cluster.script(
        Script::when(
            |request| {
                request.headers.get("user-agent").is_some_and(|agent| agent == "slow-reader") && request.has("watch")
            },
            body,
        )
        .always(),
    );
}

/// A far server sends one window each round trip. h2 gives a window back in thirds, so Go's 4 MiB takes 6.
#[tokio::test]
async fn a_server_may_send_as_much_ahead_as_to_client_go_unless_the_window_is_set_lower() {
    for (settings, window) in [(&[][..], 6 * MIB), (&[("stream_window_bytes", "1048576")], MIB)] {
        let (rig, _) = Rig::running(1, settings).await;
        let reader = SlowReader::connect(&rig, &rig.login, 0).await;
        let _unread = reader.open("/mock/bytes/50000000", 1).await;
        let sent = rig.until_backpressure().await as usize;
        assert!((window..window + MIB).contains(&sent), "{sent} bytes through a window of {window}");
    }
}

#[tokio::test]
async fn a_watch_has_as_wide_a_window_unless_its_own_is_set_lower() {
    for (settings, held) in [(&[][..], 48 * MIB..64 * MIB), (&[("watch_window_bytes", "131072")], 0..6 * MIB)] {
        let (rig, _) = Rig::running(1, settings).await;
        script_initial_events(&rig, 10_000_000);
        let before = memory(rig.serving());
        let reader = SlowReader::connect(&rig, &rig.login, 65_535).await;
        let mut watches = reader.open(&watch_path(), 9).await;
        assert_eq!(read_to_end_slowly(watches.remove(0), ms(100)).await.unwrap(), 10_000_000);
        let grown = || memory(rig.serving()).saturating_sub(before) << 10;
        until("the windows have filled", async || grown() >= held.start).await;
        assert!(held.contains(&grown()), "eight watches hold {} bytes", grown());
    }
}

#[tokio::test]
async fn readers_that_pause_while_there_is_room_lose_nothing() {
    let (rig, client) = Rig::running(1, &LONG_TIMEOUTS).await;
    let reader = SlowReader::connect(&rig, &rig.login, 65_535).await;
    let paused = reader.open("/mock/bytes/7000000", 10).await;
    rig.until_backpressure().await;
    sleep(ms(1500)).await;
    assert_eq!(get(&client, "/mock/bytes/10000000").await.body().len(), 10_000_000);
    for body in paused {
        assert_eq!(read_to_end_slowly(body, ms(0)).await.unwrap(), 7_000_000);
    }
}

#[tokio::test]
async fn slow_readers_whose_windows_would_not_fit_get_narrower_ones_and_lose_nothing() {
    let (rig, _) = Rig::running(1, &[&LONG_TIMEOUTS[..], &[("buffer_bytes", "50000000")]].concat()).await;
    let reader = SlowReader::connect(&rig, &rig.login, 65_535).await;
    let slow = reader.open("/mock/bytes/6000000", 24).await;
    for length in join_all(slow.into_iter().map(|body| read_to_end_slowly(body, ms(500)))).await {
        assert_eq!(length.unwrap(), 6_000_000);
    }
}

#[tokio::test]
async fn past_the_budget_a_stalled_list_is_reset_and_a_stalled_watch_ends_cleanly() {
    let (rig, _) = Rig::running(1, &[&LONG_TIMEOUTS[..], &[("buffer_bytes", "16000000")]].concat()).await;
    script_initial_events(&rig, 20_000_000);
    let reader = SlowReader::connect(&rig, &rig.login, 65_535).await;
    for (path, is_watch) in [("/mock/bytes/20000000".to_owned(), false), (watch_path(), true)] {
        let stalled = reader.open(&path, 4).await;
        for _ in 0..4 {
            sleep(ms(600)).await;
            let reading = reader.open("/mock/bytes/5000000", 1).await.remove(0);
            assert_eq!(read_to_end_slowly(reading, ms(0)).await.unwrap(), 5_000_000);
        }
        let mut ends = Vec::new();
        for body in stalled {
            ends.push(read_to_end_slowly(body, ms(0)).await.ok());
        }
        ends.retain(|length| *length != Some(20_000_000));
        assert!((1..4).contains(&ends.len()), "some must go, and not all: {ends:?}");
        // A part of a list must never look whole, and client-go relists after a watch that is reset.
        assert!(ends.iter().all(|length| length.is_some() == is_watch), "{path}: {ends:?}");
    }
}

/// A write of exactly `length` bytes, which it declares or not.
fn large_write(name: &str, length: usize, declared: bool) -> (Request<MockBody>, Bytes) {
    let mut body = json!({"metadata": {"name": name}, "note": "0123456789".repeat(100)}).to_string().into_bytes();
    body.resize(length, b' ');
    let body = Bytes::from(body);
    let chunks: Vec<_> = body.chunks(50_000).map(|chunk| Ok(Frame::data(body.slice_ref(chunk)))).collect();
    let sent =
        if declared { full(body.clone()) } else { StreamBody::new(futures_util::stream::iter(chunks)).boxed_unsync() };
    (Request::post(EVENTS).body(sent).unwrap(), body)
}

#[tokio::test]
async fn any_body_that_a_server_accepts_is_sent_again_whole_if_it_reached_no_handler() {
    let (rig, client) = Rig::running(2, &[]).await;
    let alice = rig.connect(&Login::token(&rig.cluster.token("alice")), Protocol::Http2).await.unwrap();
    let old = rig.connect(&rig.login, Protocol::Http1).await.unwrap();
    for caller in [&client, &alice, &old] {
        for (length, declared) in [(2000, false), (400_000, true), (3 * MIB, true), (3 * MIB, false)] {
            for action in [Action::ResetStream(h2::Reason::REFUSED_STREAM), Action::ShutdownNotice] {
                rig.cluster.clear_log();
                rig.cluster.script(Script::new("POST", EVENTS, action));
                let (write, body) = large_write(&fastrand::u64(..).to_string(), length, declared);
                assert_eq!(call(caller, write).await.status(), 201, "{length} bytes, declared: {declared}");
                assert!(rig.seen("POST", EVENTS)[1].body() == Some(&body));
            }
        }
    }
}

#[tokio::test]
async fn a_body_past_replay_bytes_flows_and_is_never_sent_in_part() {
    let (rig, client) = Rig::running(2, &[("replay_bytes", "1000")]).await;
    for declared in [true, false] {
        assert_eq!(call(&client, large_write(&format!("a-{declared}"), MIB, declared).0).await.status(), 201);
        // A shutdown notice can come before any of the body has left, and then all of it can still be sent.
        until("a notice comes after a part has left", async || {
            rig.cluster.clear_log();
            rig.cluster.script(Script::new("POST", EVENTS, Action::ShutdownNotice));
            let (write, body) = large_write(&fastrand::u64(..).to_string(), MIB, declared);
            let status = call(&client, write).await.status();
            let copies = rig.seen("POST", EVENTS);
            assert!(copies[1..].iter().all(|again| again.body() == Some(&body)));
            assert_eq!(status, if copies.len() == 1 { 503 } else { 201 });
            copies.len() == 1
        })
        .await;
    }
}
