use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::lab::{Fault, Host, KUBELET_CONF, Lab, Process, Signal, binary, secs, wait_until};

const FLEET: [(&str, &str); 4] = [("direct-1", "no"), ("direct-2", "no"), ("proxied-1", "yes"), ("proxied-2", "yes")];

#[test]
fn compare_shows_the_direct_side_suffering_what_a_real_kubelet_does_and_the_proxied_side_not() {
    let lab = Lab::start(3);
    let nodes = FLEET.map(|(name, _)| lab.node(name));
    let proxies = [&nodes[2], &nodes[3]].map(|node| node.start_proxy(&[]));
    proxies.iter().for_each(|proxy| proxy.wait_for_healthy(3));
    let victim = proxies[0].active(&lab);
    lab.float_to(&victim);
    let kubeconfigs = [KUBELET_CONF.into(), KUBELET_CONF.into(), proxies[0].kubeconfig(), proxies[1].kubeconfig()];
    for ((node, kubeconfig), (_, label)) in nodes.iter().zip(kubeconfigs).zip(FLEET) {
        node.start_kubelet(&kubeconfig, &[&format!("--node-labels=leasegate={label}")]);
    }
    for (name, _) in FLEET {
        lab.wait_until_ready(name);
        lab.leases.wait_until_seen(name, secs(30));
    }
    let on_node = || Compare::start(&nodes[2], &format!("--state-dir {}", proxies[0].state_dir));

    // The observer is on the victim too: a server on its own host is the one that it prefers.
    let cohorts = "--direct leasegate=no --proxied leasegate=yes";
    let fleet = Compare::start(&victim, &format!("--fleet --kubeconfig {} {cohorts}", lab.admin_kubeconfig()));
    let local = on_node();
    let since = lab.leases.wait_until_due("direct-1");
    lab.strike(Fault::StorageLoss, std::slice::from_ref(&victim));
    wait_until("the stall to last", secs(60), || Timestamp::now() > since + secs(38));
    let local = local.finish();
    let fleet = fleet.finish();
    suffers_as_a_kubelet(Fault::StorageLoss, &local, lab.leases.longest_gap("direct-1", since));
    for (result, stalled) in [(&local, 1), (&fleet, 2)] {
        assert_eq!(result["verdict"], "proxied_better", "{result:#}");
        let past_grace = json!([result["direct"]["gaps_past_grace"], result["proxied"]["gaps_past_grace"]]);
        assert_eq!(past_grace, json!([stalled, 0]), "{result:#}");
    }
    assert!(worst_gap(&local, "proxied") < 5.0 && worst_gap(&fleet, "proxied") < 15.0, "{local:#}\n{fleet:#}");
    assert!(fleet["blind_seconds"].as_f64() < Some(20.0), "{fleet:#}");
    eprintln!("fleet: {} Blind for {} s.", fleet["summary"], fleet["blind_seconds"]);

    [&nodes[1], &nodes[3]].iter().for_each(|node| node.kubelet().kill());
    lab.float_to(&victim);
    for fault in [Fault::PowerOff, Fault::Freeze, Fault::Terminate] {
        lab.heal();
        // A kubelet that has not sent since the address moved is not yet on its new holder.
        if fault == Fault::PowerOff {
            lab.leases.wait_for_renewals("direct-1", 1);
        }
        let local = on_node();
        let since = lab.leases.wait_until_due("direct-1");
        lab.strike(fault, &[lab.floating_server()]);
        let resumed = || lab.leases.renewals("direct-1").iter().any(|time| *time > since + secs(5));
        wait_until("the kubelet to recover", secs(90), resumed);
        suffers_as_a_kubelet(fault, &local.finish(), lab.leases.longest_gap("direct-1", since));
    }
}

/// A kubelet's gap also holds its 10 s pause before the fault, and may hold another after its five tries. On a busy
/// machine its renewal can slip in ahead of the fault, and then the gap is that pause alone.
#[track_caller]
fn suffers_as_a_kubelet(fault: Fault, result: &Value, kubelets: Duration) {
    let ours = worst_gap(result, "direct");
    let kubelets = kubelets.as_secs_f64();
    eprintln!("{fault}: the direct side's gap was {ours:.1} s, and a real kubelet's {kubelets:.1} s");
    assert!(
        ours > 1.5 && (kubelets - 25.0..kubelets + 4.0).contains(&ours),
        "{fault}: {kubelets} s against {result:#}"
    );
}

fn worst_gap(result: &Value, side: &str) -> f64 {
    result[side]["worst_gap_seconds"].as_f64().unwrap()
}

struct Compare {
    host: Host,
    process: Process,
}

impl Compare {
    fn start(host: &Host, arguments: &str) -> Self {
        let leasegate = binary();
        host.write("/run/compare.log", "");
        let line =
            format!("exec {leasegate} compare --json --grace 17s {arguments} >/run/compare.json 2>/run/compare.log");
        let process = host.spawn("compare", &["sh", "-c", &line]);
        wait_until("compare to start", secs(40), || {
            assert!(process.is_running(), "{}", host.read("/run/compare.log"));
            host.read("/run/compare.log").contains("Measuring")
        });
        Self { host: host.clone(), process }
    }

    fn finish(self) -> Value {
        self.process.signal(Signal::INT);
        assert!(self.process.wait(secs(20)).success(), "{}", self.host.read("/run/compare.log"));
        serde_json::from_str(&self.host.read("/run/compare.json")).unwrap()
    }
}
