//! Faults of the network and of the node itself leave the proxy neither stuck nor oscillating.

use crate::harness::*;

#[tokio::test]
async fn a_blackout_of_the_nodes_own_link_ends_no_watch() {
    // Shorter than the blackout, so that every backend is marked as failed.
    let (rig, client) = Rig::running(3, &[HEDGING, ("check_timeout", "2s")]).await;
    let mut watch = Watch::open(&client).await;
    rig.fail_all(MockFault::Silent);
    let renewal = in_background(&client, rig.lease_put("?timeout=20s"));
    watch.stays_open_for(ms(5000)).await;
    rig.heal_all();
    assert!([200, 409].contains(&renewal.await.unwrap().status().as_u16()));
    watch.stays_open_for(ms(2000)).await;
    watch.hears(&rig).await;
}

#[tokio::test]
async fn a_flapping_link_ends_no_watch() {
    let (rig, client) = Rig::running(3, &[HEDGING]).await;
    let mut watch = Watch::open(&client).await;
    for outage in [300, 1200, 700, 1700] {
        rig.fail_all(MockFault::Silent);
        watch.stays_open_for(ms(outage)).await;
        rig.heal_all();
        rig.renew_for(&client, ms(400)).await;
    }
    watch.hears(&rig).await;
}

#[tokio::test]
async fn a_black_holed_lease_connection_is_replaced() {
    let (rig, client) = Rig::running(1, &[HEDGING]).await;
    let mut watch = Watch::open(&client).await;
    rig.renew(&client).await;
    rig.cluster.servers[0].black_hole(rig.seen("PUT", LEASE)[0].connection);
    rig.until_renewing().await;
    rig.settle().await;
    watch.hears(&rig).await;
}

#[tokio::test]
async fn a_black_holed_watch_connection_is_replaced() {
    let (rig, client) = Rig::running(1, &[]).await;
    let mut watch = Watch::open(&client).await;
    rig.cluster.servers[0].black_hole(rig.seen("GET", SERVICES)[0].connection);
    watch.ends_cleanly().await;
    Watch::open(&client).await.hears(&rig).await;
}

#[tokio::test]
async fn a_new_source_address_which_loses_every_flow_at_once_is_survived() {
    let (rig, client) = Rig::running(3, &[HEDGING]).await;
    let mut watch = Watch::open(&client).await;
    for server in &rig.cluster.servers {
        for connection in server.connections() {
            server.black_hole(connection);
        }
    }
    rig.until_renewing().await;
    watch.ends_cleanly().await;
    Watch::open(&client).await.hears(&rig).await;
    rig.settle().await;
}

#[tokio::test]
async fn a_flapping_server_is_left_once() {
    let (rig, client) = Rig::running(2, &[HEDGING, ("recovery_time", "5s")]).await;
    let first = rig.active().await;
    first.fail(MockFault::Terminated);
    rig.until_state(&first, "failed").await;
    let mut watch = Watch::open(&client).await;
    rig.cluster.clear_log();
    for _ in 0..4 {
        first.heal().unwrap();
        rig.until_state(&first, "recovering").await;
        watch.stays_open_for(ms(700)).await;
        get(&client, SERVICES).await;
        first.fail(MockFault::Terminated);
        rig.renew(&client).await;
        rig.until_state(&first, "failed").await;
    }
    assert!(rig.seen("GET", SERVICES).iter().all(|request| request.server == watch.server));
}

#[tokio::test]
async fn a_paused_host_carries_on_where_it_was() {
    let (rig, client) = Rig::running(3, &[]).await;
    let mut watch = Watch::open(&client).await;
    rig.process().signal_all(Signal::STOP);
    sleep(ms(5000)).await;
    rig.process().signal_all(Signal::CONT);
    rig.renew(&client).await;
    watch.stays_open_for(ms(2000)).await;
    let status = rig.status().await;
    assert_eq!((&status["restarts"], &status["active"]), (&json!(0), &json!(watch.server)));
}

#[tokio::test]
async fn a_dead_server_is_not_hammered() {
    let (rig, client) = Rig::running(2, &[]).await;
    let first = rig.active().await;
    first.present(&Authority::new("elsewhere").unwrap().serving(&["kubernetes"]).unwrap(), true).unwrap();
    first.reset_connections();
    rig.until_state(&first, "failed").await;
    let before = first.accepted();
    let start = Instant::now();
    rig.renew_for(&client, ms(3000)).await;
    let rate = (first.accepted() - before) as f64 / start.elapsed().as_secs_f64();
    assert!(rate < 6.0, "{rate:.1} connections a second");
}
