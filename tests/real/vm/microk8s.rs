//! Real components, laid out as the MicroK8s snap lays them out. The snap itself is not run.

use base64::prelude::*;
use serde_json::Value;

use super::guest::{Guest, NAME};
use super::worker::LONGEST_GAP;
use crate::lab::{Lab, secs, wait_until, words};
use crate::node::renewals::assert_undisturbed;

const UNIT: &str = "snap.microk8s.daemon-kubelite";
const SNAP: &str = "/var/snap/microk8s";
const CLIENTS: [(&str, &str); 3] = [
    ("kubelet", "leasegate"),
    ("controller-manager", "leasegate-controller-manager"),
    ("scheduler", "leasegate-scheduler"),
];

/// A client certificate as MicroK8s makes them: with no extension, and so of X.509 version 1.
fn certificate(lab: &Lab, subject: &str) -> [(&'static str, String); 2] {
    lab.desk.sh(&format!(
        "cd /run; openssl req -new -newkey rsa:2048 -nodes -keyout key -subj {subject} 2>/dev/null |
         openssl x509 -req -CA {0}/ca.crt -CAkey {0}/ca.key -days 30 -out crt 2>/dev/null
         openssl x509 -in crt -noout -text | grep -q 'Version: 1'",
        lab.dir().display()
    ));
    [("client-certificate-data", "/run/crt"), ("client-key-data", "/run/key")]
        .map(|(key, file)| (key, BASE64_STANDARD.encode(lab.desk.read(file))))
}

fn lay_out(lab: &Lab, guest: &Guest) {
    let put =
        |path: &str, text: &str| guest.sh(&format!("mkdir -p $(dirname {path}); cat >{path} <<'END'\n{text}\nEND"));
    lab.kubectl(&words("-n kube-system create serviceaccount scheduler"));
    lab.kubectl(&words(
        "create clusterrolebinding scheduler --clusterrole=cluster-admin --serviceaccount=kube-system:scheduler",
    ));
    let token = lab.kubectl(&words("-n kube-system create token scheduler"));
    let users = [
        ("kubelet", certificate(lab, &format!("/CN=system:node:{NAME}/O=system:nodes")).to_vec()),
        ("controller", certificate(lab, "/CN=system:kube-controller-manager").to_vec()),
        ("scheduler", vec![("token", token.trim().to_owned())]),
    ];
    for (name, user) in users {
        let user: Vec<_> = user.iter().map(|(key, value)| (*key, value.as_str())).collect();
        // Unlike MicroK8s's, the lab's serving certificates do not name 127.0.0.1.
        let text = lab.pki().kubeconfig_with(&user, ([127, 0, 0, 1], 16443).into());
        put(
            &format!("{SNAP}/1/credentials/{name}.config"),
            &text.replace("    server:", "    tls-server-name: kubernetes\n    server:"),
        );
    }
    let controller = "--secure-port=0\n--leader-elect-lease-duration=60s\n--leader-elect-renew-deadline=30s";
    let kubelet = "--cert-dir=${SNAP_DATA}/certs\n--fail-swap-on=false\n--cgroup-driver=systemd\n--feature-gates=DynamicResourceAllocation=false";
    for (file, kubeconfig, rest) in [
        ("kubelet", "kubelet", kubelet.to_owned()),
        ("kube-controller-manager", "controller", format!("{controller}\n--controllers=ttl")),
        ("kube-scheduler", "scheduler", controller.to_owned()),
    ] {
        put(
            &format!("{SNAP}/1/args/{file}"),
            &format!("--kubeconfig=${{SNAP_DATA}}/credentials/{kubeconfig}.config\n{rest}"),
        );
    }
    let units = "/etc/systemd/system";
    put("/root/kubelite", include_str!("kubelite.sh"));
    put(
        &format!("{units}/{UNIT}.service"),
        "[Service]\nExecStart=bash /root/kubelite\nRestart=on-failure\nTimeoutStopSec=30",
    );
    // On a worker, MicroK8s has a proxy of its own on this port.
    put(&format!("{units}/apiserver-proxy.socket"), "[Socket]\nListenStream=127.0.0.1:16443");
    put(
        &format!("{units}/apiserver-proxy.service"),
        &format!("[Service]\nExecStart=/lib/systemd/systemd-socket-proxyd {}", lab.servers()[0].address()),
    );
    guest.sh(&format!(
        "systemctl disable --now kubelet; rm -r {units}/kubelet.service*; ln -s 1 {SNAP}/current
         systemctl daemon-reload; systemctl start apiserver-proxy.socket {UNIT}"
    ));
}

#[test]
#[ignore = "needs the virtual machine"]
fn on_microk8s() {
    let lab = Lab::start(1);
    let guest = Guest::start(&lab);
    lay_out(&lab, &guest);
    lab.leases.wait_until_seen(NAME, secs(300));
    let args = guest.sh(&format!("cat {SNAP}/current/args/*"));
    let status = |dir: &str| guest.json(&format!("leasegate status --json --exit-code --state-dir /var/lib/{dir}"));
    let wait_for_renewals = || {
        for (_, dir) in CLIENTS {
            let is_renewing = |status: Value| {
                status["state"] == "protected"
                    && status["last_renewal"]["age_seconds"].as_f64().is_some_and(|age| age < 15.0)
            };
            wait_until(&format!("a renewal through {dir}"), secs(300), || {
                std::thread::sleep(secs(3));
                is_renewing(status(dir))
            });
        }
    };
    for (client, _) in CLIENTS {
        guest.sh(&format!("leasegate install --for {client} --timeout 3m"));
    }
    wait_for_renewals();

    let invocation = || guest.sh(&format!("systemctl show -P InvocationID {UNIT}"));
    let before = invocation();
    assert_undisturbed(&lab, NAME, "MicroK8s, an upgrade", LONGEST_GAP, || {
        guest.sh("/lab/newer install --timeout 3m");
    });
    assert_eq!(invocation(), before);

    // snapd stops the service, unlinks `current` while it copies the data, and later removes the old revision.
    guest.sh(&format!(
        "systemctl stop {UNIT}; cd {SNAP}; rm current; cp -a 1 2; sleep 15; ln -s 2 current; rm -r 1; systemctl start {UNIT}"
    ));
    wait_for_renewals();

    guest.sh("leasegate uninstall");
    lab.leases.wait_for_renewals(NAME, 1);
    assert_eq!(guest.sh(&format!("cat {SNAP}/current/args/*; find /etc {SNAP} -name '*leasegate*'")), args);
}
