//! What an operator does to a node with no SSH.

use super::fleet::{Fleet, INSTALLERS};
use super::operator::Image;
use crate::lab::{Lab, Signal, binary, secs, signal, wait_for, wait_until, words};

#[test]
fn a_node_is_asked_drilled_and_waited_for_as_a_pod_and_as_a_unit() {
    let lab = Lab::start(2);
    let fleet = Fleet::start(&lab, 1, &[Image::Good]);
    let (operator, machine) = (&fleet.operator, &fleet.machines[0]);
    fleet.install();
    lab.register_control_plane();

    let in_pod = lab.kubectl(&words("-n kube-system exec leasegate-worker-1 -- /leasegate status"));
    assert_eq!(in_pod.lines().next(), machine.leasegate(&["status"]).lines().next());
    signal(machine.proxy_pid().unwrap(), Signal::KILL);
    wait_until("the restart to be counted", secs(90), || machine.metrics().contains("\nleasegate_restarts_total 1"));

    for run_as in ["pod", "unit"] {
        operator.helm(&format!("upgrade leasegate CHART --reuse-values --set runAs={run_as}"));
        operator.wait_for_rollout(INSTALLERS, 1);
        machine.wait_for_state("protected");
        machine.wait_for_healthy_servers(&lab);
        let table = operator.leasegate("status --node worker-1");
        assert!(table.starts_with("protected") && table.contains("in use"), "{table}");
        fleet.assert_undisturbed("a drill", || {
            let result = operator.leasegate("drill --node worker-1 --for 15s");
            eprintln!("{table}\n{result}");
            assert!(result.contains("The fault was staged"), "{result}");
        });

        machine.wait_for_healthy_servers(&lab);
        let server = machine.proxy.active(&lab);
        let said = operator.leasegate(&format!("drain {} --wait", server.name));
        assert!(said.contains("1 of 1 node left") && machine.proxy.watches_on(&lab, &server) == 0, "{said}");
        eprintln!("{said}\n{}", operator.leasegate("status --fleet"));
        assert_eq!(operator.status()["drains"][0]["address"], server.address().to_string());
        operator.leasegate(&format!("undrain {}", server.name));
    }
    let verdicts: Vec<_> = operator.json("report --fleet")["incidents"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["verdict"].clone())
        .collect();
    assert!(!verdicts.contains(&"backend_failed".into()), "{verdicts:?}");

    // With no other server, the node stays.
    operator.leasegate("drain cp-1");
    let line = format!("{} drain cp-2 --wait --timeout 5s --kubeconfig {}", binary(), lab.admin_kubeconfig());
    wait_until("the node to be on cp-2", secs(30), || machine.proxy.active(&lab).name == "cp-2");
    let named = |server: &str| {
        let output = lab.desk.output(&words(&line.replace("cp-2", server)));
        output.status.code() == Some(3) && String::from_utf8_lossy(&output.stdout).contains("Not left: worker-1")
    };
    assert!(named("cp-2") || named("cp-1"));
}

#[test]
fn helm_does_not_uninstall_in_silence_after_a_removal_that_has_stopped() {
    let lab = Lab::start(1);
    let fleet = Fleet::start(&lab, 1, &[Image::Good]);
    let (operator, machine) = (&fleet.operator, &fleet.machines[0]);
    fleet.install();
    // A client of the relay's port, as kube-proxy would be.
    let watch = "kubectl --kubeconfig /etc/kubernetes/kubelet.conf --server https://127.0.0.1:7449 \
                 --tls-server-name kubernetes get services --watch";
    machine.spawn("other-client", &words(watch));
    wait_until("its connection", secs(30), || machine.leasegate(&["status"]).contains("1 connection"));
    operator.helm("upgrade leasegate CHART --reuse-values --set state=removed");
    wait_for("the removal to stop", secs(300), || operator.stopped_rollout());
    let run = |line: String| lab.desk.output(&words(&format!("{line} --kubeconfig {}", lab.admin_kubeconfig())));
    assert_eq!(run(format!("{} status --fleet --exit-code", binary())).status.code(), Some(7));

    let refusal = run("helm uninstall leasegate".into());
    let said = String::from_utf8_lossy(&refusal.stdout) + String::from_utf8_lossy(&refusal.stderr);
    eprintln!("{said}");
    assert!(!refusal.status.success() && said.contains("still-be-on-the-nodes"), "{said}");

    operator.helm("rollback leasegate 2");
    operator.helm("upgrade leasegate CHART --reuse-values --set removal.strandCallers=true");
    operator.wait_for_rollout("leasegate-remover", 1);
    operator.helm("uninstall leasegate");
    assert!(!machine.kubelet_is_proxied());
}
