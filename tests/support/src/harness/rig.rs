//! A mock cluster, a node's files and the proxy's processes.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use leasegate::mock::{Identity, KubeconfigBuilder, Login, MockCaller, MockCluster, Protocol, lease};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use serde_json::json;
use tempfile::TempDir;

use super::process::{Output, Process, free_address, is_alive, isolated, leasegate, signal};
use super::wait::{soon, until};
use crate::paths::binary;

pub const NODE: &str = "system:node:worker-1";
pub const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
pub const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/worker-1";
pub const SERVICES: &str = "/api/v1/namespaces/default/services";
pub const EVENTS: &str = "/api/v1/namespaces/default/events";
pub const POD: &str = "/api/v1/namespaces/default/pods/web";
/// The link to the newest of the rotated certificates.
pub const CURRENT_PEM: &str = "pki/kubelet-client-current.pem";

/// Short intervals, and no hedge on slowness unless a test asks for it: on a loaded machine anything can be slow.
const SETTINGS: &[(&str, &str)] = &[
    ("hedge_delay_min", "30s"),
    ("probe_interval", "700ms"),
    ("standby_probe_interval", "700ms"),
    ("discovery_interval", "500ms"),
    ("recovery_time", "300ms"),
    ("recovery_spread", "100ms"),
    ("watch_warmup", "0s"),
    ("drain_spread", "200ms"),
    ("reload_interval", "200ms"),
    ("load_budget_refill", "5ms"),
];
pub const HEDGING: (&str, &str) = ("hedge_delay_min", "50ms");
/// With these two, only requests and pings can tell the proxy that something is wrong.
pub const NO_PROBES: (&str, &str) = ("probe_interval", "5m");
pub const NO_STANDBY_PROBES: (&str, &str) = ("standby_probe_interval", "5m");
pub const NO_DISCOVERY: (&str, &str) = ("discovery_interval", "5m");
/// A backend that has failed stays `recovering`.
pub const NO_RETURN: (&str, &str) = ("recovery_time", "5m");
/// Settings for tests that move so much data that every check is slow.
pub const LONG_TIMEOUTS: [(&str, &str); 3] =
    [("check_patience", "20s"), ("check_timeout", "20s"), ("hang_limit", "20s")];

pub struct Rig {
    pub proxy: Option<Process>,
    pub cluster: MockCluster,
    pub identity: Identity,
    /// How the client logs in.
    pub login: Login,
    /// What follows `run --state-dir DIR --config FILE`.
    pub arguments: Vec<String>,
    pub listen: String,
    pub environment: Vec<(&'static str, String)>,
    /// A shell command that runs first in the proxy's process, such as `ulimit`.
    pub prelude: Option<&'static str>,
    pub(super) metrics: Option<std::net::SocketAddr>,
    settings: BTreeMap<String, String>,
    dir: TempDir,
}

impl Rig {
    /// The cluster and the files, with no proxy yet.
    pub async fn new(servers: usize, settings: &[(&str, &str)]) -> Self {
        let most = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
        let cluster = MockCluster::start(servers).await.unwrap();
        let dir = tempfile::tempdir().unwrap();
        let identity = cluster.write_kubeconfig(&dir.path().join("kubelet.conf"), NODE).unwrap();
        cluster.put(LEASE, lease("kube-node-lease", "worker-1", ""));
        fs::create_dir(dir.path().join("pki")).unwrap();
        let mut rig = Self {
            proxy: None,
            cluster,
            login: Login::certificate(&identity),
            identity,
            arguments: Vec::new(),
            listen: "127.0.0.1:0".into(),
            environment: Vec::new(),
            prelude: None,
            metrics: None,
            settings: BTreeMap::new(),
            dir,
        };
        // Without `--cert-dir`, the proxy would look for a node's certificates in this machine's /var/lib/kubelet.
        rig.arguments = vec!["--kubeconfig".into(), rig.name("kubelet.conf"), "--cert-dir".into(), rig.name("pki")];
        rig.configure(&[SETTINGS, settings].concat());
        rig
    }

    pub fn configure(&mut self, settings: &[(&str, &str)]) {
        self.settings.extend(settings.iter().map(|(key, value)| ((*key).to_owned(), (*value).to_owned())));
        self.write(
            "config.yaml",
            self.settings.iter().map(|(key, value)| format!("{key}: {value}\n")).collect::<String>(),
        );
    }

    pub fn add_backend(&mut self, backend: impl ToString) {
        self.arguments.extend(["--backend".into(), backend.to_string()]);
    }

    pub fn serve_metrics(&mut self) {
        let address = *self.metrics.insert(free_address());
        self.arguments.extend(["--metrics-listen".into(), address.to_string()]);
    }

