//! `compare` under real faults, checked against what a real kubelet on the direct connection goes through.

use std::time::Duration;

use serde_json::{Value, json};

use crate::lab::{Fault, Host, KUBELET_CONF, Lab, Process, Signal, binary, secs, sleep_until, wait_until, words};

const FLEET: [(&str, &str); 4] = [("direct-1", "no"), ("direct-2", "no"), ("proxied-1", "yes"), ("proxied-2", "yes")];

#[test]
fn under_storage_loss_only_the_direct_side_stalls_on_one_node_and_across_the_fleet() {
    let lab = Lab::start(2);
    let nodes = FLEET.map(|(name, _)| lab.node(name));
    let proxies = [&nodes[2], &nodes[3]].map(|node| node.start_proxy(&[]));
    for proxy in &proxies {
        proxy.wait_for_healthy(2);
    }
    let victim = proxies[0].active(&lab);
    lab.float_to(&victim);
    let kubeconfigs = [KUBELET_CONF.into(), KUBELET_CONF.into(), proxies[0].kubeconfig(), proxies[1].kubeconfig()];
    for ((node, kubeconfig), (_, label)) in nodes.iter().zip(kubeconfigs).zip(FLEET) {
        node.start_kubelet(&kubeconfig, &[&format!("--node-labels=leasegate={label}")]);
    }
    for (name, _) in FLEET {
        lab.wait_until_ready(name);
        lab.leases.wait_until_seen(name, secs(60));
    }

    // The observer is on the victim too: a server on its own host is the one that it prefers.
    let cohorts = "--direct leasegate=no --proxied leasegate=yes";
    let fleet = Compare::start(&victim, &format!("--fleet --kubeconfig {} {cohorts}", lab.admin_kubeconfig()));
    let local = Compare::start(&nodes[2], &format!("--state-dir {}", proxies[0].state_dir));
    let since = lab.leases.wait_until_due("direct-1");
    lab.strike(Fault::StorageLoss, std::slice::from_ref(&victim));
    sleep_until(since + secs(38));
    let local = local.finish();
    let fleet = fleet.finish();
    assert_direct_side_matches_kubelet(Fault::StorageLoss, &local, lab.leases.longest_gap("direct-1", since));
    for (result, stalled) in [(&local, 1), (&fleet, 2)] {
        assert_eq!(result["verdict"], "proxied_better", "{result:#}");
        let past_grace = json!([result["direct"]["gaps_past_grace"], result["proxied"]["gaps_past_grace"]]);
        assert_eq!(past_grace, json!([stalled, 0]), "{result:#}");
    }
    assert!(worst_gap(&local, "proxied") < 10.0 && worst_gap(&fleet, "proxied") < 15.0, "{local:#}\n{fleet:#}");
    // An observer that stayed on the victim would be blind for all 38 s.
    assert!(fleet["blind_seconds"].as_f64() < Some(30.0), "{fleet:#}");
    eprintln!("fleet: {} Blind for {} s.", fleet["summary"], fleet["blind_seconds"]);
}

#[test]
fn a_drills_figures_agree_with_those_of_the_real_faults() {
    let lab = Lab::start(2);
    let (node, proxy) = lab.proxied_node("proxied");
    lab.leases.wait_until_seen("proxied", secs(60));
    let settle = || {
        wait_until("calm", secs(200), || {
            let budget = proxy.status()["load_budget"].take();
            lab.servers().iter().all(|server| proxy.backend(server)["state"] == "healthy")
                && budget["left"].as_u64() > Some(30)
        });
    };
    for fault in [Fault::StorageLoss, Fault::PowerOff] {
        settle();
        let line = format!("{} drill --fault {fault} --for 15s --json --state-dir {}", binary(), proxy.state_dir);
        let staged: Value = serde_json::from_str(&node.run(&words(&line))).unwrap();

        settle();
        let victim = proxy.active(&lab);
        lab.float_to(&victim);
        let compare = Compare::start(&node, &format!("--state-dir {}", proxy.state_dir));
        std::thread::sleep(secs(2));
        let since = jiff::Timestamp::now();
        lab.strike(fault, std::slice::from_ref(&victim));
        // A drill stages no floating address that moves.
        lab.steer_to(&victim);
        sleep_until(since + secs(15));
        let real = compare.finish();
        lab.heal();
        for side in ["direct", "proxied"] {
            let [staged, real] = [&staged, &real].map(|result| worst_gap(result, side));
            eprintln!("{fault}, {side}: a gap of {staged:.2} s in the drill, and {real:.2} s under the real fault");
            assert!((staged - real).abs() < 1.5, "{fault}, {side}: {staged} s against {real} s");
        }
        assert_eq!(staged["verdict"], real["verdict"]);
    }
}

#[test]
fn the_direct_side_matches_a_kubelet_under_a_power_off() {
    compare_until_the_kubelet_recovers(Fault::PowerOff);
}

#[test]
fn the_direct_side_matches_a_kubelet_under_a_freeze() {
    compare_until_the_kubelet_recovers(Fault::Freeze);
}

#[test]
fn the_direct_side_matches_a_kubelet_when_its_server_terminates() {
    compare_until_the_kubelet_recovers(Fault::Terminate);
}

fn compare_until_the_kubelet_recovers(fault: Fault) {
    let lab = Lab::start(2);
    lab.direct_node("direct");
    let (node, proxy) = lab.proxied_node("proxied");
    lab.leases.wait_until_seen("proxied", secs(60));
    let compare = Compare::start(&node, &format!("--state-dir {}", proxy.state_dir));
    let since = lab.leases.wait_until_due("direct");
    lab.strike(fault, &[lab.floating_server()]);
    // The floating address moves after 5 s. An earlier renewal slipped in ahead of the fault.
    wait_until("the kubelet to recover", secs(90), || lab.leases.renewals("direct").last() > Some(&(since + secs(5))));
    assert_direct_side_matches_kubelet(fault, &compare.finish(), lab.leases.longest_gap("direct", since));
}

/// A kubelet's gap also holds its 10 s pause before the fault, and may hold another after its five tries. On a busy
/// machine its renewal can slip in ahead of the fault, and then the gap is that pause alone.
#[track_caller]
fn assert_direct_side_matches_kubelet(fault: Fault, result: &Value, kubelet_gap: Duration) {
    let measured = worst_gap(result, "direct");
    let real = kubelet_gap.as_secs_f64();
    eprintln!("{fault}: the direct side's gap was {measured:.1} s, and a real kubelet's {real:.1} s");
    assert!(measured > 1.5, "{fault} missed the direct side: {result:#}");
    assert!((real - 25.0..real + 10.0).contains(&measured), "{fault}: {real} s against {result:#}");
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
