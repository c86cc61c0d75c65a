//! Adds the sidecar to a pod. It works on plain JSON, so that fields of later Kubernetes versions are kept.

mod account;
mod json;
mod obstacle;
mod resources;

use serde_json::{Value, json};

pub use self::account::PodForm;
use self::account::{ACCOUNT_DIR, AccountMount};
use self::json::{containers, each, edit_list, field};
pub use self::obstacle::Obstacle;
pub use self::resources::NamespaceRules;

/// On a Namespace or a pod. The pod's wins.
pub const LABEL: &str = "leasegate/inject";
/// Lets the tools list the pods that have a sidecar.
pub const INJECTED_LABEL: &str = "leasegate/injected";
pub const CONTAINER: &str = "leasegate";
/// The metrics are on the next one. Both are below the ephemeral ports and the node ports.
pub const PORT: u16 = 27443;
/// Where the sidecar keeps the service account directory that the other containers see.
pub const EXPORT_DIR: &str = "/var/run/leasegate";

const ACCOUNT_VOLUME: &str = "leasegate-account";
const STATE_VOLUME: &str = "leasegate-state";
const HOST_VARIABLES: [&str; 2] = ["KUBERNETES_SERVICE_HOST", "KUBERNETES_PORT_443_TCP_ADDR"];
const PORT_VARIABLES: [&str; 3] =
    ["KUBERNETES_SERVICE_PORT", "KUBERNETES_SERVICE_PORT_HTTPS", "KUBERNETES_PORT_443_TCP_PORT"];
/// The cluster autoscaler removes no node whose pods have an `emptyDir` that this does not list.
const EVICTABLE_VOLUMES: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
const NONROOT: u32 = 65532;

#[derive(Clone, Debug)]
pub struct SidecarImage {
    pub name: String,
    /// A pod needs one of these to pull it, unless there are none.
    pub pull_secrets: Vec<String>,
}

pub fn is_injected(pod: &Value) -> bool {
    let is_sidecar = |container: &Value| container["name"] == CONTAINER && container["args"][0] == "sidecar";
    each(&pod["spec"]["initContainers"]).any(is_sidecar)
}

/// Why a stored pod could have no sidecar, whatever its image and its namespace.
pub fn obstacle(pod: &Value) -> Option<Obstacle> {
    examine(pod, PodForm::Admitted).err()
}

/// `pod` may be a pod's template too. One that has the sidecar, or has declined it, comes back as it is.
pub fn inject(pod: &Value, form: PodForm, image: &SidecarImage, rules: &NamespaceRules) -> Result<Value, Obstacle> {
    if is_injected(pod) || pod["metadata"]["labels"][LABEL] == "false" {
        return Ok(pod.clone());
    }
    let account = examine(pod, form)?;
    let can_pull = |secret: &Value| image.pull_secrets.iter().any(|name| secret["name"] == *name);
    if !image.pull_secrets.is_empty() && !each(&pod["spec"]["imagePullSecrets"]).any(can_pull) {
        return Err(Obstacle::NoPullSecret(image.pull_secrets.join(", ")));
    }
    let port = free_port(pod);
    let sidecar = sidecar(pod, image, &account, port, resources::choose(pod, rules)?);

    let mut pod = pod.clone();
    let spec = field(&mut pod, "spec");
    for list in ["initContainers", "containers"] {
        for container in spec.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
            if account.is_used_by(container) {
                redirect(container, port);
            }
        }
    }
    // As the first, it starts before every other container and stops after them.
    edit_list(spec, "initContainers", |containers| containers.insert(0, sidecar));
    edit_list(spec, "volumes", |volumes| {
        // In memory, as the token that it copies is.
        volumes.push(json!({"name": ACCOUNT_VOLUME, "emptyDir": {"medium": "Memory"}}));
        volumes.push(json!({"name": STATE_VOLUME, "emptyDir": {}}));
    });
    let metadata = field(&mut pod, "metadata");
    *field(field(metadata, "labels"), INJECTED_LABEL) = "true".into();
    let evictable = field(field(metadata, "annotations"), EVICTABLE_VOLUMES);
    let volumes: Vec<_> = evictable.as_str().into_iter().chain([ACCOUNT_VOLUME, STATE_VOLUME]).collect();
    *evictable = volumes.join(",").into();
    Ok(pod)
}

