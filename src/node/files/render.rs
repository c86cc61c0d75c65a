//! The text of the pod and the units. `deploy/node` holds the result for a kubeadm worker.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use super::mounts::Mount;
use super::state::{KUBECONFIG, SERVING};
use crate::node::client::{Client, EXIT_NO_SETUP, RUN_DIR};
use crate::node::setup::{ResourceRequests, Setup};

const HEADER: &str = "# Written by `leasegate install`, which overwrites it. `leasegate uninstall` removes it.";

/// The labels and annotations that no value of the chart's may replace.
const OWN_KEYS: [&str; 3] = ["app.kubernetes.io/name", "app.kubernetes.io/component", "leasegate/inputs"];

/// Denies what neither the proxy's unit nor the watchdog's needs.
const CONFINEMENT: &str = "\
User=root
UMask=0077
NoNewPrivileges=yes
LockPersonality=yes
PrivateDevices=yes
PrivateTmp=yes
ProtectClock=yes
ProtectHome=read-only
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
ProtectSystem=strict
RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
SystemCallErrorNumber=EPERM
SystemCallFilter=@system-service
SystemCallFilter=~@privileged @resources
";

/// `inputs` is a hash of the files that a running pod would not see change, so that a change replaces the pod.
pub fn pod(setup: &Setup, image: &str, inputs: &str, mounts: &[Mount]) -> String {
    let name = setup.client.proxy_name();
    let client = setup.client;
    // The kubelet expands $(NAME) in arguments.
    let arguments = run_arguments(setup).into_iter().map(|argument| yaml(&argument.replace('$', "$$")));
    let arguments: String = arguments.map(|argument| format!("        - {argument}\n")).collect();
    let probe = reachable(setup.metrics_listen);
    let probe_host = yaml(&probe.ip().to_string());
    let probe_port = probe.port();

    let requests = requests(setup.requests);
    let [labels, annotations] = [&setup.options.labels, &setup.options.annotations].map(|pairs| {
        let added = pairs.iter().filter(|(key, _)| !OWN_KEYS.contains(&key.as_str()));
        added.map(|(key, value)| format!("    {}: {}\n", yaml(key), yaml(value))).collect::<String>()
    });

    let mut volume_mounts = String::new();
    let mut volumes = String::new();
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
{labels}  annotations:
    leasegate/inputs: "{inputs}"
{annotations}spec:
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
        requests: {{{requests}}}
      # A request through the proxy's own listener. It asks no API server, so an outage restarts nothing. The watchdog
      # ends a hang within seconds, so this is only for when that is gone, and waits out a busy node.
      livenessProbe:
        httpGet: {{host: {probe_host}, port: {probe_port}, path: /livez}}
        periodSeconds: 30
        timeoutSeconds: 20
        failureThreshold: 3
        # One that hangs has nothing to finish.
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

fn requests(ResourceRequests { millicores, mebibytes }: ResourceRequests) -> String {
    let cpu = (millicores > 0).then(|| format!("cpu: {millicores}m"));
    let memory = (mebibytes > 0).then(|| format!("memory: {mebibytes}Mi"));
    cpu.into_iter().chain(memory).collect::<Vec<_>>().join(", ")
}

/// An exec plugin runs inside the unit, and may be written in a language that compiles as it goes.
fn confinement(runs_plugin: bool) -> String {
    format!("{CONFINEMENT}MemoryDenyWriteExecute={}", if runs_plugin { "no" } else { "yes" })
}

pub fn proxy_unit(setup: &Setup, runs_plugin: bool) -> String {
    let client = setup.client;
    let binary = setup.binary();
    let dir = setup.state_dir.display();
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
{confinement}
CapabilityBoundingSet=
ProtectControlGroups=yes
ProtectProc=invisible
ReadWritePaths={dir}
ReadOnlyPaths={dir}/{KUBECONFIG} {dir}/{SERVING}
",
        binary = binary.display(),
        arguments = arguments.join(" "),
        confinement = confinement(runs_plugin),
    )
}

pub fn watchdog_unit(setup: &Setup, runs_plugin: bool) -> String {
    let client = setup.client;
    let setup_file = client.setup_file();
    let manifests = setup.manifest_dir.as_deref().filter(|_| setup.is_pod() || client != Client::Kubelet);
    let writable = [setup_file.parent(), Some(&setup.state_dir), manifests].into_iter().flatten();
    // A directory that is gone must not keep the relay from starting.
    let writable: Vec<_> = writable.map(|dir| setting_word(&format!("-{}", dir.display()))).collect();
    format!(
        "{HEADER}
[Unit]
Description=leasegate watchdog and relay for the {client}
After=network.target
StartLimitIntervalSec=0

[Service]
ExecStart={binary} watchdog --for={client}
Restart=always
RestartSec=1
# With no setup to go by it sends the client direct, and stays failed.
RestartPreventExitStatus={EXIT_NO_SETUP}
OOMScoreAdjust=-999
{confinement}
CapabilityBoundingSet=CAP_DAC_READ_SEARCH
ProtectControlGroups={protects_cgroups}
RuntimeDirectory={runtime}
RuntimeDirectoryPreserve=yes
ReadWritePaths={writable}
",
        binary = setup.binary().display(),
        confinement = confinement(runs_plugin),
        // It raises the CPU weight of the proxy's pod.
        protects_cgroups = if setup.is_pod() { "no" } else { "yes" },
        runtime = RUN_DIR.trim_start_matches("/run/"),
        writable = writable.join(" "),
    )
}

/// The kubelet pulls the other units in, so none of them needs enabling.
pub fn drop_in(setup: &Setup, starts_client: bool) -> String {
    let client = setup.client;
    // `After` also keeps the relay up, in a shutdown, until the kubelet has gone.
    let mut text = format!("{HEADER}\n[Unit]\nWants={0}\nAfter={0}\n", client.watchdog_unit());
    if !setup.is_pod() {
        text += &format!("Wants={0}\nAfter={0}\n", client.proxy_unit());
    }
    if starts_client {
        text += &format!(
            "
[Service]
# The file adds the proxy's --kubeconfig. If anything here fails there is no file, and the {client} starts direct.
ExecStartPre=-/bin/rm -f {file}
ExecStartPre=-{binary} watchdog --choose{which}
EnvironmentFile=-{file}
",
            which = if client == Client::Kubelet { String::new() } else { format!(" --for={client}") },
            file = client.environment_file().display(),
            binary = setup.binary().display(),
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
    arguments.extend(setup.relay_listen.map(|address| format!("--relay-listen={address}")));
    arguments.push("--guarded".into());
    arguments.extend(setup.options.log.iter().map(|filter| format!("--log={filter}")));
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

/// Quotes a word of a command line, where systemd also expands variables.
fn unit_word(text: &str) -> String {
    setting_word(text).replace('$', "$$")
}

fn setting_word(text: &str) -> String {
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "-_=/.:".contains(c)) {
        return text.into();
    }
    format!("\"{}\"", escape(text, "\\\"").replace('%', "%%"))
}

fn escape(text: &str, special: &str) -> String {
    text.chars().flat_map(|c| special.contains(c).then_some('\\').into_iter().chain([c])).collect()
}
