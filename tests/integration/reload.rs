//! Certificates, authorities and settings change under a running proxy, with no restart and no 401.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::harness::*;

fn expiring(rig: &Rig, expires: SystemTime) -> Identity {
    rig.cluster.client_ca().client_with(NODE, &rcgen::KeyPair::generate().unwrap(), expires).unwrap()
}

async fn rotating(first: impl Fn(&Rig) -> Option<Identity>) -> Rig {
    let mut rig = Rig::new(2, &[]).await;
    rig.follow_rotation();
    if let Some(identity) = first(&rig) {
        rig.rotate_to(&identity);
        rig.login = Login::certificate(&identity);
    }
    rig.start().await;
    rig
}

/// Rotates, and returns the kubelet's new connection once the proxy takes it.
async fn rotate(rig: &mut Rig) -> MockCaller {
    let next = rig.cluster.client_ca().client(NODE).unwrap();
    rig.rotate_to(&next);
    rig.login = Login::certificate(&next);
    until("the new key is taken", async || rig.user_with(&rig.login).await.is_some()).await;
    rig.client().await
}

#[tokio::test]
async fn a_kubelet_that_switches_keys_before_the_proxy_has_reloaded_is_accepted() {
    let mut rig = Rig::new(1, &[("reload_interval", "5m")]).await;
    rig.follow_rotation();
    rig.rotate_to(&rig.identity);
    rig.start_and_settle().await;
    let next = rig.cluster.client_ca().client(NODE).unwrap();
    rig.rotate_to(&next);
    assert_eq!(rig.user_with(&Login::certificate(&next)).await.as_deref(), Some(NODE));
    assert_eq!(rig.user_with(&rig.login).await.as_deref(), Some(NODE), "the earlier key has not expired");
}

#[tokio::test]
async fn rotation_past_the_first_certificates_expiry_causes_no_401_and_retires_its_key() {
    // The proxy must start and take the next certificate within this time, on a loaded machine too.
    let expires = SystemTime::now() + ms(10_000);
    let mut rig = rotating(|rig| Some(expiring(rig, expires))).await;
    let old_login = rig.login.clone();
    let old_connection = rig.client().await;
    rig.renew(&old_connection).await;
    get(&old_connection, SERVICES).await;
    let client = rotate(&mut rig).await;
    let mut watch = Watch::open(&client).await;
    rig.renew_for(&client, expires.duration_since(SystemTime::now()).unwrap_or_default() + ms(1500)).await;
    assert_eq!(get(&client, SERVICES).await.status(), 200);
    watch.hears(&rig).await;
    assert!(rig.cluster.seen(|request| request.user.is_none()).is_empty());

    assert_eq!(rig.user_with(&old_login).await, None);
    assert_eq!(rig.user_of(&old_connection).await, None, "an open connection outlived its certificate");
    assert_eq!(rig.status().await["restarts"], 0);
}

#[tokio::test]
async fn the_certificate_directory_is_followed_while_the_embedded_key_stays_good() {
    let (mut rig, _) = Rig::running(1, &[]).await;
    let embedded = rig.login.clone();
    let client = rotate(&mut rig).await;
    assert_mentions(&rig.status().await["warnings"].to_string(), &["kubelet-client-current.pem"]);
    rig.renew(&client).await;
    rig.stop().await;
    rig.start().await;
    for login in [&embedded, &rig.login] {
        assert_eq!(rig.user_with(login).await.as_deref(), Some(NODE));
    }
}

#[tokio::test]
async fn an_earlier_key_is_still_good_after_a_crash() {
    let mut rig = rotating(|rig| Some(rig.identity.clone())).await;
    let earlier = rig.login.clone();
    rotate(&mut rig).await;
    signal(rig.serving(), Signal::KILL);
    rig.until_status("it has restarted", |status| status["restarts"] == 1).await;
    assert_eq!(rig.user_with(&earlier).await.as_deref(), Some(NODE));
}

#[tokio::test]
async fn with_an_expired_certificate_the_proxy_stays_up_and_takes_the_next() {
    let mut rig = rotating(|rig| Some(expiring(rig, SystemTime::now() - ms(60_000)))).await;
    assert_mentions(&rig.status().await["warnings"].to_string(), &["expired"]);
    let client = rotate(&mut rig).await;
    rig.renew(&client).await;
    rig.settle().await;
}

#[tokio::test]
async fn with_no_certificate_the_proxy_stays_up_and_takes_the_first() {
    let mut rig = rotating(|_| None).await;
    assert_mentions(&rig.status().await["warnings"].to_string(), &["kubelet-client-current.pem"]);
    let client = rotate(&mut rig).await;
    rig.renew(&client).await;
    rig.until_status("the client is known", |status| status["client"] == NODE).await;
    rig.settle().await;
}

