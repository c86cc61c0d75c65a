//! The ways from a node to the API servers, each on a host of its own with a client-go client in front.

use serde::{Deserialize, Serialize};

use crate::lab::{Client, KUBELET_CONF, Lab, Layout, Node, Process, Proxy, Server, secs, wait_until};
use crate::{meter, parallel};

const LISTEN: &str = "127.0.0.1:7443";
pub const RELAY: &str = "127.0.0.1:7449";
const HAPROXY_GLOBAL: &str = "global\n nbthread 1\n maxconn 4000\n";
const TUNED_CHECK: &str = "check inter 1s fall 2 on-marked-down shutdown-sessions";

/// Indices into figures that are in the order of [`Kind::ALL`].
pub const LEASEGATE: usize = Kind::Leasegate as usize;
pub const DIRECT: usize = Kind::Direct as usize;
pub const HTTP: usize = Kind::HaproxyHttp as usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Leasegate,
    Direct,
    Nginx,
    HaproxyKubespray,
    HaproxyTcp,
    HaproxyHttp,
}

impl Kind {
    /// Figures are kept in this order, so a kind is also an index.
    pub const ALL: [Kind; 6] =
        [Kind::Leasegate, Kind::Direct, Kind::Nginx, Kind::HaproxyKubespray, Kind::HaproxyTcp, Kind::HaproxyHttp];

    pub fn label(self) -> &'static str {
        ["leasegate", "Direct", "nginx", "HAProxy, kubespray", "HAProxy TCP, tuned", "HAProxy HTTP, tuned"]
            [self as usize]
    }
}

/// A lab with a host for each kind. Several parts use it in turn, and each leaves it sound and quiet.
pub struct RaceLab {
    pub lab: Lab,
    nodes: [Node; 6],
}

impl RaceLab {
    pub fn new(layout: Layout) -> RaceLab {
        let mut lab = layout.start();
        lab.leases.stop();
        RaceLab { nodes: Kind::ALL.map(|kind| lab.node(&format!("{kind:?}").to_lowercase())), lab }
    }
}

/// Every contender, running.
pub struct Lineup {
    pub contenders: Vec<Contender>,
    pub proxy: Proxy,
    /// The server that every contender uses first, and then their next choices.
    pub ranking: Vec<Server>,
}

pub struct Contender {
    pub node: Node,
    pub client: Client,
    proxy_process: Option<Process>,
}

impl Lineup {
    /// Starts every contender afresh. leasegate chooses its own server, and the others are pointed at that one.
    pub fn start(RaceLab { lab, nodes }: &RaceLab) -> Lineup {
        nodes[0].sh("rm -rf /var/lib/proxy");
        // One that joins the list later is taken to have just started, and gets no watches for a while.
        wait_until("every server to be listed", secs(90), || {
            lab.servers().iter().all(|asked| {
                let listed = asked.api().get("/api/v1/namespaces/default/endpoints/kubernetes?resourceVersion=0").body;
                lab.servers().iter().all(|server| listed.contains(&format!("\"{}\"", server.ip)))
            })
        });
        let proxy = nodes[0].start_proxy(&["--relay-listen", RELAY]);
        proxy.wait_for_healthy(lab.servers().len());
        let ranking = proxy.ranking(lab);
        lab.float_to(&ranking[0]);
        let start = |(kind, node): (Kind, &Node)| {
            let (proxy_process, kubeconfig) = match kind {
                Kind::Leasegate => (Some(proxy.process().clone()), proxy.kubeconfig()),
                Kind::Direct => (None, KUBELET_CONF.to_owned()),
                _ => (Some(start_peer(lab, kind, node, &ranking)), KUBELET_CONF.to_owned()),
            };
            let server = format!("--server=https://{LISTEN}");
            let mut args = vec!["--kubeconfig", &kubeconfig];
            if !matches!(kind, Kind::Leasegate | Kind::Direct) {
                args.extend([&server, "--tls-server-name=kubernetes.default.svc"]);
            }
            Contender { client: Client::start(node, &node.name, &args), node: node.clone(), proxy_process }
        };
        let contenders = parallel::map(Kind::ALL.into_iter().zip(nodes), start);
        Lineup { contenders, proxy, ranking }
    }
}

impl Contender {
    /// Every process between the client and the servers.
    pub fn pids(&self) -> Vec<u32> {
        self.proxy_process.iter().flat_map(meter::family).collect()
    }
}

impl Drop for Contender {
    fn drop(&mut self) {
        self.client.process.kill();
        // After a failure the lab ends it, and a second panic would end the whole race.
        if let Some(proxy_process) = self.proxy_process.as_ref().filter(|_| !std::thread::panicking()) {
            proxy_process.stop();
        }
    }
}

fn start_peer(lab: &Lab, kind: Kind, node: &Node, servers: &[Server]) -> Process {
    node.write("/run/front.pem", lab.pki().server(&["kubernetes.default.svc"]).pem());
    node.write("/run/node.pem", node.identity.pem());
    let process = if kind == Kind::Nginx {
        node.write("/run/peer.conf", nginx(servers));
        node.spawn("nginx", &["nginx", "-c", "/run/peer.conf", "-e", "stderr"])
    } else {
        node.write("/run/peer.conf", haproxy(kind, servers));
        node.spawn("haproxy", &["haproxy", "-db", "-f", "/run/peer.conf"])
    };
    // A trial connection would take the first server's turn.
    wait_until(&format!("{} to listen", kind.label()), secs(20), || node.run(&["ss", "-Hltn"]).contains(LISTEN));
    process
}

/// kubespray's settings.
fn nginx(servers: &[Server]) -> String {
    let servers: String = servers.iter().map(|server| format!("server {}; ", server.address())).collect();
    format!(
        "load_module /usr/lib/nginx/modules/ngx_stream_module.so;
         daemon off; pid /run/nginx.pid; worker_processes 1;
         events {{ multi_accept on; worker_connections 4000; }}
         stream {{
           upstream api {{ least_conn; {servers} }}
           server {{ listen {LISTEN}; proxy_pass api; proxy_timeout 10m; proxy_connect_timeout 1s; }}
         }}"
    )
}

fn haproxy(kind: Kind, servers: &[Server]) -> String {
    let ca = "ca-file /etc/kubernetes/pki/ca.crt";
    let settings = match kind {
        Kind::HaproxyKubespray => format!(
            "bind {LISTEN}
             timeout connect 30s
             retries 5
             option redispatch
             option httpchk GET /healthz
             default-server check check-ssl verify none inter 15s downinter 15s rise 2 fall 2"
        ),
        Kind::HaproxyTcp => format!(
            "bind {LISTEN}
             timeout connect 1s
             option redispatch 1
             option httpchk GET /readyz
             default-server {TUNED_CHECK} check-ssl verify none"
        ),
        _ => format!(
            "mode http
             bind {LISTEN} ssl crt /run/front.pem {ca} verify required alpn h2,http/1.1
             timeout connect 1s
             retry-on all-retryable-errors
             option redispatch 1
             option http-buffer-request
             http-reuse always
             http-request set-timeout server 1s if {{ path_sub /leases/ }}
             option httpchk GET /readyz
             default-server {TUNED_CHECK} check-alpn http/1.1 ssl crt /run/node.pem {ca} verify required alpn h2"
        ),
    };
    let servers: String =
        servers.iter().map(|server| format!(" server {} {}\n", server.name, server.address())).collect();
    format!(
        "{HAPROXY_GLOBAL}listen api\n balance roundrobin\n timeout client 1h\n timeout server 1h\n {settings}\n{servers}"
    )
}
