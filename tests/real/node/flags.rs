//! A kubelet whose flags are not what its files seem to say, or change after the install.

use super::machine::{KUBELET, Machine};
use super::workers::all_stay_ready;
use crate::lab::{KUBELET_CONF, Lab, secs, wait_until};

const OTHER: &str = "/etc/other/kubelet.conf";
const DROP_INS: &str = "/etc/systemd/system/kubelet.service.d";

#[test]
fn the_kubeconfig_that_counts_is_the_one_that_the_kubelet_is_really_given() {
    all_stay_ready(&[
        ("specifier", named_in_a_file_with_a_specifier),
        ("changed", changed),
        ("overridden", overridden),
    ]);
}

fn restart_with(machine: &Machine, file: &str, text: &str) {
    machine.write(OTHER, machine.read(KUBELET_CONF));
    machine.write(file, text);
    machine.sh(&format!("systemctl daemon-reload; systemctl restart {KUBELET}"));
}

fn wait_for_direct(lab: &Lab, machine: &Machine, reason: &str) {
    machine.wait_for_state("direct");
    wait_until("the Node to say why", secs(60), || lab.kubectl(&["describe", "node", &machine.name]).contains(reason));
}

fn assert_installs_for_the_other(machine: &Machine) {
    machine.leasegate(&["install", "--systemd"]);
    assert_eq!(machine.proxy.status()["kubeconfig"], OTHER);
    assert_eq!(machine.state(), "protected");
}

fn named_in_a_file_with_a_specifier(_: &Lab, machine: &Machine) {
    machine.write("/etc/kubelet.flags", format!("KUBELET_EXTRA_ARGS=--kubeconfig={OTHER}\n"));
    restart_with(machine, &format!("{DROP_INS}/20-flags.conf"), "[Service]\nEnvironmentFile=-/etc/%p.flags\n");
    assert_installs_for_the_other(machine);
}

fn changed(lab: &Lab, machine: &Machine) {
    machine.leasegate(&["install", "--systemd"]);
    restart_with(machine, "/etc/default/kubelet", &format!("KUBELET_EXTRA_ARGS=--kubeconfig={OTHER}\n"));
    assert!(!machine.kubelet_is_proxied());
    wait_for_direct(lab, machine, &format!("its --kubeconfig is now {OTHER}"));
    assert_installs_for_the_other(machine);
}

/// By a file that is read after leasegate's own, and holds the flags that the kubelet had before.
fn overridden(lab: &Lab, machine: &Machine) {
    machine.leasegate(&["install", "--systemd"]);
    machine.write("/etc/last", format!("KUBELET_KUBECONFIG_ARGS=--kubeconfig={KUBELET_CONF}\n"));
    restart_with(machine, &format!("{DROP_INS}/zzz.conf"), "[Service]\nEnvironmentFile=/etc/last\n");
    wait_for_direct(lab, machine, "after the proxy's");
}
