//! The text of the pod and the units. `deploy/node` holds what they come to on a kubeadm worker.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use super::client::Client;
use super::mounts::Mount;
use super::setup::Setup;
use super::state::{KUBECONFIG, SERVING};
use super::watchdog::FELL_BACK;

const HEADER: &str = "# Written by `leasegate install`, which overwrites it. `leasegate uninstall` removes it.";

/// `inputs` stands for the files that a running pod would not see change.
pub fn pod(setup: &Setup, image: &str, inputs: &str, mounts: &[Mount]) -> String {
    let (name, client) = (setup.client.proxy_name(), setup.client);
    // The kubelet expands $(NAME) in arguments.
    let arguments = run_arguments(setup).into_iter().map(|argument| yaml(&argument.replace('$', "$$")));
    let arguments: String = arguments.map(|argument| format!("        - {argument}\n")).collect();
    let probe = reachable(setup.metrics_listen);
    let (probe_host, probe_port) = (yaml(&probe.ip().to_string()), probe.port());

    let (mut volume_mounts, mut volumes) = (String::new(), String::new());
    let mut add = |name: &str, path: &Path, kind: &str, read_only: bool| {
        let path = yaml(&path.to_string_lossy());
        volume_mounts += &format!("        - {{name: {name}, mountPath: {path}, readOnly: {read_only}}}\n");
        volumes += &format!("    - {{name: {name}, hostPath: {{path: {path}, type: {kind}}}}}\n");
    };
    add("state", &setup.state_dir, "Directory", false);
    add("kubeconfig", &setup.state_dir.join(KUBECONFIG), "File", true);
    add("serving", &setup.state_dir.join(SERVING), "File", true);
    for (index, mount) in mounts.iter().enumerate() {
        add(&format!("input-{index}"), &mount.path, if mount.is_dir { "DirectoryOrCreate" } else { "File" }, true);
    }

    format!(
        r#"{HEADER}
apiVersion: v1
kind: Pod
metadata:
  name: {name}
  namespace: kube-system
  labels:
    app.kubernetes.io/name: leasegate
    app.kubernetes.io/component: {client}
  annotations:
    leasegate/inputs: "{inputs}"
spec:
  hostNetwork: true
  dnsPolicy: Default
  enableServiceLinks: false
  priorityClassName: system-node-critical
  # The kubelet needs the number too: it cannot look up the class before the proxy is up.
  priority: 2000001000
  terminationGracePeriodSeconds: 12
  containers:
    - name: leasegate
      image: {image}
      imagePullPolicy: Never
      args:
{arguments}      # No limits: a throttled or killed proxy delays renewals.
      resources:
        requests: {{cpu: 25m, memory: 32Mi}}
      # A request through the proxy's own listener. It asks no API server, so an outage restarts nothing.
      livenessProbe:
        httpGet: {{host: {probe_host}, port: {probe_port}, path: /livez}}
        periodSeconds: 3
        timeoutSeconds: 3
        failureThreshold: 3
        # Soon enough to come before the watchdog's fall-back.
        terminationGracePeriodSeconds: 1
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext:
        # Only root may read the client's key.
        runAsUser: 0
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {{drop: [ALL]}}
        seccompProfile: {{type: RuntimeDefault}}
      volumeMounts:
{volume_mounts}  volumes:
{volumes}"#
    )
}

pub fn proxy_unit(setup: &Setup) -> String {
    let (client, binary, dir) = (setup.client, setup.client.binary(), setup.state_dir.display());
    let arguments: Vec<_> = run_arguments(setup).iter().map(|argument| unit_word(argument)).collect();
    format!(
        "{HEADER}
[Unit]
Description=leasegate proxy for the {client}
After=network.target
StartLimitIntervalSec=0

[Service]
ExecStart={binary} {arguments}
Restart=always
RestartSec=1
KillMode=mixed
TimeoutStopSec=12
OOMScoreAdjust=-999
User=root
CapabilityBoundingSet=
NoNewPrivileges=yes
PrivateTmp=yes
ProtectSystem=strict
ReadWritePaths={dir}
ReadOnlyPaths={dir}/{KUBECONFIG} {dir}/{SERVING}
",
        binary = binary.display(),
        arguments = arguments.join(" "),
    )
}

pub fn watchdog_unit(client: Client) -> String {
    format!(
        "{HEADER}
[Unit]
Description=leasegate watchdog for the {client}
StartLimitIntervalSec=0

[Service]
ExecStart={binary} watchdog --for={client}
Restart=always
RestartSec=2
# After a fall-back it stays failed, for `systemctl --failed` and monitoring to see.
RestartPreventExitStatus={FELL_BACK}
OOMScoreAdjust=-999
",
        binary = client.binary().display(),
    )
}

/// The kubelet pulls the other units in, so none of them needs enabling.
pub fn drop_in(setup: &Setup) -> String {
    let client = setup.client;
    let mut text = format!("{HEADER}\n[Unit]\nWants={}\n", client.watchdog_unit());
    if !setup.is_pod() {
        text += &format!("Wants={0}\nAfter={0}\n", client.proxy_unit());
    }
    if client == Client::Kubelet {
        text += &format!(
            "
[Service]
# The file adds the proxy's --kubeconfig. If anything here fails there is no file, and the kubelet starts direct.
ExecStartPre=-/bin/rm -f {file}
ExecStartPre=-{binary} watchdog --choose
EnvironmentFile=-{file}
",
            file = client.environment_file().display(),
            binary = client.binary().display(),
        );
    }
    text
}

pub fn environment(variable: &str, value: &str) -> String {
    format!("{variable}=\"{}\"\n", escape(value, "\\\"$`"))
}

fn run_arguments(setup: &Setup) -> Vec<String> {
    let paths = [
        ("kubeconfig", Some(&setup.kubeconfig)),
        ("state-dir", Some(&setup.state_dir)),
        ("cert-dir", setup.cert_dir.as_ref()),
        ("config", setup.config.as_ref()),
    ];
    let mut arguments = vec!["run".to_string()];
    arguments.extend(paths.iter().filter_map(|(flag, path)| Some(format!("--{flag}={}", (*path)?.display()))));
    arguments.push(format!("--listen={}", setup.listen));
    arguments.push(format!("--metrics-listen={}", setup.metrics_listen));
    arguments.extend(setup.client_version.iter().map(|version| format!("--client-version={version}")));
    arguments.extend(setup.backends.iter().map(|backend| format!("--backend={backend}")));
    arguments
}

/// Where to dial a listener that may be bound to every address.
fn reachable(listen: SocketAddr) -> SocketAddr {
    match listen {
        SocketAddr::V4(v4) if v4.ip().is_unspecified() => (Ipv4Addr::LOCALHOST, v4.port()).into(),
        SocketAddr::V6(v6) if v6.ip().is_unspecified() => (Ipv6Addr::LOCALHOST, v6.port()).into(),
        _ => listen,
    }
}

/// A JSON string is a YAML string too.
fn yaml(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn unit_word(text: &str) -> String {
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "-_=/.:".contains(c)) {
        return text.into();
    }
    format!("\"{}\"", escape(text, "\\\"").replace('%', "%%").replace('$', "$$"))
}

fn escape(text: &str, special: &str) -> String {
    text.chars().flat_map(|c| special.contains(c).then_some('\\').into_iter().chain([c])).collect()
}
