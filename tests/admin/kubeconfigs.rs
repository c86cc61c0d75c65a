//! An administrator's commands take whatever kubeconfig kubectl takes, as the same user.

use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;

use base64::prelude::*;
use leasegate::mock::KubeconfigBuilder;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::*;

impl AdminRig {
    fn write(&self, name: &str, text: impl ToString) {
        let path = self.dir.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, text.to_string()).unwrap();
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o700)).unwrap();
    }

    fn with_user(&self, user: Value) -> KubeconfigBuilder {
        KubeconfigBuilder::new(self.cluster.servers[0].address(), self.cluster.server_ca()).user(user)
    }

    /// Every request must be that user's. Returns what the command wrote to standard error.
    async fn assert_acts_as(&self, user: &str, variables: &[(&str, &str)], flags: &str) -> String {
        self.cluster.clear_log();
        let output = self.run_with(variables, format!("status --fleet -o json {flags}").trim()).await;
        assert!(output.status.success() && serde_json::from_slice::<Value>(&output.stdout).is_ok(), "{output:?}");
        let users: Vec<_> = self.cluster.seen(|_| true).into_iter().map(|request| request.user).collect();
        assert!(!users.is_empty() && users.iter().all(|seen| seen.as_deref() == Some(user)), "{users:?}");
        String::from_utf8(output.stderr).unwrap()
    }
}

#[tokio::test]
async fn a_list_is_merged_a_context_is_chosen_and_the_home_directory_is_the_default() {
    let rig = AdminRig::new(1).await;
    let user = |name| json!({"name": name, "user": {"token": rig.cluster.token(name)}});
    let context = |name| json!({"name": name, "context": {"cluster": "c", "user": name}});
    let clusters = json!({"clusters": [{"name": "c", "cluster": rig.with_user(json!({})).cluster}]});
    rig.write("clusters", format!("\u{feff}{clusters:#}\n").replace('\n', "\r\n"));
    let users =
        json!({"users": [user("a"), user("b")], "contexts": [context("a"), context("b")], "current-context": "a"});
    rig.write("users", format!("{users}\n---\n"));
    let list = [("KUBECONFIG", "absent:clusters::users")];
    rig.assert_acts_as("a", &list, "").await;
    rig.assert_acts_as("b", &list, "--context b").await;
    let said = String::from_utf8(rig.run_with(&list, "status --fleet --context c").await.stderr).unwrap();
    assert!(said.contains("one of: a, b"), "{said}");

    rig.write(".kube/config", rig.with_user(json!({"token": rig.cluster.token("home")})));
    rig.assert_acts_as("home", &[], "").await;
}

#[tokio::test]
async fn a_plugin_may_talk_to_the_user_and_yield_a_token_or_a_certificate_and_oidc_works() {
    let rig = AdminRig::new(1).await;
    let identity = rig.cluster.client_ca().client("certified").unwrap();
    let version = "client.authentication.k8s.io/v1";
    for (user, status) in [
        ("bearer", json!({"token": rig.cluster.token("bearer")})),
        ("certified", json!({"clientCertificateData": identity.chain, "clientKeyData": identity.key})),
    ] {
        rig.write("credential", json!({"apiVersion": version, "kind": "ExecCredential", "status": status}));
        let script = "echo Enter the code 4711 >&2; /bin/cat credential";
        let exec =
            json!({"apiVersion": version, "command": "/bin/sh", "args": ["-c", script], "interactiveMode": "Never"});
        rig.write("plugged", rig.with_user(json!({"exec": exec})));
        let said = rig.assert_acts_as(user, &[], "--kubeconfig plugged").await;
        // kube runs a plugin a second time to take its certificate.
        assert_eq!(said.matches("4711").count(), if user == "bearer" { 1 } else { 2 });
    }

    let claims = BASE64_URL_SAFE_NO_PAD.encode(json!({"exp": 99_999_999_999_u64}).to_string());
    let token = format!("e30.{claims}.e30");
    rig.write("oidc", rig.with_user(json!({"auth-provider": {"name": "oidc", "config": {"id-token": token}}})));
    rig.cluster.clear_log();
    rig.run("status --fleet --kubeconfig oidc").await;
    assert_eq!(rig.cluster.seen(|_| true)[0].headers["authorization"], format!("Bearer {token}"));
}

#[tokio::test]
async fn the_doctor_impersonates_on_every_server() {
    let rig = AdminRig::new(2).await;
    rig.write("kubeconfig", rig.with_user(json!({"token": rig.cluster.token("admin"), "as": "b", "as-groups": ["c"]})));
    assert_eq!(rig.doctor("").await, (0, Vec::new()));
    for request in rig.cluster.seen(|_| true) {
        assert!(request.headers["impersonate-user"] == "b" && request.headers["impersonate-group"] == "c");
    }
}

/// An HTTP proxy that leads to `server` alone, whose name only it knows.
async fn bastion(server: SocketAddr) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                let mut stream = BufReader::new(stream);
                let mut head = String::new();
                while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await.ok()? > 0 {}
                head.starts_with("CONNECT api.invalid:443 ").then_some(())?;
                stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.ok()?;
                tokio::io::copy_bidirectional(&mut stream, &mut TcpStream::connect(server).await.ok()?).await.ok()
            });
        }
    });
    address
}

#[tokio::test]
async fn through_a_bastion_the_doctor_says_which_servers_it_could_not_reach() {
    let rig = AdminRig::new(2).await;
    let mut kubeconfig = rig.with_user(json!({"token": rig.cluster.token("admin")}));
    kubeconfig.cluster["server"] = "https://api.invalid".into();
    kubeconfig.cluster["tls-server-name"] = "kubernetes.default.svc".into();
    kubeconfig.cluster["proxy-url"] = format!("http://{}", bastion(rig.cluster.servers[0].address()).await).into();
    rig.write("kubeconfig", kubeconfig);
    rig.assert_acts_as("admin", &[], "--kubeconfig kubeconfig").await;
    let (exit, findings) = rig.doctor("").await;
    assert!(exit == 3 && findings.iter().all(|finding| finding.starts_with("server_hidden")), "{findings:?}");
}
