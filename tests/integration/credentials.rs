//! Every credential that kubelets really have works, and the rest is refused by name.

use std::os::unix::fs::PermissionsExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{KeyPair, RsaKeySize};

use crate::harness::keys::{ec_parameters, pkcs1, sec1, version_1};
use crate::harness::*;

/// Starts the proxy afresh, and asserts that it finds the servers and carries a renewal.
async fn assert_works(rig: &mut Rig, kubeconfig: impl ToString) {
    rig.write("kubelet.conf", kubeconfig);
    let _ = std::fs::remove_dir_all(rig.path("state"));
    let client = rig.start_and_settle().await;
    rig.renew(&client).await;
    assert_eq!(rig.user_of(&client).await.as_deref(), Some(NODE));
    rig.kill().await;
}

async fn assert_works_with(rig: &mut Rig, identity: Identity) {
    rig.login = Login::certificate(&identity);
    let kubeconfig = rig.kubeconfig().certificate(&identity);
    assert_works(rig, kubeconfig).await;
}

fn issue(rig: &Rig, key: &KeyPair) -> Identity {
    rig.cluster.client_ca().client_with(NODE, key, SystemTime::now() + ms(3_600_000)).unwrap()
}

fn written_user(rig: &Rig) -> Value {
    serde_saphyr::from_str::<Value>(&rig.read("state/kubeconfig")).unwrap()["users"][0]["user"].take()
}

/// A user whose exec plugin prints an `ExecCredential` with this status.
fn plugin(rig: &Rig, status: &Value) -> Value {
    let version = "client.authentication.k8s.io/v1";
    rig.write("credential.json", json!({"apiVersion": version, "kind": "ExecCredential", "status": status}));
    rig.write("plugin", "#!/bin/sh\ntest \"$1\" = get && test -n \"$KUBERNETES_EXEC_INFO\" && cat \"$FILE\"\n");
    std::fs::set_permissions(rig.path("plugin"), PermissionsExt::from_mode(0o700)).unwrap();
    let environment = json!([{"name": "FILE", "value": rig.name("credential.json")}]);
    json!({"exec": {"apiVersion": version, "command": "./plugin", "args": ["get"], "env": environment, "interactiveMode": "Never"}})
}

#[tokio::test]
async fn elliptic_keys_work_on_every_curve_as_pkcs8_and_sec1() {
    let mut rig = Rig::new(1, &[]).await;
    for curve in [&rcgen::PKCS_ECDSA_P256_SHA256, &rcgen::PKCS_ECDSA_P384_SHA384, &rcgen::PKCS_ECDSA_P521_SHA512] {
        let key = KeyPair::generate_for(curve).unwrap();
        for text in [key.serialize_pem(), sec1(&key), ec_parameters(&key) + &sec1(&key)] {
            let identity = Identity { key: text, ..issue(&rig, &key) };
            assert_works_with(&mut rig, identity).await;
        }
    }
}

#[tokio::test]
async fn rsa_keys_work_up_to_4096_bits_as_pkcs8_and_pkcs1() {
    let mut rig = Rig::new(1, &[]).await;
    let key = KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, RsaKeySize::_4096).unwrap();
    for text in [key.serialize_pem(), pkcs1(&key)] {
        let identity = Identity { key: text, ..issue(&rig, &key) };
        assert_works_with(&mut rig, identity).await;
    }
}

#[tokio::test]
async fn an_x509_v1_certificate_works_as_on_microk8s() {
    let mut rig = Rig::new(1, &[]).await;
    let key = KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, RsaKeySize::_2048).unwrap();
    let chain = version_1(&issue(&rig, &key).chain, rig.cluster.client_ca());
    assert_works_with(&mut rig, Identity { chain, key: pkcs1(&key) }).await;
}

#[tokio::test]
async fn chains_and_bundles_work() {
    let mut rig = Rig::new(1, &[]).await;
    let serving = rig.cluster.server_ca().intermediate("servers").unwrap().serving(&["127.0.0.11"]).unwrap();
    rig.cluster.servers[0].present(&serving, true).unwrap();
    let identity = rig.cluster.client_ca().intermediate("nodes").unwrap().client(NODE).unwrap();
    rig.login = Login::certificate(&identity);
    let mut kubeconfig = rig.kubeconfig().certificate(&identity);
    let bundle = format!("# retired\n{}\n{}", Authority::new("retired").unwrap().pem(), rig.cluster.server_ca().pem());
    kubeconfig.cluster["certificate-authority-data"] = BASE64_STANDARD.encode(bundle).into();
    assert_works(&mut rig, kubeconfig).await;
}

