//! The objects that all servers share, and the paths that name them.

use std::collections::{BTreeMap, HashMap, VecDeque};

use http::Method;
use serde_json::{Value, json};

const HISTORY: usize = 4096;

#[derive(Clone, Default)]
pub struct MockStore {
    pub revision: u64,
    pub objects: BTreeMap<String, Value>,
    history: VecDeque<StoreChange>,
}

#[derive(Clone)]
struct StoreChange {
    revision: u64,
    path: String,
    kind: &'static str,
    object: Value,
}

/// What a request's path and query ask for.
#[derive(Clone)]
pub struct MockTarget {
    /// `v1`, or `GROUP/VERSION`.
    pub api: String,
    pub namespace: Option<String>,
    pub resource: String,
    pub name: Option<String>,
    pub subresource: Option<String>,
    /// The name in a `metadata.name` field selector.
    pub selected: Option<String>,
    pub query: HashMap<String, String>,
}

/// A status code, its reason and a message.
pub type StoreError = (u16, &'static str, String);

impl MockStore {
    /// Applies a request's write. `path` names the object, for a POST too.
    pub fn write(
        &mut self,
        method: &Method,
        path: &str,
        mut object: Value,
        dry_run: bool,
    ) -> Result<Value, StoreError> {
        let version = |object: &Value| object["metadata"]["resourceVersion"].as_str().unwrap_or_default().to_owned();
        let is_lease = path.contains("/leases/");
        match (method.as_str(), self.objects.get(path)) {
            ("POST", Some(_)) => return Err((409, "AlreadyExists", format!("{path} already exists"))),
            ("POST", None) => {}
            ("PUT", None) if is_lease => {}
            (_, None) => return Err((404, "NotFound", format!("{path} not found"))),
            ("PUT", Some(_)) if is_lease && version(&object).is_empty() => {
                return Err((422, "Invalid", "metadata.resourceVersion: must be specified for an update".into()));
            }
            (_, Some(stored)) if !version(&object).is_empty() && version(&object) != version(stored) => {
                return Err((409, "Conflict", "the object has been modified; please apply your changes again".into()));
            }
            ("PUT", Some(_)) => {}
            (_, Some(stored)) => object = merge(stored.clone(), object),
        }
        if dry_run {
            Ok(object)
        } else if method == Method::DELETE {
            self.delete(path);
            Ok(object)
        } else {
            Ok(self.put(path, object))
        }
    }

    pub fn put(&mut self, path: &str, mut object: Value) -> Value {
        let mut metadata = json!({"resourceVersion": (self.revision + 1).to_string()});
        if let Some(target) = MockTarget::parse(path, "") {
            metadata = merge(metadata, json!({"name": target.name, "namespace": target.namespace}));
        }
        object = merge(object, json!({"metadata": metadata}));
        let kind = if self.objects.insert(path.to_owned(), object.clone()).is_some() { "MODIFIED" } else { "ADDED" };
        self.record(path, kind, object.clone());
        object
    }

    pub fn delete(&mut self, path: &str) {
        if let Some(object) = self.objects.remove(path) {
            let version = json!({"metadata": {"resourceVersion": (self.revision + 1).to_string()}});
            self.record(path, "DELETED", merge(object, version));
        }
    }

    pub fn list(&self, target: &MockTarget) -> Vec<Value> {
        self.objects.iter().filter(|(path, _)| target.covers(path)).map(|(_, object)| object.clone()).collect()
    }

    /// The watch events after `revision`, or `None` if some have been forgotten.
    pub fn events(&self, target: &MockTarget, revision: u64) -> Option<Vec<Value>> {
        if self.history.front().is_some_and(|oldest| oldest.revision > revision.saturating_add(1)) {
            return None;
        }
        let later = self.history.range(self.history.partition_point(|change| change.revision <= revision)..);
        let later = later.filter(|change| target.covers(&change.path));
        Some(later.map(|change| json!({"type": change.kind, "object": change.object})).collect())
    }

    fn record(&mut self, path: &str, kind: &'static str, object: Value) {
        self.revision += 1;
        if self.history.len() == HISTORY {
            self.history.pop_front();
        }
        self.history.push_back(StoreChange { revision: self.revision, path: path.to_owned(), kind, object });
    }
}

impl MockTarget {
    pub fn parse(path: &str, query: &str) -> Option<Self> {
        let parts: Vec<_> = path.split('/').filter(|part| !part.is_empty()).collect();
        let (api, rest) = match parts.as_slice() {
            ["api", version, rest @ ..] => ((*version).to_owned(), rest),
            ["apis", group, version, rest @ ..] => (format!("{group}/{version}"), rest),
            _ => return None,
        };
        let (namespace, rest) = match rest {
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (Some((*namespace).to_owned()), rest),
            _ => (None, rest),
        };
        let query: HashMap<_, _> = form_urlencoded::parse(query.as_bytes()).into_owned().collect();
        let selected = query.get("fieldSelector").and_then(|field| field.strip_prefix("metadata.name="));
        let part = |index: usize| rest.get(index).map(|part| (*part).to_owned());
        let selected = selected.map(str::to_owned);
        Some(Self { api, namespace, resource: part(0)?, name: part(1), subresource: part(2), selected, query })
    }

    /// The path of the object called `name` in this collection.
    pub fn path(&self, name: &str) -> String {
        let root = if self.api.contains('/') { "apis" } else { "api" };
        let namespace = self.namespace.as_ref().map(|name| format!("/namespaces/{name}")).unwrap_or_default();
        format!("/{root}/{}{namespace}/{}/{name}", self.api, self.resource)
    }

    pub fn is_watch(&self) -> bool {
        self.name.is_none() && self.query.get("watch").is_some_and(|value| value != "false" && value != "0")
    }

    pub fn resource_version(&self) -> Option<u64> {
        self.query.get("resourceVersion")?.parse().ok()
    }

    fn covers(&self, path: &str) -> bool {
        Self::parse(path, "").is_some_and(|object| {
            object.resource == self.resource
                && (self.namespace.is_none() || self.namespace == object.namespace)
                && (self.selected.is_none() || self.selected == object.name)
        })
    }
}

/// A JSON merge patch.
fn merge(base: Value, patch: Value) -> Value {
    match (base, patch) {
        (Value::Object(mut base), Value::Object(patch)) => {
            for (key, value) in patch {
                let old = base.remove(&key).unwrap_or_default();
                if !value.is_null() {
                    base.insert(key, merge(old, value));
                }
            }
            Value::Object(base)
        }
        (_, patch) => patch,
    }
}