#[tokio::test]
async fn a_vanished_certificate_or_a_bad_kubeconfig_keeps_the_last_good_one() {
    let rig = rotating(|rig| Some(rig.identity.clone())).await;
    let client = rig.client().await;
    std::fs::remove_file(rig.path(CURRENT_PEM)).unwrap();
    rig.renew_for(&client, ms(700)).await;
    rig.rotate_to(&rig.identity);
    rig.write("kubelet.conf", "clusters: [");
    rig.until_status("the edit is reported", |status| status["warnings"].to_string().contains("kubelet.conf")).await;
    for server in &rig.cluster.servers {
        server.go_away();
    }
    rig.renew(&rig.client().await).await;
}

#[tokio::test]
async fn a_new_authority_in_the_bundle_is_trusted_and_a_removed_one_is_not() {
    let (mut rig, client) = Rig::running(1, &[]).await;
    let next = Authority::new("next").unwrap();
    let server = rig.cluster.add().unwrap();
    server.present(&next.serving(&["kubernetes.default.svc"]).unwrap(), true).unwrap();
    rig.cluster.advertise(&rig.cluster.addresses());
    let trust = |bundle: String| {
        let mut kubeconfig = rig.kubeconfig();
        kubeconfig.cluster["certificate-authority-data"] = BASE64_STANDARD.encode(bundle).into();
        rig.write("kubelet.conf", kubeconfig);
    };
    trust(rig.cluster.server_ca().pem() + &next.pem());
    rig.until_state(&server, "healthy").await;
    trust(next.pem());
    rig.until_status("the old authority is gone", |status| status["backends"][1]["cause"] == "untrusted").await;
    assert_eq!(served_by(&get(&client, LEASE).await), server.address());
}

#[tokio::test]
async fn a_changed_setting_applies_and_a_bad_edit_keeps_it() {
    let (mut rig, client) = Rig::running(2, &[]).await;
    let hedges = async |rig: &Rig| {
        rig.cluster.script(Script::new("GET", LEASE, Action::Hang));
        get(&client, &format!("{LEASE}?timeout=1s")).await.status() == 200
    };
    assert!(!hedges(&rig).await);
    rig.configure(&[HEDGING]);
    until("the setting applies", async || hedges(&rig).await).await;
    rig.write("config.yaml", "hedge_delay_min: 30s\nping_interval: never\n");
    let status = rig
        .until_status("the edit is reported", |status| status["warnings"].to_string().contains("ping_interval"))
        .await;
    assert_eq!(status["restarts"], 0);
    until("the last good setting holds", async || hedges(&rig).await).await;
}

#[tokio::test]
async fn a_kubelet_that_stops_using_the_proxy_is_reported_until_it_returns() {
    let mut rig = Rig::new(1, &[("bypass_after", "1s")]).await;
    rig.serve_metrics();
    let client = rig.start_and_settle().await;
    rig.renew(&client).await;
    rig.until_status("it is noticed", |status| status["warnings"].to_string().contains("bypassing")).await;
    until("the metric says so", async || rig.metric("client_bypassing").await == 1.0).await;
    until("the report is withdrawn", async || {
        rig.renew(&client).await;
        rig.metric("client_bypassing").await == 0.0
    })
    .await;
}

#[tokio::test]
async fn a_kubeconfig_that_a_bootstrap_has_rewritten_is_reported_at_once() {
    let (rig, _) = Rig::running(1, &[("bypass_after", "5m")]).await;
    rig.write("state/kubeconfig", rig.kubeconfig());
    until("it is logged", async || rig.log().contains("bypassing")).await;
    assert_mentions(&rig.status().await["warnings"].to_string(), &["bypassing", "install"]);
}

#[tokio::test]
async fn a_kubeconfig_that_trades_its_token_for_a_certificate_asks_for_a_restart() {
    let mut rig = Rig::new(1, &[]).await;
    let token = rig.cluster.token("system:bootstrap:abcdef");
    rig.write("kubelet.conf", rig.kubeconfig().user(json!({"token": token})));
    rig.start().await;
    rig.write("kubelet.conf", rig.kubeconfig());
    rig.until_status("it is reported", |status| status["warnings"].to_string().contains("restart the proxy")).await;
    assert_eq!(rig.user_with(&rig.login).await, None);
    assert_eq!(rig.user_with(&Login::token(&token)).await.as_deref(), Some("system:bootstrap:abcdef"));
}