#[tokio::test]
async fn paths_work_relative_absolute_and_combined_and_still_resolve_in_the_written_kubeconfig() {
    let mut rig = Rig::new(1, &[]).await;
    rig.write("tls/ca.crt", rig.cluster.server_ca().pem().replace('\n', "\r\n"));
    rig.write("tls/client.crt", &rig.identity.chain);
    rig.write("tls/client.key", &rig.identity.key);
    rig.write("tls/both.pem", format!("{}{}", rig.identity.key, rig.identity.chain));
    let both = rig.name("tls/both.pem");
    for (certificate, key) in [("tls/client.crt", "./tls/../tls/client.key"), (&both, &both)] {
        let mut kubeconfig = rig.kubeconfig().user(json!({"client-certificate": certificate, "client-key": key}));
        kubeconfig.cluster = json!({"server": kubeconfig.cluster["server"], "certificate-authority": "tls/ca.crt"});
        assert_works(&mut rig, kubeconfig).await;
        let key = rig.path("state").join(written_user(&rig)["client-key"].as_str().unwrap());
        assert!(std::fs::read_to_string(key).unwrap().contains(&rig.identity.key));
    }
}

#[tokio::test]
async fn tokens_work_inline_from_a_file_and_from_a_plugin() {
    let mut rig = Rig::new(2, &[]).await;
    let token = rig.cluster.token(NODE);
    rig.login = Login::token(&token);
    rig.write("token", format!("{token}\n"));
    for user in [json!({"token": token}), json!({"tokenFile": "token"}), plugin(&rig, &json!({"token": token}))] {
        let kubeconfig = rig.kubeconfig().user(user.clone());
        assert_works(&mut rig, kubeconfig).await;
        let keys = |user: &Value| user.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
        assert_eq!(keys(&written_user(&rig)), keys(&user));
    }
}

#[tokio::test]
async fn a_plugins_token_is_fetched_again_when_it_expires() {
    let mut rig = Rig::new(1, &[]).await;
    let first = rig.cluster.token(NODE);
    let second = rig.cluster.token(NODE);
    let user = plugin(&rig, &json!({"token": first, "expirationTimestamp": jiff::Timestamp::now() + ms(2000)}));
    rig.write("kubelet.conf", rig.kubeconfig().user(user));
    rig.start().await;
    rig.settle().await;
    let mut credential: Value = serde_json::from_str(&rig.read("credential.json")).unwrap();
    credential["status"] = json!({"token": second});
    rig.write("credential.json", credential);
    let bearer = format!("Bearer {second}");
    until("the proxy uses it", async || {
        !rig.cluster.seen(|request| request.headers["authorization"] == bearer).is_empty()
    })
    .await;
}

#[tokio::test]
async fn the_current_of_several_contexts_is_used_however_the_file_was_saved() {
    let mut rig = Rig::new(1, &[]).await;
    let KubeconfigBuilder { cluster, user } = rig.kubeconfig();
    let unused = rig.cluster.servers[0].address();
    let document = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "b", "extensions": [{"name": "x"}], "unknown": 1,
        "clusters": [{"name": "a", "cluster": {"server": format!("http://{unused}"), "insecure-skip-tls-verify": true}}, {"name": "b", "cluster": cluster}],
        "users": [{"name": "a", "user": {"auth-provider": {"name": "gcp"}}}, {"name": "b", "user": user}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}, {"name": "b", "context": {"cluster": "b", "user": "b"}}],
    });
    let yaml = serde_saphyr::to_string(&document).unwrap();
    for text in [document.to_string(), format!("\u{feff}{}", yaml.replace('\n', "\r\n"))] {
        assert_works(&mut rig, text).await;
    }
}