fn examine(pod: &Value, form: PodForm) -> Result<AccountMount, Obstacle> {
    let spec = &pod["spec"];
    let is_named = |name: &str| containers(pod).chain(each(&spec["volumes"])).any(|it| it["name"] == name);
    let is_set = |name: &str| containers(pod).flat_map(|it| each(&it["env"])).any(|variable| variable["name"] == name);
    if spec["hostNetwork"] == true {
        Err(Obstacle::HostNetwork)
    } else if !pod["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_null() {
        Err(Obstacle::Static)
    } else if spec["os"]["name"] == "windows" || spec["nodeSelector"]["kubernetes.io/os"] == "windows" {
        Err(Obstacle::Windows)
    } else if let Some(name) = HOST_VARIABLES.into_iter().chain(PORT_VARIABLES).find(|name| is_set(name)) {
        Err(Obstacle::OwnVariable(name))
    } else if let Some(name) = [CONTAINER, ACCOUNT_VOLUME, STATE_VOLUME].into_iter().find(|name| is_named(name)) {
        Err(Obstacle::NameTaken(name))
    } else {
        AccountMount::of(pod, form)
    }
}

fn free_port(pod: &Value) -> u16 {
    let is_taken = |port: u16| containers(pod).flat_map(|it| each(&it["ports"])).any(|it| it["containerPort"] == port);
    (PORT..u16::MAX).step_by(2).find(|port| !is_taken(*port) && !is_taken(port + 1)).unwrap_or(PORT)
}

/// It has no probe: a liveness probe would kill a starved sidecar, and a readiness probe would hold up the pod.
fn sidecar(pod: &Value, image: &SidecarImage, account: &AccountMount, port: u16, resources: Value) -> Value {
    let mut args = vec!["sidecar".to_owned(), format!("--port={port}")];
    args.extend(resources["limits"].get("memory").map(|_| "--small-buffers".into()));
    let own = [
        json!({"name": ACCOUNT_VOLUME, "mountPath": EXPORT_DIR}),
        json!({"name": STATE_VOLUME, "mountPath": "/var/lib"}),
    ];
    let mut sidecar = json!({
        "name": CONTAINER,
        "image": image.name,
        "imagePullPolicy": "IfNotPresent",
        "restartPolicy": "Always",
        "args": args,
        // The next container waits for this, which ends sooner than a probe's period would.
        "lifecycle": {"postStart": {"exec": {"command": ["/leasegate", "sidecar", "--wait"]}}},
        "resources": resources,
        "securityContext": security_context(pod),
        "volumeMounts": own.into_iter().chain(account.real_mount()).collect::<Vec<_>>(),
    });
    // One of these may hold the address at which this pod reaches the API.
    let users = containers(pod).filter(|container| account.is_used_by(container));
    let unprefixed = users.flat_map(|it| each(&it["envFrom"])).filter(|source| source["prefix"].is_null());
    for name in unprefixed.filter_map(|source| source["configMapRef"].get("name")) {
        let source = json!({"configMapRef": {"name": name, "optional": true}});
        edit_list(&mut sidecar, "envFrom", |sources| {
            sources.retain(|earlier| *earlier != source);
            sources.push(source);
        });
    }
    sidecar
}

/// It runs as the pod's user: an admission rule has allowed that one, and the token may be readable by no other.
fn security_context(pod: &Value) -> Value {
    let mut context = json!({
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": true,
    });
    let of_pod = &pod["spec"]["securityContext"];
    let of_first = &pod["spec"]["containers"][0]["securityContext"];
    let inherited = |key| of_first.get(key).or(of_pod.get(key)).filter(|value| !value.is_null()).cloned();
    let user = inherited("runAsUser").unwrap_or(NONROOT.into());
    context["runAsNonRoot"] = (user != 0).into();
    context["runAsUser"] = user;
    if let Some(group) = inherited("runAsGroup") {
        context["runAsGroup"] = group;
    }
    if of_pod["seccompProfile"].is_null() {
        context["seccompProfile"] = json!({"type": "RuntimeDefault"});
    }
    context
}

fn redirect(container: &mut Value, port: u16) {
    let hosts = HOST_VARIABLES.map(|name| json!({"name": name, "value": "127.0.0.1"}));
    let ports = PORT_VARIABLES.map(|name| json!({"name": name, "value": port.to_string()}));
    // A variable can refer only to those before it.
    edit_list(container, "env", |variables| drop(variables.splice(..0, hosts.into_iter().chain(ports))));
    edit_list(container, "volumeMounts", |mounts| {
        mounts.retain(|mount| !account::is_at_the_usual_path(mount));
        mounts.push(json!({"name": ACCOUNT_VOLUME, "mountPath": ACCOUNT_DIR, "readOnly": true}));
    });
}

#[cfg(test)]
mod tests;
