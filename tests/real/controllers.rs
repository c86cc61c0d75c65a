//! The real controller manager, behind the proxy and beside it.

use std::io::{BufRead, BufReader, Write};
use std::time::Duration;

use jiff::Timestamp;
use rustls::{ClientConnection, StreamOwned};
use serde_json::Value;

use crate::lab::*;

const MANAGER: &str = "kube-controller-manager";
const SYSTEM_LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
/// client-go gives up its leadership after this long without a renewal.
const RENEW_DEADLINE: Duration = secs(10);

#[test]
fn under_watch_stall_only_the_direct_manager_condemns_a_healthy_node() {
    let direct = side_by_side(Fault::WatchStall);
    assert!(direct.stayed_leader && direct.healthy_marked_after.is_some(), "{direct:?}");
}

#[test]
fn under_storage_loss_only_the_direct_manager_loses_its_leadership() {
    let direct = side_by_side(Fault::StorageLoss);
    assert!(!direct.stayed_leader && direct.dead_marked_after.is_none(), "{direct:?}");
}

/// Whether the direct one survives is a race between its retries and the floating address, so that is only recorded.
#[test]
fn under_power_off_the_manager_behind_the_proxy_keeps_working() {
    side_by_side(Fault::PowerOff);
}

#[derive(Debug)]
struct ManagerOutcome {
    stayed_leader: bool,
    longest_leader_gap: Duration,
    /// Counted from its last renewal.
    dead_marked_after: Option<Duration>,
    /// Counted from the fault.
    healthy_marked_after: Option<Duration>,
}

/// Runs two clusters that differ only in the manager's connection, checks the proxied one, and returns the other.
fn side_by_side(fault: Fault) -> ManagerOutcome {
    let (proxied, direct) = std::thread::scope(|scope| {
        let name = format!("{}-direct", std::thread::current().name().unwrap());
        let direct = std::thread::Builder::new().name(name).spawn_scoped(scope, || incident(fault, false)).unwrap();
        (incident(fault, true), direct.join().unwrap())
    });
    println!("{fault}, proxied: {proxied:?}\n{fault}, direct:  {direct:?}");
    assert!(proxied.stayed_leader && proxied.longest_leader_gap < RENEW_DEADLINE);
    assert_eq!(proxied.healthy_marked_after, None);
    // The node controller looks every 5 s.
    let grace = Release::under_test().node_grace();
    assert!(proxied.dead_marked_after.is_some_and(|after| (grace..grace + secs(20)).contains(&after)));
    direct
}

