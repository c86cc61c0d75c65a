//! The proxy stays up: through crashes and hangs of its serving process, and through a bad state directory.

use std::fs;

use crate::harness::*;

#[tokio::test]
async fn ten_kills_in_a_row_refuse_no_connection() {
    let (rig, _) = Rig::running(2, &[]).await;
    let kubeconfig = rig.read("state/kubeconfig");
    for _ in 0..10 {
        let serving = rig.serving();
        signal(serving, Signal::KILL);
        until("it is dead", async || !is_alive(serving)).await;
        rig.renew(&rig.client().await).await;
    }
    assert_eq!(rig.status().await["restarts"], 10);
    assert_eq!(rig.read("state/kubeconfig"), kubeconfig);
}

#[tokio::test]
async fn a_hung_serving_process_is_replaced() {
    let (rig, _) = Rig::running(1, &[]).await;
    let hung = rig.serving();
    signal(hung, Signal::STOP);
    rig.renew(&rig.client().await).await;
    assert!(!is_alive(hung));
    assert_eq!(rig.status().await["restarts"], 1);
}

#[tokio::test]
async fn the_serving_process_does_not_outlive_the_supervisor() {
    let (mut rig, _) = Rig::running(1, &[]).await;
    let serving = rig.serving();
    signal(rig.process().first(), Signal::KILL);
    until("the orphan exits", async || !is_alive(serving)).await;
    let client = rig.start_and_settle().await;
    rig.renew(&client).await;
}

#[tokio::test]
async fn the_proxy_restarts_after_a_crash_although_the_config_file_is_broken() {
    let (rig, _) = Rig::running(1, &[]).await;
    rig.write("config.yaml", "ping_interval: [");
    signal(rig.serving(), Signal::KILL);
    rig.until_status("it has restarted", |status| status["restarts"].as_u64() > Some(0)).await;
    rig.until_renewing().await;
}

#[tokio::test]
async fn a_second_proxy_on_the_same_state_directory_is_refused_and_harms_nothing() {
    let (rig, _) = Rig::running(1, &[]).await;
    assert_mentions(&rig.refusal().await, &[&rig.name("state"), "another"]);
    rig.renew(&rig.client().await).await;
    assert_eq!(rig.status().await["restarts"], 0);
}

#[tokio::test]
async fn a_port_in_use_is_named() {
    let mut rig = Rig::new(1, &[]).await;
    let holder = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = holder.local_addr().unwrap().to_string();
    rig.listen.clone_from(&taken);
    assert_mentions(&rig.refusal().await, &[&taken, "in use", "--listen"]);
}

#[tokio::test]
async fn a_state_directory_that_cannot_be_made_is_named() {
    let rig = Rig::new(1, &[]).await;
    rig.write("state", "a file");
    assert_mentions(&rig.refusal().await, &[&rig.name("state")]);
}

#[tokio::test]
async fn an_installed_proxy_serves_from_a_state_directory_where_nothing_can_be_written() {
    let mut rig = Rig::new(2, &[]).await;
    rig.listen = free_address().to_string();
    rig.start().await;
    rig.stop().await;
    // Modes do not stop root, so put a file where a directory belongs, and directories where files do.
    fs::remove_dir_all(rig.path("state/journal")).unwrap();
    rig.write("state/journal", "");
    for name in ["backends.json", "drains.json", "control.sock"] {
        let _ = fs::remove_file(rig.path(&format!("state/{name}")));
        rig.write(&format!("state/{name}/obstacle"), "");
    }
    rig.spawn();
    rig.until_renewing().await;
    until("it complains", async || ["journal", "backends.json", "socket"].iter().all(|name| rig.log().contains(name)))
        .await;
    rig.cluster.servers[0].fail(MockFault::Terminated);
    rig.until_renewing().await;
}

#[tokio::test]
async fn an_installed_proxy_serves_from_a_full_disk() {
    let mut rig = Rig::new(2, &[]).await;
    rig.listen = free_address().to_string();
    rig.start().await;
    rig.stop().await;
    // Files can be made and none can grow, the log included.
    rig.prelude = Some("trap '' XFSZ; ulimit -f 0");
    let client = rig.start_and_settle().await;
    rig.active().await.fail(MockFault::Terminated);
    rig.renew(&client).await;
    let status = rig.until_status("the loss is counted", |status| status["dropped_records"].as_u64() > Some(0)).await;
    assert_eq!(status["restarts"], 1, "only the test has restarted it");
    assert_mentions(&status["warnings"].to_string(), &["journal"]);
}

#[tokio::test]
async fn wiping_the_state_directory_costs_a_connected_client_nothing() {
    let (rig, client) = Rig::running(2, &[]).await;
    fs::rename(rig.path("state"), rig.path("wiped")).unwrap();
    rig.cluster.servers[0].fail(MockFault::Terminated);
    rig.renew_for(&client, ms(2500)).await;
}

#[tokio::test]
async fn a_deleted_control_socket_is_made_again() {
    let (rig, _) = Rig::running(1, &[]).await;
    for _ in 0..2 {
        fs::remove_file(rig.path("state/control.sock")).unwrap();
        until("status answers", async || rig.try_status().await.is_some()).await;
    }
    assert_eq!(rig.status().await["restarts"], 0);
}

#[tokio::test]
async fn a_corrupt_serving_key_or_kubeconfig_is_written_again() {
    let (mut rig, _) = Rig::running(1, &[]).await;
    for name in ["state/serving.pem", "state/kubeconfig"] {
        rig.stop().await;
        rig.write(name, "-----BEGIN");
        rig.start().await;
        rig.renew(&rig.client().await).await;
    }
}
