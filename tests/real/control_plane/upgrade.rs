//! A whole minor upgrade in kubeadm's order, with a drain before each host, as the manual advises.

use std::thread::sleep;

use jiff::Timestamp;
use serde_json::json;

use super::components::{
    Components, LEADERS, Owners, assert_leadership_held, assert_no_long_gap, grant_rights, wait_for_leaders,
};
use crate::lab::{
    BUSYBOX, FLOATING, KUBELET_CONF, Lab, Layout, Node, Proxy, Release, Server, Signal, binary, secs, wait_until,
};

/// 1.34 serves this API, and 1.33 answers 404 for it.
const OWNERS: Owners = Owners { api_version: "resource.k8s.io/v1", kind: "DeviceClass", resource: "deviceclasses" };
const PODS: &str = "/api/v1/namespaces/default/pods";

struct Kubelet {
    node: Node,
    proxy: Proxy,
}

struct Upgrade {
    old: Release,
    new: Release,
    hosts: Vec<Components>,
    /// On the first control-plane host.
    early: Kubelet,
    worker: Kubelet,
    lab: Lab,
}

#[test]
fn a_minor_upgrade_deletes_nothing_and_costs_no_leadership_but_by_a_restart() {
    let mut upgrade = Upgrade::new();
    let servers = upgrade.lab.servers();
    let start = wait_for_leaders(&upgrade.lab);

    upgrade.upgrade_server(&servers[0]);
    assert_leadership_held(&upgrade.lab, &upgrade.hosts, start);
    // The worst case is that the upgraded pair wins both elections, so the others sit them out.
    for host in &upgrade.hosts[1..] {
        host.signal(Signal::STOP);
    }
    upgrade.hosts[0].restart(&upgrade.lab, &upgrade.new);
    upgrade.early.restart(&upgrade.lab, &upgrade.new);
    let led_since = wait_for_leaders(&upgrade.lab);
    for host in &upgrade.hosts[1..] {
        host.signal(Signal::CONT);
    }
    upgrade.order("undrain", &servers[0]);
    new_clients_stay_on_the_only_new_server_though_it_is_drained(&upgrade);

    for (place, server) in servers.iter().enumerate().skip(1) {
        upgrade.assert_unused_by_new_leaders(server);
        upgrade.upgrade_server(server);
        upgrade.hosts[place].restart(&upgrade.lab, &upgrade.new);
        upgrade.order("undrain", server);
    }
    upgrade.worker.restart(&upgrade.lab, &upgrade.new);
    for proxy in upgrade.first_hosts_proxies() {
        wait_until("the upgraded servers to be accepted", secs(90), || {
            servers.iter().all(|server| proxy.backend(server)["passed_over"].is_null())
        });
    }

    upgrade.schedules("after-the-upgrade");
    OWNERS.wait_for_collector(&servers[0]);
    for name in ["before-the-drain", "during-the-drain"] {
        OWNERS.assert_kept(&servers[0], name);
    }
    upgrade.lab.leases.wait_for_renewals("worker", 1);
    assert_leadership_held(&upgrade.lab, &upgrade.hosts, led_since);
    for kubelet in [&upgrade.early, &upgrade.worker] {
        assert_no_long_gap(&upgrade.lab, &kubelet.node.name, start);
    }
}

/// As when its Node is cordoned for some last piece of work.
fn new_clients_stay_on_the_only_new_server_though_it_is_drained(upgrade: &Upgrade) {
    let servers = upgrade.lab.servers();
    let upgraded = &servers[0];
    OWNERS.create(upgraded, "before-the-drain");
    OWNERS.wait_for_collector(upgraded);

    upgrade.drain(upgraded);
    OWNERS.create(upgraded, "during-the-drain");
    OWNERS.wait_for_collector(upgraded);
    upgrade.schedules("during-the-drain");
    OWNERS.assert_kept(upgraded, "during-the-drain");
    for proxy in upgrade.first_hosts_proxies() {
        let status = proxy.status();
        assert_eq!(status["client_version"], format!("1.{}", upgrade.new.minor()), "{status:#}");
        assert_eq!(proxy.active(&upgrade.lab).name, upgraded.name, "{status:#}");
        assert!(proxy.backend(upgraded)["passed_over"].is_null(), "{status:#}");
        for older in &servers[1..] {
            let backend = proxy.backend(older);
            let reason = backend["passed_over"].as_str().unwrap_or_default();
            assert!(reason.contains(&format!("1.{}", upgrade.old.minor())), "{status:#}");
        }
    }
    assert!(servers.iter().all(|server| upgrade.worker.proxy.backend(server)["passed_over"].is_null()));
    upgrade.order("undrain", upgraded);
}

