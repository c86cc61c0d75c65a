//! A registry on the lab's bridge, from which kubelets really pull.

use std::net::SocketAddr;

use super::wait::{secs, wait_until};
use super::{Host, Lab, binary};

/// The name by which nodes know it. No resolver does.
pub const REGISTRY: &str = "registry.lab.invalid";
/// On the desk, which is a lab's first host.
const ADDRESS: &str = "10.77.0.10:5000";

pub struct Registry {
    desk: Host,
}

impl Registry {
    pub fn start(lab: &Lab) -> Registry {
        let store = lab.dir().join("registry");
        let config = format!(
            "version: 0.1\nstorage: {{filesystem: {{rootdirectory: {}}}}}\nhttp: {{addr: '{ADDRESS}'}}\n",
            store.display()
        );
        lab.desk.spawn("registry", &["docker-registry", "serve", &lab.file("registry.yaml", &config)]);
        let address: SocketAddr = ADDRESS.parse().unwrap();
        wait_until("the registry", secs(30), || lab.desk.connect(address).is_ok());
        Registry { desk: lab.desk.clone() }
    }

    /// Pushes an OCI archive as `name`, such as `leasegate:1`, as the manual has an operator do.
    fn push(&self, archive: &str, name: &str) {
        let flags =
            "--quiet --insecure-policy --dest-tls-verify=false --dest-compress-format=gzip --dest-compress-level=1";
        self.desk.sh(&format!("skopeo copy {flags} oci-archive:{archive} docker://{ADDRESS}/{name}"));
    }

    /// Pushes the binary under test as `leasegate:TAG`, after passing it through the command `filter`.
    pub fn push_binary(&self, tag: &str, filter: &str) {
        let leasegate = binary();
        let archive = format!("{}/{tag}.tar", self.desk.sandbox.dir.display());
        self.desk.sh(&format!(
            "cd /run; strip -o stripped {leasegate}; {filter} stripped >{tag}
             {leasegate} image --binary {tag} --name localhost/leasegate:{tag} -o {archive}; rm stripped {tag}"
        ));
        self.push(&archive, &format!("leasegate:{tag}"));
        std::fs::remove_file(archive).unwrap();
    }

    /// The path and the content of the file that sends a node's containerd here.
    pub fn hosts_file() -> (String, String) {
        // containerd 1.6 ignores a file that has no `host` table.
        let content = format!("server = \"http://{ADDRESS}\"\n[host.\"http://{ADDRESS}\"]\n");
        (format!("/etc/containerd/certs.d/{REGISTRY}/hosts.toml"), content)
    }
}
