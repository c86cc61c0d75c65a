//! A real control plane in namespaces of its own, with no route out. Any number of labs can run side by side.
//! docs/testing.md shows a scenario.
//!
//! Everything blocks, and panics on failure. A lab that is dropped by a panic prints the end of each log.

mod api;
mod audit;
mod caller;
mod client;
mod cpu_limit;
mod etcd;
mod faults;
mod host;
mod image;
mod layout;
mod leases;
mod link;
mod node;
mod objects;
mod pair;
mod pki;
mod pods;
mod proxy;
mod registry;
mod relay;
mod release;
mod sandbox;
mod server;
mod storage;
mod wait;
mod workload;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::json;

pub use crate::paths::binary;
pub use api::{Api, Reply};
pub use client::{Client, Experience, TimedRead, tick, tick_through_elections};
pub use cpu_limit::CpuLimit;
pub use faults::Fault;
pub use host::Host;
pub use image::{BUSYBOX, LOAD_BUSYBOX};
pub use layout::Layout;
pub use leases::Leases;
pub use link::{Link, Shape};
pub use node::{KUBELET_CONF, Node};
pub use pair::Twins;
pub use pki::{Identity, Pki};
pub use pods::{Pod, PodNode};
pub use proxy::Proxy;
pub use registry::{REGISTRY, Registry};
pub use release::Release;
use sandbox::Sandbox;
pub use sandbox::{Process, Signal, children_of, signal};
use server::Launch;
pub use server::Server;
use storage::Storage;
pub use wait::{Background, secs, sleep_until, wait_for, wait_until};
pub use workload::{RepeatedRequest, Tally};

/// The address in every kubeconfig. It starts on the first server.
pub const FLOATING: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::new(10, 77, 2, 1)), 6443);
/// The `kubernetes` Service. See [`Lab::route_service`].
pub const SERVICE: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::new(10, 77, 1, 1)), 443);
/// By kubelets and kube-proxy. Older releases lack the last.
const WATCHED_BY_NODES: [&str; 7] = [
    "/api/v1/services",
    "/api/v1/nodes",
    "/api/v1/pods",
    "/apis/storage.k8s.io/v1/csidrivers",
    "/apis/node.k8s.io/v1/runtimeclasses",
    "/apis/discovery.k8s.io/v1/endpointslices",
    "/apis/networking.k8s.io/v1/servicecidrs",
];

pub struct Lab {
    pub leases: Leases,
    /// The administrator's workstation.
    pub desk: Host,
    cluster: Arc<Cluster>,
    /// The floating address on its way to another server.
    failover: Mutex<Option<Background>>,
    /// Retired ones too, so that no name is used twice.
    servers_made: AtomicUsize,
    /// What a new server runs.
    launch: Launch,
}

/// What a lab shares with its nodes and its background threads.
struct Cluster {
    sandbox: Arc<Sandbox>,
    pki: Pki,
    storage: Storage,
    desk: Host,
    admin: Identity,
    servers: Mutex<Vec<Server>>,
    floating: Mutex<Option<Server>>,
}

impl Lab {
    /// Starts one etcd, and API servers named `cp-1`, `cp-2` and so on. [`Layout`] offers more.
    pub fn start(servers: usize) -> Lab {
        Layout::of(servers).start()
    }

    /// The same, with the relays before etcd that [`Fault::SlowStorage`] and [`Fault::WatchStall`] need.
    pub fn with_relays(servers: usize) -> Lab {
        Layout::of(servers).relays().start()
    }

    fn new(layout: &Layout) -> Lab {
        let sandbox = Sandbox::open();
        let pki = Pki::new(&sandbox.dir);
        let desk = Host::new(&sandbox, "desk");
        let etcd = (!layout.stacked).then(|| Host::new(&sandbox, "etcd"));
        let cluster = Arc::new(Cluster {
            admin: pki.client("lab-admin", "system:masters"),
            storage: Storage::start(etcd, &desk, layout.relays),
            desk: desk.clone(),
            sandbox,
            pki,
            servers: Mutex::default(),
            floating: Mutex::default(),
        });
        let lab = Lab {
            leases: Leases::observe(cluster.clone()),
            desk,
            cluster,
            failover: Mutex::default(),
            servers_made: AtomicUsize::new(0),
            launch: Launch::new(&layout.release, &layout.flags),
        };
        let servers = lab.make_servers(layout.servers);
        // Servers that find etcd empty race to fill it, and a loser can exit.
        lab.boot(&servers[..1]);
        lab.float_to(&servers[0]);
        lab.boot(&servers[1..]);
        lab.file("admin.conf", &lab.pki().kubeconfig(&lab.cluster.admin, FLOATING));
        let account = json!({"metadata": {"name": "default"}});
        wait_until("the default namespace", secs(30), || {
            lab.api().send("POST", "/api/v1/namespaces/default/serviceaccounts", &account).status == 201
        });
        lab
    }