impl Upgrade {
    /// Everything is of the old release, but for the last server, which is new and emulates it.
    fn new() -> Upgrade {
        let old = Release::named_by("LAB_UPGRADE_FROM");
        let new = Release::named_by("LAB_UPGRADE_TO");
        assert_eq!((old.minor(), new.minor()), (33, 34), "LAB_UPGRADE_FROM and LAB_UPGRADE_TO name other versions");
        let lab = Layout::of(3).stacked().release(&old).start();
        let servers = lab.servers();
        lab.restart(&servers[2], &new, &[&format!("--emulated-version=1.{}", old.minor())]);
        grant_rights(&lab);
        wait_until("all three servers to be listed", secs(60), || {
            let listed = lab.api().get("/api/v1/namespaces/default/endpoints/kubernetes").json();
            listed["subsets"][0]["addresses"].as_array().is_some_and(|all| all.len() == 3)
        });

        // The leaders are on the host that goes first.
        let mut hosts = vec![Components::start(&lab, &servers[0], &old)];
        let early = lab.join(&servers[0]);
        let local = servers[0].address().to_string();
        early.write(KUBELET_CONF, early.read(KUBELET_CONF).replace(&FLOATING.to_string(), &local));
        let [early, worker] = [early, lab.node("worker")].map(|node| Kubelet::start(&lab, node, &old));
        wait_for_leaders(&lab);
        hosts.extend(servers[1..].iter().map(|server| Components::start(&lab, server, &old)));
        for proxy in hosts.iter().flat_map(|host| &host.proxies) {
            proxy.wait_for_healthy(3);
        }
        Upgrade { old, new, hosts, early, worker, lab }
    }

    /// `kubeadm upgrade` restarts etcd under the running server, and then replaces that.
    fn upgrade_server(&self, server: &Server) {
        self.drain(server);
        self.lab.restart_member(server);
        self.lab.restart(server, &self.new, &[]);
    }

    fn drain(&self, server: &Server) {
        self.order("drain", server);
        wait_until("the drain to be heard", secs(90), || self.worker.proxy.backend(server)["state"] == "draining");
        // Watches leave within `drain_spread`.
        sleep(secs(4));
    }

    fn order(&self, verb: &str, server: &Server) {
        let admin = self.lab.kubeconfig("operator", "system:masters", server.address());
        self.lab.desk.run(&[binary(), verb, &server.address().to_string(), "--kubeconfig", &admin]);
    }

    fn first_hosts_proxies(&self) -> impl Iterator<Item = &Proxy> {
        self.hosts[0].proxies.iter().chain([&self.early.proxy])
    }

    fn schedules(&self, name: &str) {
        let spec = json!({
            "containers": [{"name": "idle", "image": BUSYBOX, "imagePullPolicy": "Never"}],
            "hostNetwork": true,
            "automountServiceAccountToken": false,
            "nodeSelector": {"kubernetes.io/hostname": self.early.node.name},
        });
        let api = self.lab.api();
        assert_eq!(api.send("POST", PODS, &json!({"metadata": {"name": name}, "spec": spec})).status, 201);
        wait_until(&format!("the pod {name} to be scheduled and run"), secs(90), || {
            api.get(&format!("{PODS}/{name}")).json()["status"]["phase"] == "Running"
        });
    }

    #[track_caller]
    fn assert_unused_by_new_leaders(&self, older: &Server) {
        let agents = LEADERS.map(|name| format!("{name}/v1.{}.", self.new.minor()));
        let mut requests = self.lab.requests(Timestamp::MIN);
        requests.retain(|request| agents.iter().any(|agent| request.agent.starts_with(agent)));
        assert!(!requests.is_empty(), "no request came from {agents:?}");
        requests.retain(|request| request.server == older.name);
        assert!(requests.is_empty(), "{} requests reached an older server, first {:#?}", requests.len(), requests[0]);
    }
}

impl Kubelet {
    fn start(lab: &Lab, node: Node, release: &Release) -> Kubelet {
        let proxy = node.start_proxy(&[]);
        proxy.wait_for_healthy(3);
        node.start_kubelet_of(release, &proxy.kubeconfig(), &[]);
        lab.wait_until_settled(&node);
        Kubelet { node, proxy }
    }

    /// Just after a renewal, so that the time that it takes to start makes no gap.
    fn restart(&self, lab: &Lab, release: &Release) {
        lab.leases.wait_for_renewals(&self.node.name, 1);
        self.node.start_kubelet_of(release, &self.proxy.kubeconfig(), &[]);
    }
}