#[tokio::test]
async fn a_server_with_a_trailing_slash_or_a_path_prefix_works() {
    let mut rig = Rig::new(1, &[]).await;
    for path in ["/", "/k8s/clusters/c-1", "/k8s/clusters/c-1/"] {
        rig.cluster.serve_under(path.trim_end_matches('/'));
        let mut kubeconfig = rig.kubeconfig();
        kubeconfig.cluster["server"] = format!("https://{}{path}", rig.cluster.servers[0].address()).into();
        rig.write("kubelet.conf", kubeconfig);
        rig.start().await;
        rig.until_status("its own requests work", |status| status["backends"][0]["version"].is_string()).await;
        rig.renew(&rig.client().await).await;
        rig.stop().await;
    }
    assert_eq!(rig.records("lease").len(), 3);
}

#[tokio::test]
async fn a_server_with_no_port_is_at_443() {
    let mut rig = Rig::new(1, &[]).await;
    let ip = free_address().ip();
    let Ok(server) = rig.cluster.add_at((ip, 443).into()) else {
        return eprintln!("skipped: this user may not listen on port 443");
    };
    rig.cluster.advertise(&rig.cluster.addresses());
    let mut kubeconfig = rig.kubeconfig();
    kubeconfig.cluster["server"] = format!("https://{ip}").into();
    assert_works(&mut rig, kubeconfig).await;
    assert!(server.accepted() > 0);
}

#[tokio::test]
async fn tls_server_name_is_what_every_server_must_prove() {
    let mut rig = Rig::new(2, &[]).await;
    let serving = rig.cluster.server_ca().serving(&["api.cluster.test"]).unwrap();
    for server in &rig.cluster.servers {
        server.present(&serving, true).unwrap();
    }
    let mut kubeconfig = rig.kubeconfig();
    kubeconfig.cluster["tls-server-name"] = "api.cluster.test".into();
    assert_works(&mut rig, kubeconfig).await;
}

#[tokio::test]
async fn a_stray_https_proxy_diverts_nothing() {
    let mut rig = Rig::new(2, &[]).await;
    let http_proxy = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    http_proxy.set_nonblocking(true).unwrap();
    let url = format!("http://{}", http_proxy.local_addr().unwrap());
    rig.environment = ["HTTPS_PROXY", "https_proxy", "ALL_PROXY"].map(|name| (name, url.clone())).into();
    let kubeconfig = rig.kubeconfig();
    assert_works(&mut rig, kubeconfig).await;
    assert!(http_proxy.accept().is_err());
}

#[tokio::test]
async fn what_cannot_work_is_refused_by_name() {
    let rig = Rig::new(1, &[]).await;
    let address = rig.cluster.servers[0].address();
    let with = |key: &str, value: Value| {
        let mut kubeconfig = rig.kubeconfig();
        kubeconfig.cluster[key] = value;
        kubeconfig.to_string()
    };
    let certificate = json!({"clientCertificateData": rig.identity.chain, "clientKeyData": rig.identity.key});
    let cases = [
        (with("proxy-url", json!(format!("http://{address}"))), &["proxy-url"][..]),
        (with("insecure-skip-tls-verify", json!(true)), &["insecure-skip-tls-verify"]),
        (with("server", json!(format!("http://{address}"))), &["https"]),
        (with("certificate-authority-data", json!("!")), &["certificate-authority-data"]),
        (rig.kubeconfig().user(json!({"auth-provider": {"name": "gcp"}})).to_string(), &["auth-provider"]),
        (rig.kubeconfig().to_string().replace("current-context: default-context", "current-context: gone"), &["gone"]),
        (String::new(), &[]),
    ];
    for (kubeconfig, names) in cases {
        rig.write("kubelet.conf", kubeconfig);
        assert_mentions(&rig.refusal().await, &[names, &["kubelet.conf"]].concat());
    }
    rig.write("kubelet.conf", rig.kubeconfig().user(plugin(&rig, &certificate)));
    assert_mentions(&rig.refusal().await, &["exec", "plugin", "client certificate"]);
    std::fs::remove_file(rig.path("kubelet.conf")).unwrap();
    assert_mentions(&rig.refusal().await, &[&rig.name("kubelet.conf")]);
    assert_eq!(rig.cluster.servers[0].accepted(), 0);
}