/// Strikes the manager's server, and kills one of two kubelets at that moment.
fn incident(fault: Fault, proxied: bool) -> ManagerOutcome {
    let servers = if proxied { 3 } else { 2 };
    let lab = if fault == Fault::WatchStall { Lab::with_relays(servers) } else { Lab::start(servers) };
    let [healthy, dead] = ["healthy", "dead"].map(|name| lab.node(name));
    for node in [&healthy, &dead] {
        node.start_kubelet(&node.start_proxy(&[]).kubeconfig(), &[]);
    }
    // As under kubeadm, it runs beside its server, except where that would power it off too.
    let local = lab.servers().remove(0);
    let (host, server) = match fault {
        Fault::PowerOff => (lab.host("manager"), FLOATING),
        _ => (Host::clone(&local), local.address()),
    };
    let identity = lab.pki().client("system:kube-controller-manager", "");
    let own = lab.file("manager.conf", &lab.pki().kubeconfig(&identity, server));
    let proxy = proxied.then(|| Proxy::start(&host, "manager-proxy", &["--kubeconfig", &own]));
    if let Some(proxy) = &proxy {
        proxy.wait_for_healthy(servers);
    }
    let kubeconfig = proxy.as_ref().map_or(own, Proxy::kubeconfig);
    let manager = lab.start_controller_manager(&host, &kubeconfig, &["--controllers=nodelifecycle"]);
    for node in [&healthy, &dead] {
        lab.wait_until_ready(&node.name);
        // The node controller lifts the taint that a node is born with.
        wait_until("the node controller", secs(90), || node_object(&lab, &node.name)["spec"]["taints"].is_null());
        lab.leases.wait_until_seen(&node.name, secs(30));
    }
    let ready_since = ready_condition(&lab, "healthy")["lastTransitionTime"].clone();

    let victim = proxy.as_ref().map_or(local.clone(), |proxy| proxy.active(&lab));
    let strike = || {
        dead.kubelet().kill();
        lab.strike(fault, std::slice::from_ref(&victim));
        Timestamp::now()
    };
    let struck = match &proxy {
        Some(proxy) if fault == Fault::WatchStall => assert_watch_resumes(&host, &proxy.api(Some(&identity)), strike),
        _ => strike(),
    };

    let grace = Release::under_test().node_grace();
    let mut dead_marked_after = None;
    let mut healthy_marked_after = None;
    let since = |time: Timestamp| Timestamp::now().duration_since(time).unsigned_abs();
    wait_until("the node controller's verdicts", secs(120), || {
        if ready_condition(&lab, "dead")["status"] != "True" {
            dead_marked_after.get_or_insert(since(*lab.leases.renewals("dead").last().unwrap()));
        }
        let healthy = ready_condition(&lab, "healthy");
        if healthy["status"] != "True" || healthy["lastTransitionTime"] != ready_since {
            healthy_marked_after.get_or_insert(since(struck));
        }
        let awaited = fault == Fault::WatchStall && !proxied && healthy_marked_after.is_none();
        let settled = !awaited && dead_marked_after.is_some() && since(struck) > grace + secs(8);
        settled || !manager.is_running() || since(struck) > grace + secs(20)
    });
    ManagerOutcome {
        stayed_leader: manager.is_running(),
        longest_leader_gap: lab.leases.longest_gap(MANAGER, struck),
        dead_marked_after,
        healthy_marked_after,
    }
}

/// Holds a watch on the manager's Lease, as the manager, across `strike`. Returns what `strike` does.
fn assert_watch_resumes(host: &Host, api: &Api, strike: impl Fn() -> Timestamp) -> Timestamp {
    let mut version = "0".to_owned();
    let mut struck = None;
    for _ in 0..10 {
        let socket = host.connect(api.address).unwrap();
        socket.set_read_timeout(Some(secs(30))).unwrap();
        let mut stream =
            StreamOwned::new(ClientConnection::new(api.tls.clone(), api.address.ip().into()).unwrap(), socket);
        let path =
            format!("{SYSTEM_LEASES}?watch=true&fieldSelector=metadata.name%3D{MANAGER}&resourceVersion={version}");
        write!(stream, "GET {path} HTTP/1.0\r\nHost: {}\r\n\r\n", api.address).unwrap();
        let lines = BufReader::new(stream).lines().map_while(Result::ok);
        for event in lines.filter_map(|line| serde_json::from_str::<Value>(&line).ok()) {
            version = event["object"]["metadata"]["resourceVersion"].as_str().expect("a Lease").to_owned();
            let renewed: Timestamp = event["object"]["spec"]["renewTime"].as_str().unwrap().parse().unwrap();
            let struck = *struck.get_or_insert_with(&strike);
            if renewed > struck {
                return struck;
            }
        }
        assert!(struck.is_none_or(|struck| Timestamp::now() < struck + secs(30)), "the watch stayed deaf");
    }
    panic!("the watch keeps ending");
}

fn node_object(lab: &Lab, name: &str) -> Value {
    lab.api().get(&format!("/api/v1/nodes/{name}")).json()
}

fn ready_condition(lab: &Lab, node: &str) -> Value {
    let conditions = &node_object(lab, node)["status"]["conditions"];
    conditions.as_array().unwrap().iter().find(|condition| condition["type"] == "Ready").unwrap().clone()
}
