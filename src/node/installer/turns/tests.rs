use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use http::{Method, Request, Response};
use kube::client::Body;
use tokio::time::{Instant, sleep, timeout};

use super::*;

const TIMEOUT: Duration = Duration::from_secs(120);

/// A server that stores Leases, and dates its answers by the paused clock.
fn server() -> kube::Client {
    let stored = Arc::new(Mutex::new(HashMap::<String, Vec<u8>>::new()));
    let start = Instant::now();
    let answer = move |request: Request<Body>| {
        let stored = stored.clone();
        async move {
            let (head, body) = request.into_parts();
            let body = body.collect_bytes().await?;
            let mut stored = stored.lock().unwrap();
            let lease = stored.entry(head.uri.path().into()).or_insert(br#"{"metadata": {}}"#.into());
            if head.method == Method::PUT {
                *lease = body.into();
            }
            let date = httpdate::fmt_http_date(std::time::UNIX_EPOCH + start.elapsed());
            anyhow::Ok(Response::builder().header("date", date).body(Body::from(lease.clone()))?)
        }
    };
    kube::Client::new(tower::service_fn(answer), "kube-system")
}

fn nodes<const N: usize>(server: &kube::Client, revision: &str, count: usize) -> [Turns; N] {
    std::array::from_fn(|number| Turns {
        leases: Api::default_namespaced(server.clone()),
        rollout: "r".into(),
        revision: revision.into(),
        node: format!("node-{number}"),
        release: format!("release-{revision}"),
        is_control_plane: false,
        count,
        max_failed: 1,
        timeout: TIMEOUT,
    })
}

async fn take(node: &Turns) -> Result<usize, TurnWait> {
    node.take().await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn the_first_node_goes_alone_and_then_as_many_as_there_are_turns() {
    let [a, b, c, d] = nodes(&server(), "1", 2);
    assert_eq!((take(&a).await, take(&b).await), (Ok(0), Err(TurnWait::Busy)));
    assert_eq!((a.find_own().await.unwrap(), b.find_own().await.unwrap()), (Some(0), None));
    a.finish(Some(0), "1", None).await.unwrap();
    assert_eq!(take(&b).await.unwrap() + take(&c).await.unwrap(), 1);
    assert_eq!(take(&d).await, Err(TurnWait::Busy));
}

#[tokio::test(start_paused = true)]
async fn a_failure_stops_its_own_revision_and_no_other() {
    let server = server();
    let [a, b] = nodes(&server, "1", 2);
    let [_, newer] = nodes(&server, "2", 2);
    a.finish(take(&a).await.ok(), "1", Some("no port")).await.unwrap();
    for node in [&a, &b] {
        assert!(
            matches!(take(node).await, Err(TurnWait::Stopped(stop)) if stop.lines().concat().contains("at node-0.Reason: no port"))
        );
    }
    newer.finish(Some(take(&newer).await.unwrap()), "2", Some("bad")).await.unwrap();
    newer.finish(None, "1", Some("a job that an earlier pod began")).await.unwrap();
    assert!(matches!(take(&newer).await, Err(TurnWait::Stopped(stop)) if stop.reason == "bad"));
}

#[tokio::test(start_paused = true)]
async fn a_turn_lasts_while_it_is_kept_and_passes_on_when_its_node_dies_but_not_three_times_in_a_row() {
    let [a, b, c, d] = nodes(&server(), "1", 1);
    _ = timeout(5 * TIMEOUT, a.keep_renewing(take(&a).await.ok())).await;
    for next in [&b, &c] {
        assert_eq!(take(next).await, Err(TurnWait::Busy));
        sleep(TIMEOUT + Duration::from_secs(2)).await;
        assert_eq!(take(next).await, Ok(0));
        // A node that comes back frees nobody else's turn.
        a.finish(Some(0), "1", None).await.unwrap();
        assert_eq!(take(&d).await, Err(TurnWait::Busy));
        _ = timeout(TIMEOUT / 2, a.keep_renewing(Some(0))).await;
        assert_eq!(next.find_own().await.unwrap(), Some(0));
    }
    sleep(TIMEOUT).await;
    assert!(matches!(take(&d).await, Err(TurnWait::Stopped(stop)) if stop.reason.contains("3 nodes")));
}

#[tokio::test(start_paused = true)]
async fn once_a_node_has_succeeded_a_few_may_fail_and_one_more_stops_the_release() {
    let [a, b, c, d] = nodes(&server(), "1", 2);
    assert!(!d.is_good("r", "release-1").await.unwrap());
    a.finish(take(&a).await.ok(), "1", None).await.unwrap();
    // The same node counts once, however often it tries.
    for _ in 0..2 {
        b.finish(Some(take(&b).await.unwrap()), "1", Some("slow")).await.unwrap();
    }
    assert!(d.is_good("r", "release-1").await.unwrap());
    c.finish(Some(take(&c).await.unwrap()), "1", Some("slow too")).await.unwrap();
    assert!(matches!(take(&d).await, Err(TurnWait::Stopped(stop)) if stop.node == "node-2"));
    assert!(!d.is_good("r", "release-1").await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn control_plane_hosts_go_one_at_a_time_whatever_their_rollout_and_none_after_one_that_died() {
    let [worker, mut a, mut b, mut c] = nodes(&server(), "1", 5);
    worker.finish(take(&worker).await.ok(), "1", None).await.unwrap();
    for host in [&mut a, &mut b, &mut c] {
        host.is_control_plane = true;
    }
    c.rollout = "other".into();
    assert_eq!([take(&a).await, take(&b).await, take(&c).await], [Ok(0), Err(TurnWait::Busy), Err(TurnWait::Busy)]);
    assert!(take(&worker).await.is_ok());
    sleep(2 * TIMEOUT).await;
    assert!(matches!(take(&b).await, Err(TurnWait::Stopped(stop)) if stop.reason.contains("went silent")));
}