    /// A kubeconfig for the first server, with the node's certificate.
    pub fn kubeconfig(&self) -> KubeconfigBuilder {
        KubeconfigBuilder::new(self.cluster.servers[0].address(), self.cluster.server_ca()).certificate(&self.identity)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn name(&self, name: &str) -> String {
        self.path(name).to_str().unwrap().to_owned()
    }

    /// Replaces a file in one step, so that the proxy never reads half of it.
    pub fn write(&self, name: &str, contents: impl ToString) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path("incoming"), contents.to_string()).unwrap();
        fs::rename(self.path("incoming"), self.path(name)).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    pub fn log(&self) -> String {
        self.read("log")
    }

    pub fn journal_files(&self, series: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path("state/journal")).into_iter().flatten().flatten();
        let mut files: Vec<_> = entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(series))
            .map(|entry| entry.path())
            .collect();
        files.sort();
        files
    }

    pub fn journal_text(&self, series: &str) -> String {
        self.journal_files(series).iter().map(|file| fs::read_to_string(file).unwrap_or_default() + "\n").collect()
    }

    /// Stores `identity` as a rotating kubelet does.
    pub fn rotate_to(&self, identity: &Identity) {
        let count = fs::read_dir(self.path("pki")).unwrap().count();
        let file = format!("pki/kubelet-client-2030-01-01-00-{:02}-{:02}.pem", count / 60 % 60, count % 60);
        self.write(&file, identity.combined());
        let _ = fs::remove_file(self.path(CURRENT_PEM));
        std::os::unix::fs::symlink(self.path(&file), self.path(CURRENT_PEM)).unwrap();
    }

    /// Points the kubeconfig at the rotating certificate, as kubeadm does.
    pub fn follow_rotation(&mut self) {
        let user = json!({"client-certificate": self.name(CURRENT_PEM), "client-key": self.name(CURRENT_PEM)});
        self.write("kubelet.conf", self.kubeconfig().user(user));
        self.arguments.drain(2..4);
    }

    pub fn spawn(&mut self) {
        self.proxy = Some(Process::spawn(self.command(), &self.path("log")));
    }

    /// Runs a proxy that must refuse to start, and returns what it said.
    pub async fn refusal(&self) -> String {
        let _ = fs::remove_file(self.path("refusal"));
        let status = Process::spawn(self.command(), &self.path("refusal")).exit().await;
        let said = self.read("refusal");
        assert!(!status.success() && !said.contains("panicked"), "{status}: {said}");
        said
    }

    pub async fn stop(&mut self) {
        signal(self.process().first(), Signal::TERM);
        self.stopped().await;
    }

    pub async fn stopped(&mut self) {
        let status = self.proxy.take().unwrap().exit().await;
        assert!(status.success(), "{status}");
    }

    pub async fn kill(&mut self) {
        let serving = self.serving();
        self.proxy = None;
        until("the serving process is gone", async || !is_alive(serving)).await;
    }

    pub fn process(&self) -> &Process {
        self.proxy.as_ref().unwrap()
    }

    pub fn serving(&self) -> rustix::process::Pid {
        self.process().serving().unwrap()
    }

    pub async fn client(&self) -> MockCaller {
        self.connect(&self.login, Protocol::Http2).await.unwrap()
    }

    pub async fn connect(&self, login: &Login, protocol: Protocol) -> anyhow::Result<MockCaller> {
        soon("a handshake", MockCaller::connect(&self.path("state/kubeconfig"), login, protocol)).await
    }

    /// Runs a subcommand on this proxy's state directory.
    pub async fn ask(&self, arguments: &[&str]) -> Output {
        leasegate(&[arguments, &["--state-dir", &self.name("state")]].concat()).await
    }

    fn command(&self) -> Command {
        let mut command = isolated(if self.prelude.is_some() { "sh" } else { binary() });
        if let Some(prelude) = self.prelude {
            command.args(["-c", &format!("{prelude}; exec \"$@\""), "sh", binary()]);
        }
        command.args(["run", "--state-dir", &self.name("state"), "--config", &self.name("config.yaml")]);
        command.args(["--listen", &self.listen]).args(&self.arguments).envs(self.environment.clone());
        command
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.proxy = None;
        if std::thread::panicking() {
            let tail = |text: String| {
                let lines: Vec<_> = text.lines().map(|line| line.chars().take(500).collect::<String>()).collect();
                lines[lines.len().saturating_sub(15)..].join("\n")
            };
            eprintln!("servers: {:?}", self.cluster.addresses());
            eprintln!("the proxy's log:\n{}\nits journal:\n{}", tail(self.log()), tail(self.journal_text("client")));
        }
    }
}
