//! A server whose watch cache has stalled is caught, and nothing else is taken for one.

use crate::harness::*;

fn canaries(rig: &Rig) -> Vec<ReceivedRequest> {
    rig.cluster.seen(|request| {
        request.is_own()
            && request.has("/leases/")
            && request.has("resourceVersion=")
            && !request.has("resourceVersion=0")
    })
}

#[tokio::test]
async fn a_stalled_server_loses_its_watches_until_its_cache_has_caught_up() {
    let (rig, client) = Rig::running(2, &[]).await;
    let [first, second] = rig.ranked().await;
    let mut watch = Watch::open(&client).await;
    first.fail(MockFault::StalledCache);
    rig.renew(&client).await;
    watch.ends_cleanly().await;
    assert_eq!(rig.until_state(&first, "failed").await["cause"], "stalled");

    // It passes `/readyz` all along, for many times the recovery time.
    let mut resumed = Watch::open(&client).await;
    assert_eq!(resumed.server, second.address());
    resumed.stays_open_for(ms(4000)).await;
    assert_eq!(rig.backend(&first).await["state"], "failed");
    first.heal().unwrap();
    rig.settle().await;
}

#[tokio::test]
async fn the_canary_follows_a_leader_lease_written_in_json() {
    let mut rig = Rig::new(2, &[]).await;
    let identity = rig.cluster.write_kubeconfig(&rig.path("kubelet.conf"), "system:kube-scheduler").unwrap();
    rig.login = Login::certificate(&identity);
    let client = rig.start_and_settle().await;
    let mut watch = Watch::open(&client).await;
    rig.active().await.fail(MockFault::StalledCache);
    let path = lease_path("kube-system", "kube-scheduler");
    let written = parsed(&call(&client, request("PUT", &path, lease("kube-system", "kube-scheduler", ""))).await);
    watch.ends_cleanly().await;
    let first = canaries(&rig).remove(0);
    assert_eq!((first.uri.path(), first.user.as_deref()), (path.as_str(), Some("system:kube-scheduler")));
    assert!(first.has(&format!("resourceVersion={}", written["metadata"]["resourceVersion"].as_str().unwrap())));
}

#[tokio::test]
async fn a_standby_that_carries_watches_is_checked_too() {
    let (rig, client) = Rig::running(2, &[]).await;
    let [first, second] = rig.ranked().await;
    first.fail(MockFault::Terminated);
    let mut watch = Watch::open(&client).await;
    rig.until_state(&first, "failed").await;
    first.heal().unwrap();
    rig.settle().await;
    second.fail(MockFault::StalledCache);
    rig.renew(&client).await;
    watch.ends_cleanly().await;
}

#[tokio::test]
async fn a_stall_just_after_a_canary_is_caught_by_the_next_renewal_alone() {
    let (rig, client) = Rig::running(2, &[]).await;
    let mut watch = Watch::open(&client).await;
    rig.renew(&client).await;
    until("the canary passes", async || canaries(&rig).iter().any(|canary| canary.status() == Some(200))).await;
    rig.active().await.fail(MockFault::StalledCache);
    rig.renew(&client).await;
    watch.ends_cleanly().await;
}

#[tokio::test]
async fn the_canary_costs_at_most_one_read_in_two_seconds_and_none_for_a_dry_run() {
    let (rig, client) = Rig::running(3, &[]).await;
    let mut watch = Watch::open(&client).await;
    call(&client, rig.lease_put("?dryRun=All")).await;
    watch.stays_open_for(ms(500)).await;
    assert!(canaries(&rig).is_empty());

    let start = Instant::now();
    rig.renew_for(&client, ms(4500)).await;
    let mut reads = canaries(&rig);
    reads.retain(|read| read.server == watch.server);
    assert!((1..=1 + start.elapsed().as_secs() / 2).contains(&(reads.len() as u64)), "{} reads", reads.len());
    watch.hears(&rig).await;
}

#[tokio::test]
async fn a_stall_on_every_server_moves_nothing() {
    let (rig, client) = Rig::running(3, &[]).await;
    let mut watch = Watch::open(&client).await;
    rig.fail_all(MockFault::StalledCache);
    tokio::join!(rig.renew_for(&client, ms(5000)), watch.stays_open_for(ms(5000)));
    assert_eq!(rig.active().await.address(), watch.server);
}

#[tokio::test]
async fn a_strangers_renewal_starts_no_canary() {
    let (rig, client) = Rig::running(2, &[]).await;
    let mut watch = Watch::open(&client).await;
    let stranger = rig.connect(&Login::token(&rig.cluster.token("alice")), Protocol::Http2).await.unwrap();
    rig.renew(&stranger).await;
    watch.stays_open_for(ms(1000)).await;
    assert!(canaries(&rig).is_empty());
}

#[tokio::test]
async fn with_the_canary_off_a_stall_goes_undetected() {
    let (rig, client) = Rig::running(2, &[("canary", "false")]).await;
    let mut watch = Watch::open(&client).await;
    rig.active().await.fail(MockFault::StalledCache);
    rig.renew(&client).await;
    watch.stays_open_for(ms(3000)).await;
}
