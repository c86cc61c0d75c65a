//! What commits def6d19 and 0b6ff6a stored still opens whole, and what they printed still has every field. The files
//! are in `tests/fixtures`, and `src/compatibility.rs` checks those that the binary alone cannot.

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::harness::*;

const CLIENT_JOURNAL: &str = "journal/client-00000001.jsonl";

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn text(name: &str) -> String {
    std::fs::read_to_string(fixture(name)).unwrap()
}

fn document(name: &str) -> Value {
    serde_json::from_str(&text(name)).unwrap()
}

/// Copies files that `commit` wrote into the rig's state directory.
fn install(rig: &Rig, commit: &str, names: &[&str]) {
    for name in names {
        rig.write(&format!("state/{name}"), text(&format!("{commit}/{name}")));
    }
}

/// Of a list, only the first items are compared.
fn assert_has_fields_of(new: &Value, old: &Value, path: &str) {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            for (key, old) in old {
                let new = new.get(key).unwrap_or_else(|| panic!("{path}.{key} is gone"));
                assert_has_fields_of(new, old, &format!("{path}.{key}"));
            }
        }
        (Value::Array(new), Value::Array(old)) => {
            if let (Some(new), Some(old)) = (new.first(), old.first()) {
                assert_has_fields_of(new, old, path);
            }
        }
        (Value::Null, _) | (_, Value::Null) => {}
        _ => assert_eq!(std::mem::discriminant(new), std::mem::discriminant(old), "{path} has another type"),
    }
}

#[tokio::test]
async fn an_old_journal_gives_the_same_report() {
    let rig = Rig::new(1, &[]).await;
    install(&rig, "def6d19", &[CLIENT_JOURNAL]);
    let new: Value = serde_json::from_str(&rig.ask(&["report", "--json"]).await.stdout).unwrap();
    let old = document("def6d19/report.json");
    assert_has_fields_of(&new, &old, "report");
    assert!(old["renewals"].as_u64() > Some(0));
    assert_eq!(new["renewals"], old["renewals"]);
    assert_eq!(new["incidents"][0]["verdict"], old["incidents"][0]["verdict"]);
}

#[tokio::test]
async fn an_old_state_directory_and_config_file_serve_as_they_did() {
    let mut rig = Rig::new(1, &[]).await;
    install(&rig, "def6d19", &["backends.json", "drains.json", "serving.pem", CLIENT_JOURNAL]);
    // So that the remembered servers do not depart, nor the drain end, however old the files are by now.
    rig.write("config.yaml", text("def6d19/config.yaml").replace("discovery: true", "discovery: false"));
    rig.write("state/drains.json", text("def6d19/drains.json").replace("\"ends\": \"2026", "\"ends\": \"2999"));
    rig.start().await;
    let client = rig.client().await;
    rig.renew(&client).await;
    Watch::open(&client).await.hears(&rig).await;

    let status = rig.status().await;
    assert_has_fields_of(&status, &document("def6d19/status.json"), "status");
    assert_eq!(status["warnings"], json!([]));
    for remembered in document("def6d19/backends.json")["backends"].as_array().unwrap() {
        assert!(
            status["backends"].as_array().unwrap().iter().any(|backend| backend["address"] == remembered["address"])
        );
    }
    let drained = document("def6d19/drains.json")["drains"][0]["address"].clone();
    assert_mentions(&rig.ask(&["undrain", drained.as_str().unwrap()]).await.stdout, &["no longer drained"]);
    assert_eq!(rig.read("state/serving.pem"), text("def6d19/serving.pem"));
    assert!(rig.journal_text("client").starts_with(&text(&format!("def6d19/{CLIENT_JOURNAL}"))));
}

#[tokio::test]
async fn an_old_watchdogs_journal_gives_the_same_time_on_the_relay() {
    let rig = Rig::new(1, &[]).await;
    install(&rig, "0b6ff6a", &[CLIENT_JOURNAL, "journal/host-00000001.jsonl", "journal/strangers-00000001.jsonl"]);
    let new: Value = serde_json::from_str(&rig.ask(&["report", "--json"]).await.stdout).unwrap();
    let old = document("0b6ff6a/report.json");
    assert_has_fields_of(&new, &old, "report");
    assert_eq!(new["damaged_lines"], 0);
    assert_eq!(new["incidents"][0]["verdict"], "relayed");
    for key in ["renewals", "requests", "relayed_seconds"] {
        assert_eq!(new[key], old[key], "{key}");
    }
    for key in ["start", "end", "duration_seconds", "ongoing"] {
        assert_eq!(new["incidents"][0][key], old["incidents"][0][key], "{key}");
    }
}

#[tokio::test]
async fn the_coordinator_keeps_the_certificate_and_the_path_in_an_old_secret() {
    const SECRET: &str = "/api/v1/namespaces/kube-system/secrets/leasegate-coordinator";
    const REGISTRATION: &str =
        "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/leasegate-coordinator";
    let rig = Rig::new(1, &[]).await;
    rig.cluster.write_kubeconfig(&rig.path("admin.conf"), "admin").unwrap();
    let mut secret = document("0b6ff6a/cluster/coordinator-secret.json");
    let identity = BASE64_STANDARD.decode(secret["data"]["identity.json"].as_str().unwrap()).unwrap();
    // So that no renewal is due, however old the certificate is by now.
    let identity = String::from_utf8(identity).unwrap().replace("\"expires\":\"2027", "\"expires\":\"2999");
    secret["data"]["identity.json"] = BASE64_STANDARD.encode(&identity).into();
    let secret = rig.cluster.put(SECRET, secret);

    let mut command = isolated(binary());
    command.args(["coordinator", "--no-lookout", "--listen", "127.0.0.1:0", "--kubeconfig", &rig.name("admin.conf")]);
    let _coordinator = Process::spawn(command, &rig.path("log"));
    let registered = || rig.cluster.get(REGISTRATION).unwrap_or_default()["webhooks"][0]["clientConfig"].clone();
    until("the webhook is registered", async || registered().is_object()).await;

    let identity: Value = serde_json::from_str(&identity).unwrap();
    assert_eq!(registered()["service"]["path"], "/959b4a7adefacef17a1f4e31afbcd81d");
    assert_eq!(registered()["caBundle"], BASE64_STANDARD.encode(identity["certificates"][0]["ca"].as_str().unwrap()));
    assert_eq!(rig.cluster.get(SECRET), Some(secret));
}
