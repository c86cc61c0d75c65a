//! A worker, laid out as `kubeadm join` leaves it, with a real kubelet and a containerd of its own.

use std::ops::Deref;
use std::sync::{Arc, Mutex, OnceLock};

use super::wait::{secs, wait_until};
use super::{BUSYBOX, FLOATING, Host, Identity, Pki, Process, Proxy, Registry, Release, image, words};

/// The kubelet's own kubeconfig, which names the floating address.
pub const KUBELET_CONF: &str = "/etc/kubernetes/kubelet.conf";
const CURRENT_PEM: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
const FIRST_PEM: &str = "/var/lib/kubelet/pki/kubelet-client-2020-01-01-00-00-00.pem";

const KUBELET_CONFIG: &str = r#"apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
featureGates: GATES
authentication: {x509: {clientCAFile: /etc/kubernetes/pki/ca.crt}}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
staticPodPath: /etc/kubernetes/manifests
rotateCertificates: true
failSwapOn: false
cgroupsPerQOS: false
enforceNodeAllocatable: []
makeIPTablesUtilChains: false
resolvConf: ""
evictionHard: {memory.available: 1Mi}
oomScoreAdj: 0
"#;

const CONTAINERD_CONFIG: &str = r#"version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "SANDBOX"
restrict_oom_score_adj = true
disable_apparmor = true
disable_cgroup = true
[[plugins."io.containerd.transfer.v1.local".unpack_config]]
platform = "linux"
snapshotter = "native"
[plugins."io.containerd.grpc.v1.cri".registry]
config_path = "/etc/containerd/certs.d"
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "native"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = { BinaryName = "/usr/local/sbin/crun-without-cgroups" }
"#;

#[derive(Clone)]
pub struct Node {
    /// The certificate that it joined with.
    pub identity: Identity,
    host: Host,
    containerd: Arc<OnceLock<Process>>,
    kubelet: Arc<Mutex<Option<Process>>>,
}

impl Node {
    pub(super) fn join(pki: &Pki, host: &Host) -> Node {
        let identity = pki.node(&host.name);
        host.write(FIRST_PEM, identity.pem());
        std::os::unix::fs::symlink(FIRST_PEM, host.path(CURRENT_PEM)).unwrap();
        let user = [("client-certificate", CURRENT_PEM), ("client-key", CURRENT_PEM)];
        host.write(KUBELET_CONF, pki.kubeconfig_with(&user, FLOATING));
        host.write("/etc/kubernetes/pki/ca.crt", pki.ca());
        host.write(
            "/var/lib/kubelet/config.yaml",
            KUBELET_CONFIG.replace("GATES", &Release::under_test().kubelet_gates()),
        );
        host.write("/var/lib/kubelet/kubeadm-flags.env", format!("KUBELET_KUBEADM_ARGS=\"--node-ip={}\"\n", host.ip));
        std::fs::create_dir_all(host.path("/etc/kubernetes/manifests")).unwrap();
        Node { identity, host: host.clone(), containerd: Arc::default(), kubelet: Arc::default() }
    }

    pub fn user(&self) -> String {
        format!("system:node:{}", self.name)
    }

    /// Starts `leasegate run` on [`KUBELET_CONF`], and waits until it serves.
    pub fn start_proxy(&self, args: &[&str]) -> Proxy {
        Proxy::start(self, "proxy", &[&["--kubeconfig", KUBELET_CONF], args].concat())
    }

    /// Starts the kubelet, and containerd if need be. A kubelet that is running is killed first.
    pub fn start_kubelet(&self, kubeconfig: &str, args: &[&str]) -> Process {
        self.start_kubelet_of(&Release::under_test(), kubeconfig, args)
    }

    pub fn start_kubelet_of(&self, release: &Release, kubeconfig: &str, args: &[&str]) -> Process {
        self.start_containerd();
        let mut kubelet = self.kubelet.lock().unwrap();
        if let Some(running) = &*kubelet {
            running.kill();
        }
        let config = self.read("/var/lib/kubelet/config.yaml");
        self.write(
            "/var/lib/kubelet/config.yaml",
            config.replace(&Release::under_test().kubelet_gates(), &release.kubelet_gates()),
        );
        let program = release.program("kubelet");
        let line =
            format!("{program} --config=/var/lib/kubelet/config.yaml --node-ip={} --kubeconfig={kubeconfig}", self.ip);
        kubelet.insert(self.spawn("kubelet", &[&words(&line), args].concat())).clone()
    }

    /// `environment` is empty, or an `env` command that sets a pod's variables. With no kubeconfig, kube-proxy finds the
    /// cluster by those, as a network agent does.
    pub fn start_kube_proxy(&self, environment: &str, flags: &str) -> Process {
        let line = format!(
            "{environment} kube-proxy --proxy-mode=iptables --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 \
         --conntrack-tcp-timeout-close-wait=0 --iptables-localhost-nodeports=false --oom-score-adj=0 {flags}"
        );
        self.spawn("kube-proxy", &words(&line))
    }

    pub fn kubelet(&self) -> Process {
        self.kubelet.lock().unwrap().clone().expect("no kubelet was started")
    }

    /// Starts containerd at its usual socket, once, with [`BUSYBOX`] loaded. Only a `PodNode` has a pod network.
    pub fn start_containerd(&self) -> &Process {
        self.containerd.get_or_init(|| {
            self.write("/etc/containerd/config.toml", CONTAINERD_CONFIG.replace("SANDBOX", BUSYBOX));
            self.write("/usr/local/sbin/crun-without-cgroups", include_str!("runtime.sh"));
            let (file, content) = Registry::hosts_file();
            self.write(&file, content);
            let network = r#"{"cniVersion": "0.3.1", "name": "lab", "plugins": [{"type": "loopback"}]}"#;
            self.write("/etc/cni/net.d/lab.conflist", network);
            let containerd = self.spawn("containerd", &["containerd"]);
            wait_until("containerd", secs(60), || containerd.log().contains("successfully booted"));
            image::load_busybox(self);
            // Pods' logs are kept with the others if the test fails.
            let pod_logs = self.sandbox.dir.join(format!("logs/{}-pods", self.name));
            std::os::unix::fs::symlink(self.path("/var/log/pods"), pod_logs).unwrap();
            containerd
        })
    }
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}
