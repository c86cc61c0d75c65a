//! Which servers `drain` takes for the whole cluster.

use crate::*;

const DRAINS: &str = "/api/v1/namespaces/kube-system/configmaps/leasegate-drains";

#[tokio::test]
async fn what_is_no_server_is_refused_with_the_list_unless_it_is_forced() {
    let rig = AdminRig::new(2).await;
    for near_miss in ["192.0.2.99:6443", "cp3:6443", "cp-3", "127.0.0.1:1"] {
        let output = rig.run(&format!("drain {near_miss} --kubeconfig kubeconfig")).await;
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && said.contains(&rig.address(1)), "{near_miss}: {output:?}");
    }
    assert_eq!(rig.cluster.get(DRAINS), None);
    assert!(rig.run("drain 192.0.2.99:6443 --kubeconfig kubeconfig --force").await.status.success());
    assert!(rig.cluster.get(DRAINS).unwrap().to_string().contains("192.0.2.99:6443"));
}

#[tokio::test]
async fn a_bare_drain_means_this_node_whatever_the_environment_and_the_doctor_shows_the_clusters() {
    let rig = AdminRig::new(2).await;
    let line = format!("drain {}", rig.address(1));
    let output = rig.run_with(&[("KUBECONFIG", "kubeconfig")], &format!("{line} --state-dir none")).await;
    assert!(!output.status.success() && rig.cluster.seen(|_| true).is_empty(), "{output:?}");

    assert!(rig.run_with(&[("KUBECONFIG", "kubeconfig")], &format!("{line} --fleet")).await.status.success());
    let text = String::from_utf8(rig.run("doctor --kubeconfig kubeconfig").await.stdout).unwrap();
    assert!(
        text.lines().any(|line| line.contains(&rig.address(1)) && line.contains("drained by the operator")),
        "{text}"
    );
}
