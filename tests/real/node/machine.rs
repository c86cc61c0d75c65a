//! A node whose kubelet is started from kubeadm's unit.

use std::fs;
use std::ops::Deref;
use std::sync::OnceLock;

use jiff::Timestamp;
use serde_json::Value;

use super::renewals::wait_for_first_lists;
use super::systemd::Systemd;
use crate::lab::{FLOATING, Host, Lab, Node, Proxy, Server, binary, children_of, secs, wait_for, wait_until};

pub const KUBELET: &str = "kubelet.service";
pub const WATCHDOG: &str = "leasegate-watchdog.service";
/// A command that makes a version whose proxy cannot start: its supervisor gives the serving process an unknown flag.
pub const BREAK_BINARY: &str = "env LC_ALL=C sed s/--serving=/--servinX=/";
/// The kubelet runs in this group, so that a packet filter can tell it from the proxy, which runs as root too.
pub const KUBELET_GROUP: u32 = 4242;

pub struct Machine {
    pub systemd: Systemd,
    pub proxy: Proxy,
    /// Set by a scenario just before it restarts the kubelet with no API server in reach.
    pub offline_start: OnceLock<Timestamp>,
    node: Node,
}

impl Machine {
    /// Only containerd runs on it yet.
    pub fn new(lab: &Lab, host: &Host) -> Machine {
        let node = lab.join(host);
        node.sh("ln -sf \"$(command -v kubelet)\" /usr/bin/kubelet");
        let unit =
            format!("[Service]\nExecStart=/usr/bin/kubelet\nRestart=always\nRestartSec=10\nGroup={KUBELET_GROUP}\n");
        node.write("/etc/systemd/system/kubelet.service", unit);
        node.write("/etc/systemd/system/kubelet.service.d/10-kubeadm.conf", include_str!("../../node/kubeadm.conf"));
        node.start_containerd();
        Machine {
            systemd: Systemd::start(&node),
            proxy: Proxy::at(&node, "/var/lib/leasegate"),
            offline_start: OnceLock::new(),
            node,
        }
    }

    /// A worker that is Ready on the direct connection.
    pub fn joined(lab: &Lab, name: &str) -> Machine {
        let machine = Machine::new(lab, &lab.host(name));
        machine.boot(lab);
        machine
    }

    pub fn boot(&self, lab: &Lab) {
        lab.wait_for_caches();
        self.run(&["systemctl", "daemon-reload"]);
        self.run(&["systemctl", "start", KUBELET]);
        lab.wait_until_ready(&self.name);
        lab.leases.wait_until_seen(&self.name, secs(60));
    }

    #[track_caller]
    pub fn leasegate(&self, args: &[&str]) -> String {
        self.run(&[&[binary()], args].concat())
    }

    /// A first install as a static pod. Returns when the kubelet, which that restarts, has settled.
    #[track_caller]
    pub fn install(&self, lab: &Lab) {
        let since = Timestamp::now();
        self.leasegate(&["install"]);
        wait_for_first_lists(lab, &self.name, since);
    }

    /// Has the runtime refuse to start the containers that have `argument`, until [`Machine::allow_containers`].
    pub fn refuse_containers(&self, argument: &str) {
        self.write("/run/refused", argument);
    }

    pub fn allow_containers(&self) {
        self.run(&["rm", "/run/refused"]);
    }

    /// Keeps the floating address on one server, as a balancer that checks only the port would.
    pub fn pin_floating_address(&self, server: &Server) {
        self.nft(&format!(
            "add chain ip routes stuck {{ type nat hook output priority -110; }}; \
             add rule ip routes stuck ip daddr {} dnat to {}",
            FLOATING.ip(),
            server.ip
        ));
    }

    /// A count of healthy backends would not do: the floating address is a second name for one of the servers.
    #[track_caller]
    pub fn wait_for_healthy_servers(&self, lab: &Lab) {
        wait_until("every server to be healthy", secs(120), || {
            lab.servers().iter().all(|server| self.proxy.backend(server)["state"] == "healthy")
        });
    }

    /// Runs a command that must fail, and returns its error.
    #[track_caller]
    pub fn error_of(&self, argv: &[&str]) -> String {
        let output = self.output(argv);
        assert!(!output.status.success(), "{argv:?} succeeded:\n{}", String::from_utf8_lossy(&output.stdout));
        String::from_utf8_lossy(&output.stderr).into_owned()
    }

    /// The kubelet's `state` in `status --json`, such as `protected`.
    pub fn state(&self) -> String {
        let status = self.output(&[binary(), "status", "--json", "--exit-code"]).stdout;
        serde_json::from_slice::<Value>(&status).unwrap()["state"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn wait_for_state(&self, state: &str) {
        wait_until(&format!("{} to be {state}", self.name), secs(150), || self.state() == state);
    }

    /// Empty while nothing listens on the metrics port.
    pub fn metrics(&self) -> String {
        self.http_get(([127, 0, 0, 1], 7444).into(), "/metrics").map(|reply| reply.body).unwrap_or_default()
    }

    pub fn kubelet_pid(&self) -> u32 {
        self.systemd.process(KUBELET).expect("the kubelet is not running").pid
    }

    pub fn kubelet_is_proxied(&self) -> bool {
        let line = wait_for("the kubelet's command line", secs(30), || {
            Some(command_line(self.systemd.process(KUBELET)?.pid)).filter(|line| line.starts_with("/usr/bin/kubelet"))
        });
        line.contains("--kubeconfig=/var/lib/leasegate/kubeconfig")
    }

    /// The first process of the container whose command line has `word`, in the test's PID namespace.
    pub fn container_pid(&self, word: &str) -> Option<u32> {
        let network = fs::read_link(self.path("/").with_file_name("ns/net")).unwrap();
        let pids =
            fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let is_here = |pid: &u32| fs::read_link(format!("/proc/{pid}/ns/net")).is_ok_and(|found| found == network);
        let shims = pids.filter(is_here).filter(|&pid| command_line(pid).contains("containerd-shim"));
        shims.flat_map(children_of).find(|&pid| command_line(pid).contains(word))
    }

    /// The supervisor in the static pod of the kubelet's proxy.
    pub fn proxy_pid(&self) -> Option<u32> {
        self.container_pid("--state-dir=/var/lib/leasegate ")
    }

    pub fn images(&self) -> Vec<String> {
        let list = self.run(&["ctr", "-n", "k8s.io", "images", "list"]);
        list.lines().filter(|line| line.starts_with("localhost/leasegate")).map(String::from).collect()
    }

    /// Every file of an install, apart from the state directory.
    pub fn installed_files(&self) -> String {
        self.sh("find /etc /opt /run/leasegate -type f -path '*leasegate*' -exec cksum {} + | sort")
    }

    #[track_caller]
    pub fn verify_units(&self) {
        let output = self.output(&[
            "sh",
            "-c",
            "cd /etc/systemd/system && systemd-analyze verify ./kubelet.service ./leasegate*.service",
        ]);
        let complaints = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && !complaints.contains("leasegate"), "{complaints}");
    }

    #[track_caller]
    pub fn wait_for_renewal_through_proxy(&self) {
        let since = Timestamp::now();
        wait_until("a renewal through the proxy", secs(60), || {
            self.proxy.journal("lease", since).iter().any(is_renewal)
        });
    }
}

impl Deref for Machine {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

pub fn is_renewal(record: &Value) -> bool {
    record["method"] == "PUT" && record["status"] == 200
}

fn command_line(pid: u32) -> String {
    fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default().replace('\0', " ")
}
