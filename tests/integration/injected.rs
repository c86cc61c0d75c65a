//! The injected sidecar: the service account that it keeps for its pod, and what it does when it cannot serve.

use std::os::unix::fs::{MetadataExt, PermissionsExt};

use leasegate::mock::KubeconfigBuilder;

use crate::harness::*;

const OPERATOR: &str = "system:serviceaccount:operators:widgets";

fn start_sidecar(rig: &mut Rig) -> u16 {
    // Its metrics take the next port on every address, so no address of its own keeps other tests away.
    let is_free =
        |port: &u16| [*port, port + 1].iter().all(|port| std::net::TcpListener::bind(("0.0.0.0", *port)).is_ok());
    let port = std::iter::repeat_with(|| 2 * fastrand::u16(10_000..13_000)).find(is_free).unwrap();
    let server = rig.cluster.servers[0].address();
    let mut command = isolated(binary());
    command.args(["sidecar", "--small-buffers", &format!("--port={port}"), "--state-dir", &rig.name("state")]);
    command.args(["--service-account-dir", &rig.name("account"), "--export-dir", &rig.name("copy")]);
    command.env("KUBERNETES_SERVICE_HOST", server.ip().to_string());
    command.env("KUBERNETES_SERVICE_PORT", server.port().to_string());
    std::fs::create_dir(rig.path("copy")).unwrap();
    rig.proxy = Some(Process::spawn(command, &rig.path("log")));
    port
}

async fn post_start(rig: &Rig) {
    let arguments =
        ["sidecar", "--wait", "--service-account-dir", &rig.name("account"), "--export-dir", &rig.name("copy")];
    assert!(leasegate(&arguments).await.success);
}

#[tokio::test]
async fn the_copy_leads_to_the_sidecar_follows_the_token_and_is_no_easier_to_read() {
    let mut rig = Rig::new(2, &[]).await;
    rig.write("account/token", rig.cluster.token(OPERATOR));
    std::fs::set_permissions(rig.path("account/token"), PermissionsExt::from_mode(0o600)).unwrap();
    rig.write("account/ca.crt", rig.cluster.server_ca().pem().trim());
    rig.write("account/..data/hidden", "");
    let port = start_sidecar(&mut rig);
    post_start(&rig).await;
    assert_eq!(rig.path("copy/token").metadata().unwrap().mode() & 0o777, 0o600);
    assert!(rig.read("copy/ca.crt").starts_with(&rig.read("account/ca.crt")));

    let mut kubeconfig = KubeconfigBuilder::new(([127, 0, 0, 1], port).into(), rig.cluster.server_ca());
    kubeconfig.cluster["certificate-authority-data"] =
        base64::Engine::encode(&base64::prelude::BASE64_STANDARD, rig.read("copy/ca.crt")).into();
    rig.write("pod.conf", kubeconfig);
    let next = rig.cluster.token(OPERATOR);
    rig.write("account/token", &next);
    until("the token is copied", async || rig.read("copy/token") == next).await;
    let client = MockCaller::connect(&rig.path("pod.conf"), &Login::token(&next), Protocol::Http2).await.unwrap();
    rig.renew(&client).await;
    assert!(rig.ask(&["status"]).await.stdout.starts_with("protected"));
    rig.stop().await;
}

#[tokio::test]
async fn a_connection_past_the_sidecar_is_reported_and_its_own_are_not() {
    let mut rigs = [Rig::new(1, &[]).await, Rig::new(1, &[]).await];
    for rig in &mut rigs {
        rig.write("account/token", rig.cluster.token(OPERATOR));
        rig.write("account/ca.crt", rig.cluster.server_ca().pem());
        start_sidecar(rig);
        post_start(rig).await;
    }
    let [obeyed, bypassed] = &rigs;
    let _direct = MockCaller::connect(&bypassed.path("kubelet.conf"), &bypassed.login, Protocol::Http2).await.unwrap();
    bypassed.until_status("it notices", |status| status["bypassed"] == true).await;
    assert_mentions(&bypassed.ask(&["status"]).await.stdout, &["direct: ", "KUBERNETES_SERVICE_HOST"]);
    assert_eq!(obeyed.status().await["bypassed"], false);
}

#[tokio::test]
async fn one_that_cannot_serve_holds_up_no_pod_and_serves_once_it_can() {
    let mut rig = Rig::new(1, &[]).await;
    start_sidecar(&mut rig);
    post_start(&rig).await;
    rig.write("account/ca.crt", "damaged");
    rig.write("account/token", rig.cluster.token(OPERATOR));
    until("the token is copied all the same", async || rig.path("copy/token").exists()).await;
    rig.write("account/ca.crt", rig.cluster.server_ca().pem());
    until("it serves", async || rig.try_status().await.is_some()).await;
    rig.stop().await;
}
