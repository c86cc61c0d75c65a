//! What kubeadm, a kubelet or a controller would have made, for tests that run none.

use serde_json::{Value, json};

use super::{Host, Lab, SERVICE, Server};

impl Lab {
    /// Gives each server its Node.
    pub fn register_control_plane(&self) {
        for server in self.servers() {
            assert_eq!(self.api().send("POST", "/api/v1/nodes", &server.node_object(&server.name)).status, 201);
        }
    }

    /// Mounts a service account on `host`, and returns the `env` command that completes a pod's view of the cluster.
    pub fn pod_environment(&self, host: &Host, namespace: &str, account: &str) -> String {
        let token = self.kubectl(&["-n", namespace, "create", "token", account]);
        for (file, content) in [("token", token.trim()), ("ca.crt", &self.pki().ca()), ("namespace", namespace)] {
            host.write(&format!("/run/secrets/kubernetes.io/serviceaccount/{file}"), content);
        }
        format!("env KUBERNETES_SERVICE_HOST={} KUBERNETES_SERVICE_PORT={}", SERVICE.ip(), SERVICE.port())
    }
}

impl Server {
    /// A control-plane Node with this server's address.
    pub fn node_object(&self, name: &str) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": name, "labels": {"node-role.kubernetes.io/control-plane": ""}},
            "status": {"addresses": [{"type": "InternalIP", "address": self.ip}, {"type": "Hostname", "address": name}]},
        })
    }
}