    /// A directory that has the same path on every host and in the test. It goes with the lab.
    pub fn dir(&self) -> &Path {
        &self.cluster.sandbox.dir
    }

    /// Writes a file in [`Lab::dir`], and returns its path.
    pub fn file(&self, name: &str, content: &str) -> String {
        self.cluster.sandbox.file(name, content)
    }

    pub fn pki(&self) -> &Pki {
        &self.cluster.pki
    }

    /// A bare host at a new address.
    pub fn host(&self, name: &str) -> Host {
        Host::new(&self.cluster.sandbox, name)
    }

    /// A new host with the files of a worker that has joined. Nothing runs on it yet.
    pub fn node(&self, name: &str) -> Node {
        self.join(&self.host(name))
    }

    /// A new node whose kubelet is Ready behind a proxy, and has settled on a healthy backend with its watches open.
    pub fn proxied_node(&self, name: &str) -> (Node, Proxy) {
        let node = self.node(name);
        let proxy = node.start_proxy(&[]);
        proxy.wait_for_healthy(self.sound_servers().len());
        self.wait_for_caches();
        node.start_kubelet(&proxy.kubeconfig(), &[]);
        self.wait_until_settled(&node);
        (node, proxy)
    }

    /// A new node whose kubelet is Ready on the floating address, with its watches open and a Lease.
    pub fn direct_node(&self, name: &str) -> Node {
        let node = self.node(name);
        node.start_kubelet(KUBELET_CONF, &[]);
        self.wait_until_settled(&node);
        // A kubelet whose first renewal comes before its Node exists makes the Lease 10 s later.
        self.leases.wait_until_seen(name, secs(60));
        node
    }

