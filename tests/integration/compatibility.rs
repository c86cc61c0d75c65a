//! What version 0.1.0 (commit def6d19) stored still opens whole, and what it printed still has every field.

use std::path::{Path, PathBuf};

use crate::harness::*;

const STATE: [&str; 4] = ["backends.json", "drains.json", "serving.pem", "journal/client-00000001.jsonl"];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/def6d19").join(name)
}

fn text(name: &str) -> String {
    std::fs::read_to_string(fixture(name)).unwrap()
}

fn document(name: &str) -> Value {
    serde_json::from_str(&text(name)).unwrap()
}

/// Of a list, only the first items are compared.
fn assert_has_fields_of(new: &Value, old: &Value, path: &str) {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => old.iter().for_each(|(key, old)| {
            let new = new.get(key).unwrap_or_else(|| panic!("{path}.{key} is gone"));
            assert_has_fields_of(new, old, &format!("{path}.{key}"));
        }),
        (Value::Array(new), Value::Array(old)) => {
            new.first().zip(old.first()).into_iter().for_each(|(new, old)| assert_has_fields_of(new, old, path));
        }
        (Value::Null, _) | (_, Value::Null) => {}
        _ => assert_eq!(std::mem::discriminant(new), std::mem::discriminant(old), "{path} has another type"),
    }
}

#[tokio::test]
async fn an_old_journal_gives_the_same_report() {
    let rig = Rig::new(1, &[]).await;
    rig.write(&format!("state/{}", STATE[3]), text(STATE[3]));
    let new: Value = serde_json::from_str(&rig.ask(&["report", "--json"]).await.stdout).unwrap();
    let old = document("report.json");
    assert_has_fields_of(&new, &old, "report");
    assert!(old["renewals"].as_u64() > Some(0));
    assert_eq!(new["renewals"], old["renewals"]);
    assert_eq!(new["incidents"][0]["verdict"], old["incidents"][0]["verdict"]);
}

#[tokio::test]
async fn an_old_state_directory_and_config_file_serve_as_they_did() {
    let mut rig = Rig::new(1, &[]).await;
    STATE.iter().for_each(|name| rig.write(&format!("state/{name}"), text(name)));
    // So that the remembered servers do not depart, nor the drain end, however old the files are by now.
    rig.write("config.yaml", text("config.yaml").replace("discovery: true", "discovery: false"));
    rig.write("state/drains.json", text("drains.json").replace("\"ends\": \"2026", "\"ends\": \"2999"));
    rig.start().await;
    let client = rig.client().await;
    rig.renew(&client).await;
    Watch::open(&client).await.hears(&rig).await;

    let status = rig.status().await;
    assert_has_fields_of(&status, &document("status.json"), "status");
    assert_eq!(status["warnings"], json!([]));
    for remembered in document("backends.json")["backends"].as_array().unwrap() {
        assert!(status["backends"].as_array().unwrap().iter().any(|it| it["address"] == remembered["address"]));
    }
    let drained = document("drains.json")["drains"][0]["address"].clone();
    assert_mentions(&rig.ask(&["undrain", drained.as_str().unwrap()]).await.stdout, &["no longer drained"]);
    assert_eq!(rig.read("state/serving.pem"), text("serving.pem"));
    assert!(rig.journal_text("client").starts_with(&text(STATE[3])));
}
