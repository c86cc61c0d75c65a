//! One kube-apiserver on a host of its own.

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::{Arc, Mutex};

use super::wait::{secs, wait_until};
use super::{Api, Cluster, Fault, Host, Process, Release, audit, words};

/// A boot takes both cores, so it runs below the priority of the other labs.
const BOOT_NICENESS: i32 = 10;
const ETCD_FLAG: &str = "--etcd-servers=";

#[derive(Clone)]
pub struct Server {
    host: Host,
    api: Api,
    standard_flags: String,
    launch: Arc<Mutex<Launch>>,
    process: Arc<Mutex<Option<Process>>>,
    pub(super) fault: Arc<Mutex<Option<Fault>>>,
}

/// What a server runs when it next boots.
#[derive(Clone)]
pub(super) struct Launch {
    release: Release,
    /// They come last, so they override the lab's own.
    flags: Vec<String>,
}

impl Launch {
    pub fn new(release: &Release, flags: &[&str]) -> Launch {
        Launch { release: release.clone(), flags: flags.iter().map(|flag| flag.to_string()).collect() }
    }
}

impl Server {
    pub(super) fn new(cluster: &Cluster, host: Host, launch: Launch) -> Server {
        host.write("/etc/kubernetes/pki/apiserver.pem", cluster.pki.api_server(&host.name, host.ip).pem());
        host.write("/etc/kubernetes/pki/kubelet-client.pem", cluster.admin.pem());
        host.write("/etc/kubernetes/audit.yaml", audit::POLICY);
        let dir = cluster.sandbox.dir.display();
        let pki = "/etc/kubernetes/pki";
        let standard_flags = format!(
            "--advertise-address={} --etcd-servers=http://{} --service-cluster-ip-range=10.77.1.0/24 \
             --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction --allow-privileged \
             --enable-bootstrap-token-auth --client-ca-file={dir}/ca.crt \
             --tls-cert-file={pki}/apiserver.pem --tls-private-key-file={pki}/apiserver.pem \
             --kubelet-client-certificate={pki}/kubelet-client.pem --kubelet-client-key={pki}/kubelet-client.pem \
             --kubelet-preferred-address-types=InternalIP --service-account-issuer=https://kubernetes.default.svc \
             --service-account-key-file={dir}/sa.key --service-account-signing-key-file={dir}/sa.key \
             --audit-policy-file=/etc/kubernetes/audit.yaml --audit-log-maxsize=4000 --audit-log-path={}",
            host.ip,
            cluster.storage.endpoint_for(&host),
            audit::path(&host).display(),
        );
        let api = Api::new(&cluster.desk, (host.ip, 6443).into(), &cluster.pki.ca(), Some(&cluster.admin));
        let launch = Arc::new(launch.into());
        Server { host, api, standard_flags, launch, process: Arc::default(), fault: Arc::default() }
    }

    pub(super) fn set_launch(&self, launch: Launch) {
        *self.launch.lock().unwrap() = launch;
    }

    fn start(&self) -> Process {
        let launch = self.launch.lock().unwrap();
        let program = launch.release.program("kube-apiserver");
        let mut argv = vec![program.as_str()];
        // A flag that takes a list would add to the lab's own.
        let is_overridden =
            |own: &&str| launch.flags.iter().any(|flag| flag.starts_with(ETCD_FLAG)) && own.starts_with(ETCD_FLAG);
        argv.extend(words(&self.standard_flags).into_iter().filter(|own| !is_overridden(own)));
        argv.extend(launch.flags.iter().map(String::as_str));
        self.spawn("apiserver", &argv)
    }

    pub fn address(&self) -> SocketAddr {
        self.api.address
    }

    /// An administrator's client of this server.
    pub fn api(&self) -> Api {
        self.api.clone()
    }

    pub fn process(&self) -> Process {
        self.process.lock().unwrap().clone().unwrap()
    }

    pub fn fault(&self) -> Option<Fault> {
        *self.fault.lock().unwrap()
    }

    pub fn is_ready(&self) -> bool {
        let mut api = self.api();
        api.timeout = secs(5);
        api.try_get("/readyz").is_ok_and(|reply| reply.status == 200)
    }

    /// Makes one linearizable read, which waits while etcd has no leader.
    pub fn reads_storage(&self) -> bool {
        let absent = self.api.try_get("/apis/coordination.k8s.io/v1/namespaces/default/leases/absent");
        absent.is_ok_and(|reply| reply.status == 404)
    }
}

impl Deref for Server {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

pub(super) fn boot(servers: &[Server]) {
    for server in servers {
        let process = server.start();
        process.renice(BOOT_NICENESS);
        *server.process.lock().unwrap() = Some(process);
    }
    for server in servers {
        wait_until(&format!("{} to be ready", server.name), secs(150), || {
            assert!(server.process().is_running(), "the API server of {} exited", server.name);
            server.is_ready()
        });
    }
    for server in servers {
        server.process().renice(0);
    }
}
