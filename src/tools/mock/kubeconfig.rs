//! Kubeconfigs in kubeadm's layout.

use std::fmt;
use std::net::SocketAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::pki::{Authority, Identity};

/// Displays as YAML. `cluster` and `user` are objects with the kubeconfig's own keys.
#[derive(Clone)]
pub struct KubeconfigBuilder {
    pub cluster: Value,
    pub user: Value,
}

impl KubeconfigBuilder {
    pub fn new(server: SocketAddr, ca: &Authority) -> Self {
        let ca = BASE64_STANDARD.encode(ca.pem());
        Self {
            cluster: json!({"server": format!("https://{server}"), "certificate-authority-data": ca}),
            user: json!({}),
        }
    }

    pub fn certificate(self, identity: &Identity) -> Self {
        self.user(json!({
            "client-certificate-data": BASE64_STANDARD.encode(&identity.chain),
            "client-key-data": BASE64_STANDARD.encode(&identity.key),
        }))
    }

    pub fn user(self, user: Value) -> Self {
        Self { user, ..self }
    }
}

impl fmt::Display for KubeconfigBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let block = |object: &Value| -> String {
            object.as_object().into_iter().flatten().map(|(key, value)| format!("    {key}: {value}\n")).collect()
        };
        writeln!(f, "apiVersion: v1\nkind: Config\ncurrent-context: default-context\npreferences: {{}}")?;
        write!(f, "clusters:\n- name: default-cluster\n  cluster:\n{}", block(&self.cluster))?;
        writeln!(f, "contexts:\n- name: default-context\n  context:")?;
        writeln!(f, "    cluster: default-cluster\n    namespace: default\n    user: default-auth")?;
        write!(f, "users:\n- name: default-auth\n  user:\n{}", block(&self.user))
    }
}