    /// Waits until no server's cache is older than the newest server. A client that lists from such a cache cannot resume
    /// its watch on the newest, which answers 410.
    pub fn wait_for_caches(&self) {
        let version = |server: &Server, path: &str| -> u64 {
            server.api().get(path).json()["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
        };
        let servers = self.sound_servers();
        let [first, _, ..] = &servers[..] else { return };
        let now = version(first, WATCHED_BY_NODES[0]);
        // Each resource has a cache of its own, which etcd moves on only once it has been quiet for a while.
        let is_served = |resource: &&str| servers.iter().all(|it| it.api().get(resource).status != 404);
        for resource in WATCHED_BY_NODES.into_iter().filter(is_served) {
            let cached = format!("{resource}?resourceVersion=0");
            wait_until("the servers' caches", secs(60), || servers.iter().all(|it| version(it, &cached) >= now));
        }
    }

    /// Pods are the last thing that a starting kubelet lists.
    pub fn wait_until_settled(&self, node: &Node) {
        self.wait_until_ready(&node.name);
        wait_until("the kubelet to watch its pods", secs(60), || {
            let mut requests = self.requests(jiff::Timestamp::MIN).into_iter();
            requests.any(|request| {
                request.user == node.user() && request.verb == "watch" && request.uri.starts_with("/api/v1/pods")
            })
        });
    }

    /// Gives any host, a server's too, the files of a node of the host's name.
    pub fn join(&self, host: &Host) -> Node {
        Node::join(self.pki(), host)
    }

    /// The servers that have not been retired, oldest first.
    pub fn servers(&self) -> Vec<Server> {
        self.cluster.servers.lock().unwrap().clone()
    }

    /// The servers that no fault has struck.
    pub fn sound_servers(&self) -> Vec<Server> {
        self.cluster.sound_servers()
    }

    /// The server that answers at `address`, which may be the floating one.
    pub fn server_at(&self, address: &str) -> Server {
        if address == FLOATING.to_string() {
            return self.floating_server();
        }
        let found = self.servers().into_iter().find(|server| server.address().to_string() == address);
        found.unwrap_or_else(|| panic!("no server has the address {address}"))
    }

    /// Starts a server at a new address, with its etcd member if those are stacked, and waits until it is ready.
    pub fn add_server(&self) -> Server {
        self.add_servers(1).remove(0)
    }

    pub fn add_servers(&self, count: usize) -> Vec<Server> {
        let servers = self.make_servers(count);
        self.boot(&servers);
        servers
    }

    fn make_servers(&self, count: usize) -> Vec<Server> {
        let first = self.servers_made.fetch_add(count, Ordering::Relaxed) + 1;
        let hosts: Vec<_> = (first..first + count).map(|number| self.host(&format!("cp-{number}"))).collect();
        self.cluster.storage.provide_for(&hosts);
        hosts.into_iter().map(|host| Server::new(&self.cluster, host, self.launch.clone())).collect()
    }

    fn boot(&self, servers: &[Server]) {
        server::boot(servers);
        self.cluster.servers.lock().unwrap().extend(servers.iter().cloned());
    }

    /// An administrator's client of a sound server. It is far cheaper than kubectl.
    pub fn api(&self) -> Api {
        self.sound_servers().first().expect("every server is struck").api()
    }

    /// Runs kubectl as the administrator against a sound server, and returns what it prints.
    pub fn kubectl(&self, args: &[&str]) -> String {
        let server = format!("--server=https://{}", self.api().address);
        self.desk.run(&[&["kubectl", "--kubeconfig", &self.admin_kubeconfig(), &server], args].concat())
    }

    /// Applies YAML or JSON.
    pub fn apply(&self, manifest: &str) {
        let path = self.file(&format!("manifest-{}.yaml", fastrand::u64(..)), manifest);
        self.kubectl(&["apply", "--validate=false", "-f", &path]);
    }

    /// The path of the administrator's kubeconfig, which names the floating address.
    pub fn admin_kubeconfig(&self) -> String {
        format!("{}/admin.conf", self.dir().display())
    }

    /// Writes a kubeconfig with a new certificate, and returns its path. `group` may be empty.
    pub fn kubeconfig(&self, user: &str, group: &str, server: SocketAddr) -> String {
        let kubeconfig = self.pki().kubeconfig(&self.pki().client(user, group), server);
        self.file(&format!("user-{}.conf", fastrand::u64(..)), &kubeconfig)
    }

    /// Starts a controller manager with kubeadm's keys. Narrow its work with `--controllers=...` in `args`.
    pub fn start_controller_manager(&self, host: &Host, kubeconfig: &str, args: &[&str]) -> Process {
        self.start_controller_manager_of(&Release::under_test(), host, kubeconfig, args)
    }

    pub fn start_controller_manager_of(
        &self,
        release: &Release,
        host: &Host,
        kubeconfig: &str,
        args: &[&str],
    ) -> Process {
        let program = release.program("kube-controller-manager");
        let dir = self.dir().display();
        let line = format!(
            "{program} --kubeconfig={kubeconfig} --secure-port=0 --use-service-account-credentials \
             --root-ca-file={dir}/ca.crt --service-account-private-key-file={dir}/sa.key \
             --cluster-signing-cert-file={dir}/ca.crt --cluster-signing-key-file={dir}/ca.key"
        );
        let gates = if release.has_gates_of_1_35() { &["--feature-gates=WatchListClient=true"][..] } else { &[] };
        host.spawn("controller-manager", &[&words(&line), gates, args].concat())
    }

    /// The status of a Node's Ready condition: `True`, `False` or `Unknown`. `None` before it registers.
    pub fn node_ready(&self, name: &str) -> Option<String> {
        let node = self.api().get(&format!("/api/v1/nodes/{name}")).json();
        let ready = node["status"]["conditions"].as_array()?.iter().find(|condition| condition["type"] == "Ready")?;
        ready["status"].as_str().map(str::to_owned)
    }

    pub fn wait_until_ready(&self, node: &str) {
        wait_until(&format!("{node} to turn Ready"), secs(90), || self.node_ready(node).as_deref() == Some("True"));
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        self.failover = Mutex::default();
        self.leases.stop();
        self.cluster.storage.stop_delays();
        self.cluster.sandbox.close();
    }
}

impl Cluster {
    fn sound_servers(&self) -> Vec<Server> {
        self.servers.lock().unwrap().iter().filter(|server| server.fault().is_none()).cloned().collect()
    }
}

/// Splits a command line that has no quoting.
pub fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}
