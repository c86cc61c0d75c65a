//! One kubeconfig serves for the proxy and for a relay on its port, and a proxy that has a watchdog waits for
//! that port.

use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::*;

fn written_cluster(rig: &Rig) -> Value {
    serde_saphyr::from_str::<Value>(&rig.read("state/kubeconfig")).unwrap()["clusters"][0]["cluster"].take()
}

/// Makes the next start like an installed proxy's. That expects the client's kubeconfig from `install`, so a start
/// without `--guarded` writes it first.
async fn prepare_for_watchdog(rig: &mut Rig) {
    rig.listen = free_address().to_string();
    rig.serve_metrics();
    rig.start().await;
    rig.stop().await;
    rig.arguments.push("--guarded".into());
}

#[tokio::test]
async fn the_clients_kubeconfig_works_through_a_plain_relay_on_the_proxys_port() {
    let mut rig = Rig::new(1, &[]).await;
    let mut kubeconfig = rig.kubeconfig();
    kubeconfig.cluster["tls-server-name"] = "kubernetes.default.svc".into();
    // A key beside the CA must not be copied.
    let authority = rig.cluster.server_ca().pem().to_owned() + &rig.identity.key;
    kubeconfig.cluster["certificate-authority-data"] = BASE64_STANDARD.encode(authority).into();
    rig.write("kubelet.conf", kubeconfig);
    rig.listen = free_address().to_string();
    let client = rig.start_and_settle().await;
    rig.renew(&client).await;
    rig.stop().await;

    let relay = TcpListener::bind(&rig.listen).await.unwrap();
    let server = rig.cluster.servers[0].address();
    tokio::spawn(async move {
        let mut caller = relay.accept().await?.0;
        let mut server = TcpStream::connect(server).await?;
        tokio::io::copy_bidirectional(&mut caller, &mut server).await
    });
    rig.renew(&rig.client().await).await;
    let cluster = written_cluster(&rig);
    let trusted = BASE64_STANDARD.decode(cluster["certificate-authority-data"].as_str().unwrap()).unwrap();
    assert_eq!(cluster["tls-server-name"], "kubernetes.default.svc");
    assert!(!String::from_utf8(trusted).unwrap().contains("KEY"));
}

#[tokio::test]
async fn a_certificate_that_lacks_the_clusters_name_is_kept_and_its_kubeconfig_trusts_it_alone() {
    let mut rig = Rig::new(1, &[]).await;
    let old = include_str!("../fixtures/def6d19/serving.pem");
    rig.write("state/serving.pem", old);
    let client = rig.start_and_settle().await;
    rig.renew(&client).await;
    let ca = &old[old.rfind("-----BEGIN CERTIFICATE").unwrap()..];
    let expected = json!({"server": format!("https://{}", rig.listener().await), "certificate-authority-data": BASE64_STANDARD.encode(ca)});
    assert_eq!((written_cluster(&rig), rig.read("state/serving.pem")), (expected, old.into()));
}

#[tokio::test]
async fn a_proxy_with_a_watchdog_waits_for_its_port_and_keeps_it_for_a_successor() {
    let mut rig = Rig::new(1, &[]).await;
    prepare_for_watchdog(&mut rig).await;
    let relay = std::net::TcpListener::bind(&rig.listen).unwrap();
    rig.start().await;
    rig.settle().await;
    assert_eq!(rig.status().await["waiting_for_port"], true);
    assert!(rig.scrape("GET", "/livez").await.contains("200 OK"));

    rustix::net::shutdown(relay, rustix::net::Shutdown::Both).unwrap();
    rig.until_status("it has the port", |status| status["waiting_for_port"] == false).await;
    rig.renew(&rig.client().await).await;
    let serving = rig.serving();
    signal(serving, Signal::KILL);
    until("it is gone", async || !is_alive(serving)).await;
    assert!(std::net::TcpListener::bind(&rig.listen).is_err());
    rig.renew(&rig.client().await).await;
}

#[tokio::test]
async fn a_restarted_proxy_with_a_watchdog_accepts_an_earlier_key_unless_the_cluster_has_changed() {
    let mut rig = Rig::new(1, &[]).await;
    prepare_for_watchdog(&mut rig).await;
    rig.start().await;
    rig.stop().await;
    let mut replaced = rig.kubeconfig().certificate(&rig.cluster.client_ca().client(NODE).unwrap());
    rig.write("kubelet.conf", &replaced);
    let client = rig.start_and_settle().await;
    rig.renew(&client).await;
    rig.stop().await;

    let other = rig.cluster.server_ca().pem().to_owned() + &Authority::new("another").unwrap().pem();
    replaced.cluster["certificate-authority-data"] = BASE64_STANDARD.encode(other).into();
    rig.write("kubelet.conf", replaced);
    rig.start().await;
    rig.settle().await;
    assert_eq!(rig.user_with(&rig.login).await, None);
}

#[tokio::test]
async fn status_begins_with_the_protection_state_and_distinguishes_never_run_from_stopped() {
    let mut rig = Rig::new(1, &[]).await;
    let assert_status = async |rig: &Rig, words: &str, state: &str, code: i32| {
        let text = rig.ask(&["status"]).await;
        let json = rig.ask(&["status", "--json", "--exit-code"]).await;
        assert!(text.stdout.starts_with(words), "{}", text.stdout);
        assert_eq!(
            (&serde_json::from_str::<Value>(&json.stdout).unwrap()["state"], json.code),
            (&state.into(), Some(code))
        );
        text
    };
    let never = assert_status(&rig, "not installed: ", "absent", 5).await;
    assert_mentions(&never.stdout, &["\nReason: no proxy has ever run here\nFix: run `leasegate install`"]);
    let client = rig.start_and_settle().await;
    assert!(assert_status(&rig, "unknown: ", "unknown", 6).await.success);
    rig.renew(&client).await;
    assert_status(&rig, "protected: ", "protected", 0).await;
    rig.stop().await;
    let stopped = assert_status(&rig, "not installed: ", "absent", 5).await;
    assert!(stopped.code == Some(1) && stopped.stderr.contains("has been stopped"), "{}", stopped.stderr);
    assert_eq!(rig.ask(&["status", "--json"]).await.stdout, "");
}
