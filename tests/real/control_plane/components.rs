//! The controller manager and scheduler of a control-plane host, each behind a proxy, and what they must not harm.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::lab::{Lab, Process, Proxy, Release, Server, Signal, secs, wait_until};
use crate::node::renewals::LONGEST_GAP;

/// Each is the name of a program, of its Lease and, after `system:`, of its user.
pub const LEADERS: [&str; 2] = ["kube-controller-manager", "kube-scheduler"];
const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";

pub struct Components {
    pub server: Server,
    /// In the order of [`LEADERS`].
    pub proxies: [Proxy; 2],
    processes: [Process; 2],
}

impl Components {
    /// As under kubeadm, their kubeconfigs name the server on their own host.
    pub fn start(lab: &Lab, server: &Server, release: &Release) -> Components {
        let proxies = [(LEADERS[0], 7445), (LEADERS[1], 7447)].map(|(name, port)| {
            let kubeconfig = lab.kubeconfig(&format!("system:{name}"), "", server.address());
            let listen = format!("--listen=127.0.0.1:{port}");
            Proxy::start(server, &format!("{name}-proxy"), &["--kubeconfig", &kubeconfig, &listen])
        });
        Components { processes: spawn(lab, &proxies, release), server: server.clone(), proxies }
    }

    /// Replaces both programs. Their proxies run on, and are told nothing.
    pub fn restart(&mut self, lab: &Lab, release: &Release) {
        for process in &self.processes {
            process.kill();
        }
        self.processes = spawn(lab, &self.proxies, release);
    }

    pub fn signal(&self, which: Signal) {
        for process in &self.processes {
            process.signal(which);
        }
    }

    pub fn power_off(self) {
        for process in self.processes.iter().chain(self.proxies.iter().map(Proxy::process)) {
            process.kill();
        }
    }
}

fn spawn(lab: &Lab, [manager, scheduler]: &[Proxy; 2], release: &Release) -> [Process; 2] {
    let controllers = ["--controllers=garbagecollector,nodelifecycle"];
    let program = release.program("kube-scheduler");
    [
        lab.start_controller_manager_of(release, &manager.host, &manager.kubeconfig(), &controllers),
        scheduler.host.spawn("scheduler", &[&program, "--secure-port=0", "--kubeconfig", &scheduler.kubeconfig()]),
    ]
}

/// Applies the rights that the manual asks for.
pub fn grant_rights(lab: &Lab) {
    lab.apply(include_str!("../../../deploy/node/scheduler-rbac.yaml"));
    lab.apply(include_str!("../../../deploy/coordinator/readers.yaml"));
}

/// Waits until both Leases have a living holder, and returns the time.
pub fn wait_for_leaders(lab: &Lab) -> Timestamp {
    for lease in LEADERS {
        lab.leases.wait_for_renewals(lease, 1);
    }
    Timestamp::now()
}

#[track_caller]
pub fn assert_leadership_held(lab: &Lab, hosts: &[Components], since: Timestamp) {
    for host in hosts {
        for (name, process) in LEADERS.iter().zip(&host.processes) {
            assert!(process.is_running(), "{name} on {} exited, as one does that loses its Lease", host.server.name);
        }
    }
    for lease in LEADERS {
        assert_no_long_gap(lab, lease, since);
    }
}

#[track_caller]
pub fn assert_no_long_gap(lab: &Lab, lease: &str, since: Timestamp) {
    let gap = lab.leases.longest_gap(lease, since);
    eprintln!("{lease}: the longest gap was {gap:.2?}");
    assert!(gap <= LONGEST_GAP, "{lease} had a gap of {gap:?}");
}

/// A kind of cluster-wide object, as the owner of ConfigMaps.
pub struct Owners {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub resource: &'static str,
}

impl Owners {
    /// Creates an owner and its ConfigMap, both called `name`.
    pub fn create(&self, server: &Server, name: &str) {
        let path = format!("/apis/{}/{}", self.api_version, self.resource);
        let owner = server.api().send("POST", &path, &json!({"metadata": {"name": name}}));
        assert_eq!(owner.status, 201, "{owner:?}");
        self.create_dependent(server, name, &owner.json()["metadata"]["uid"]);
    }

    /// That nothing was deleted proves little, unless the collector is at work and knows this kind.
    pub fn wait_for_collector(&self, server: &Server) {
        let name = format!("orphan-{}", fastrand::u32(..));
        self.create_dependent(server, &name, &name.as_str().into());
        wait_until("the garbage collector to delete an orphan", secs(90), || !exists(server, &name));
    }

    #[track_caller]
    pub fn assert_kept(&self, server: &Server, name: &str) {
        assert!(exists(server, name), "the ConfigMap {name} was deleted, though its {} exists", self.kind);
    }

    fn create_dependent(&self, server: &Server, name: &str, uid: &Value) {
        let owner = json!({"apiVersion": self.api_version, "kind": self.kind, "name": name, "uid": uid});
        let map = json!({"metadata": {"name": name, "ownerReferences": [owner]}});
        assert_eq!(server.api().send("POST", CONFIG_MAPS, &map).status, 201);
    }
}

fn exists(server: &Server, name: &str) -> bool {
    server.api().get(&format!("{CONFIG_MAPS}/{name}")).status != 404
}
