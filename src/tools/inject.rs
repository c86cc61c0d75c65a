//! `leasegate inject`: adds the sidecar to the pod templates in a file of manifests.

use anyhow::{Context, Result, anyhow};
use serde_json::Value;

use crate::policy::injection::{self, NamespaceRules, PodForm, SidecarImage};

/// Where a kind has its pod. Custom kinds are left alone, since their templates may not take every field.
const TEMPLATES: [(&str, &str, &str); 9] = [
    ("v1", "Pod", ""),
    ("v1", "PodTemplate", "/template"),
    ("v1", "ReplicationController", "/spec/template"),
    ("apps/v1", "DaemonSet", "/spec/template"),
    ("apps/v1", "Deployment", "/spec/template"),
    ("apps/v1", "ReplicaSet", "/spec/template"),
    ("apps/v1", "StatefulSet", "/spec/template"),
    ("batch/v1", "Job", "/spec/template"),
    ("batch/v1", "CronJob", "/spec/jobTemplate/spec/template"),
];

#[derive(Default)]
pub struct InjectedFile {
    pub text: String,
    /// How many pods and templates it holds.
    pub pods: usize,
    pub warnings: Vec<String>,
}

/// A document that needs no change keeps its text, comments included.
pub fn inject_all(text: &str, image: &SidecarImage) -> Result<InjectedFile> {
    let mut file = InjectedFile::default();
    let mut written = Vec::new();
    for (number, document) in documents(text.trim_start_matches('\u{feff}')).into_iter().enumerate() {
        let before = parse(document).with_context(|| format!("cannot read document {}", number + 1))?;
        let mut after = before.clone();
        for object in &mut after {
            inject_object(object, image, &mut file);
        }
        if after == before && after.len() <= 1 {
            let own = document.strip_prefix("---").filter(|rest| rest.starts_with(['\r', '\n']));
            written.push(own.map_or(document, |rest| rest.trim_start_matches(['\r', '\n'])).to_owned());
            continue;
        }
        // kubectl reads YAML 1.1, in which many more words need quotes than in 1.2.
        let options = || serde_saphyr::ser_options! { quote_all: true };
        for object in &after {
            written.push(serde_saphyr::to_string_with_options(object, options())?);
        }
    }
    for document in written.iter().filter(|document| !document.trim().is_empty()) {
        let needs_marker = !file.text.is_empty() && !document.starts_with("---");
        let end = if document.ends_with('\n') { "" } else { "\n" };
        file.text.extend([if needs_marker { "---\n" } else { "" }, document, end]);
    }
    Ok(file)
}

/// Splits as kubectl does, at each line that begins with `---`.
fn documents(text: &str) -> Vec<&str> {
    let starts = text.match_indices("\n---").map(|(at, _)| at + 1);
    let bounds: Vec<_> = [0].into_iter().chain(starts).chain([text.len()]).collect();
    bounds.windows(2).map(|pair| &text[pair[0]..pair[1]]).collect()
}

/// JSON may hold several objects with nothing between them.
fn parse(document: &str) -> Result<Vec<Value>> {
    if let Ok(objects) = serde_json::Deserializer::from_str(document).into_iter().collect() {
        return Ok(objects);
    }
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
    };
    // The parser's own message quotes the file, which may hold a Secret.
    serde_saphyr::from_str_with_options(document, options).map(|object| vec![object]).map_err(|error| {
        let place = error.location().map(|at| format!(" at its line {}, column {}", at.line(), at.column()));
        anyhow!("it is not valid YAML or JSON{}; check the indentation and the colons", place.unwrap_or_default())
    })
}

fn inject_object(object: &mut Value, image: &SidecarImage, file: &mut InjectedFile) {
    let kind = object["kind"].as_str().unwrap_or_default().to_owned();
    if kind.ends_with("List") {
        for item in object.get_mut("items").and_then(Value::as_array_mut).into_iter().flatten() {
            inject_object(item, image, file);
        }
    }
    let name = format!("{kind} {}", object["metadata"]["name"].as_str().unwrap_or("with no name"));
    let place = TEMPLATES.iter().find(|(version, known, _)| object["apiVersion"] == *version && kind == *known);
    let pod = place.and_then(|(_, _, pointer)| object.pointer_mut(pointer));
    let Some(pod) = pod.filter(|pod| pod["spec"]["containers"][0].is_object()) else { return };
    file.pods += 1;
    match injection::inject(pod, PodForm::Manifest, image, &NamespaceRules::default()) {
        Ok(injected) => *pod = injected,
        Err(why) => file.warnings.push(format!("{name} gets no sidecar: {why}")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const MAP: &str = "# why\nkind: ConfigMap\ndata: {a: b}\n";
    const JOB: &str =
        "apiVersion: batch/v1\nkind: CronJob\nspec:\n  jobTemplate:\n    spec:\n      template:\n        spec:
          hostPID: no
          volumes: [{name: a, secret: {defaultMode: 0440}}]
          containers: [{name: a, args: ['on', '0o7', '1_000', '12:30', '2026-01-01', \"a\\nb\"]}]\n";

    fn run(text: &str) -> Result<InjectedFile> {
        inject_all(text, &SidecarImage { name: "leasegate:1".into(), pull_secrets: Vec::new() })
    }

    #[test]
    fn a_file_is_injected_however_it_was_saved_and_only_once() {
        let clean = format!("{MAP}---\n{JOB}");
        let json = json!({"kind": "List", "items": parse(JOB).unwrap()}).to_string();
        for text in [clean.clone(), format!("\u{feff}---\n{clean}---\n").replace('\n', "\r\n"), json.repeat(2)] {
            let file = run(&text).unwrap();
            assert_eq!(file.text.contains("# why"), text.contains("# why"));
            let last = parse(documents(&file.text).pop().unwrap()).unwrap().remove(0);
            let pod = last.pointer("/items/0").unwrap_or(&last).pointer(TEMPLATES[8].2).unwrap();
            assert!(injection::is_injected(pod) && pod["spec"]["hostPID"] == false, "{}", file.text);
            assert_eq!(pod["spec"]["volumes"][0]["secret"]["defaultMode"], 0o440);
            assert_eq!(
                pod["spec"]["containers"][0]["args"],
                json!(["on", "0o7", "1_000", "12:30", "2026-01-01", "a\nb"])
            );
            assert_eq!(run(&file.text).unwrap().text, file.text);
        }
    }

    #[test]
    fn a_pod_that_is_left_alone_is_named_and_a_bad_document_is_not_quoted() {
        let text = JOB.replace("hostPID: no", "hostNetwork: true");
        let file = run(&text).unwrap();
        assert!(file.text == text && file.warnings[0].contains("host's network"), "{:?}", file.warnings);
        let error = format!("{:#}", run(&format!("{MAP}---\nkey: hunter2: x\n")).err().unwrap());
        assert!(error.contains("document 2") && !error.contains("hunter2"), "{error}");
    }
}
