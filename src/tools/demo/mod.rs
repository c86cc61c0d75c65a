//! Breaks simulated API servers under a direct heartbeat and a proxied one.

mod screen;

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::time::{Instant, interval_at};

use self::screen::{CELL, FAULT_AT, Screen, TimelineRow};
use super::compare::heartbeat::{self, Heartbeat, Writes};
use super::compare::{ComparedSide, Comparison, Measurement, Mode};
use super::mock::{self, Identity, KubeconfigBuilder, MockCluster, MockFault, MockServer};
use super::report::{Report, Window};
use crate::base::backoff::until;
use crate::k8s::credentials::Source;
use crate::policy::classify::LeaseName;
use crate::proxy;
use crate::telemetry::control;
use crate::telemetry::record::BackendState;

const NAMESPACE: &str = "kube-node-lease";
const NODES: [&str; 2] = ["direct", "proxied"];
const PERIOD: Duration = Duration::from_millis(100);
const GRACE: f64 = 50.0;
/// Five seconds, which is how long a typical virtual-address manager takes.
const FAILOVER_AT: usize = FAULT_AT + 15;

const INTRODUCTION: &str = "\
Three SIMULATED API servers are running on loopback. The proxy is the real one.
Two nodes renew their Leases ten times a second. One connects as a kubelet does,
to an address that moves to a sound server 5 s after a fault. The other goes
through leasegate. Three times, the server under both of them will break.
";

struct DemoScenario {
    fault: MockFault,
    description: &'static str,
    cells: usize,
}

const SCENARIOS: [DemoScenario; 3] = [
    DemoScenario {
        fault: MockFault::Terminated,
        description: "is killed. Connections are refused.",
        cells: FAILOVER_AT + 5,
    },
    DemoScenario {
        fault: MockFault::Silent,
        description: "is powered off. Nothing comes back.",
        cells: FAILOVER_AT + 5,
    },
    DemoScenario {
        fault: MockFault::StorageLoss,
        description: "loses its etcd, as in a control-plane rollout.\n    \
                It still answers pings, so a kubelet's connection stays on it.",
        cells: FAULT_AT + 39,
    },
];

struct Demo<'a> {
    cluster: MockCluster,
    identity: Identity,
    direct_kubeconfig: PathBuf,
    state_dir: &'a Path,
    measurement: RefCell<Measurement>,
    screen: Screen,
}

/// Shows the demo on standard output, or on standard error if JSON takes that. `dir` is an empty, private directory.
pub async fn run(dir: &Path, on_stderr: bool) -> anyhow::Result<Comparison> {
    let cluster =
        MockCluster::start(3).await.context("cannot start the simulated servers on 127.0.0.11 to 127.0.0.13")?;
    for node in NODES {
        cluster.put(&mock::lease_path(NAMESPACE, node), mock::lease(NAMESPACE, node, ""));
    }
    let kubeconfig = dir.join("proxied.conf");
    let state_dir = &dir.join("state");
    // Under a node's name, it would look for rotated certificates in this host's /var/lib/kubelet.
    cluster.write_kubeconfig(&kubeconfig, "demo:proxied")?;
    let backends = cluster.addresses().into_iter().map(|at| format!("{at}").parse().ok()).collect::<Option<_>>();
    let proxy = proxy::embed(&kubeconfig, state_dir, backends.context("a simulated server has no address")?).await?;

    let demo = Demo {
        identity: cluster.client_ca().client("demo:direct")?,
        cluster,
        direct_kubeconfig: dir.join("direct.conf"),
        state_dir,
        measurement: RefCell::new(Measurement::new(Mode::Node, "Simulated API servers".into(), GRACE)),
        screen: Screen::new(on_stderr),
    };
    demo.screen.print(INTRODUCTION)?;
    demo.wait_until_healthy().await?;
    demo.screen.print(&format!(
        "    {} renewed    {} not renewed\n",
        demo.screen.cell(true),
        demo.screen.cell(false)
    ))?;
    for (scenario, number) in SCENARIOS.iter().zip(1..) {
        demo.run_scenario(scenario, number).await?;
    }
    proxy.stop().await;

    demo.screen.print("What `leasegate report` makes of the proxy's journal:")?;
    for incident in Report::read(state_dir, Window::default())?.incidents {
        // How each server failed has just been shown.
        let costs = incident.evidence.iter().skip(incident.failures.len());
        let lines: String = costs.map(|line| format!("  - {line}\n")).collect();
        demo.screen.print(&format!("  {}\n{lines}", incident.summary))?;
    }
    Ok(demo.measurement.into_inner().conclude())
}

impl Demo<'_> {
    /// Until all are checked the proxy may yet change servers, and a fault that misses would prove nothing.
    async fn wait_until_healthy(&self) -> anyhow::Result<()> {
        // The call can fail at first too, because the proxy makes its socket in the background.
        until(Duration::from_secs(10), async || {
            let backends = control::status(self.state_dir).await?.backends;
            ensure!(
                backends.len() == self.cluster.servers.len()
                    && backends.iter().all(|b| b.state == BackendState::Healthy),
                "the proxy did not find the simulated servers healthy in 10 s"
            );
            Ok(())
        })
        .await
    }

    async fn run_scenario(&self, scenario: &DemoScenario, number: usize) -> anyhow::Result<()> {
        let heartbeat = |kubeconfig: &Path, side: ComparedSide| {
            let lease = LeaseName { namespace: NAMESPACE.into(), name: NODES[side as usize].into() };
            Heartbeat::new(Source::file(kubeconfig), lease, Writes::Real)
        };
        let mut direct = heartbeat(&self.direct_kubeconfig, ComparedSide::Direct);
        let mut proxied = heartbeat(&self.state_dir.join("kubeconfig"), ComparedSide::Proxied);
        proxied.prepare().await?;
        let victim = self.active().await?;
        self.point_direct_at(&victim)?;
        direct.prepare().await?;

        self.screen.print(&format!(
            "{number}/{} The server {} {}",
            SCENARIOS.len(),
            victim.address(),
            scenario.description
        ))?;
        tokio::select! {
            never = heartbeat::interleave(&self.measurement, [direct, proxied], PERIOD) => match never {},
            result = self.run_script(scenario, &victim) => result?,
        }
        self.measurement.borrow_mut().pause();
        victim.heal()
    }

    async fn run_script(&self, scenario: &DemoScenario, victim: &MockServer) -> anyhow::Result<()> {
        let mut rows = [TimelineRow::default(), TimelineRow::default()];
        let mut ticks = interval_at(Instant::now() + CELL, CELL);
        for cell in 1..=scenario.cells {
            ticks.tick().await;
            let now = self.measurement.borrow().now();
            for (row, side) in rows.iter_mut().zip(ComparedSide::BOTH) {
                let renewed = self.measurement.borrow_mut().tally(side).since(NODES[side as usize]).unwrap_or(now);
                row.push(now - renewed);
            }
            self.screen.show(&rows, scenario.cells)?;
            if cell == FAULT_AT {
                victim.fail(scenario.fault);
            } else if cell == FAILOVER_AT {
                self.fail_over(scenario, victim)?;
            }
        }
        self.screen.finish(&rows, scenario.cells)
    }

    async fn active(&self) -> anyhow::Result<MockServer> {
        let active = control::status(self.state_dir).await?.active;
        active.and_then(|address| self.cluster.server(&address)).context("the proxy has no active backend")
    }

    fn fail_over(&self, scenario: &DemoScenario, victim: &MockServer) -> anyhow::Result<()> {
        // A host that takes over an address resets its old connections. A balancer only steers the new ones.
        if scenario.fault == MockFault::Silent {
            victim.reset_connections();
        }
        let healthy = self.cluster.servers.iter().find(|server| server.address() != victim.address());
        self.point_direct_at(healthy.context("no server is left")?)
    }

    /// The direct heartbeat reads its kubeconfig for each new connection, which stands in for a floating address.
    fn point_direct_at(&self, server: &MockServer) -> anyhow::Result<()> {
        let kubeconfig = KubeconfigBuilder::new(server.address(), self.cluster.server_ca()).certificate(&self.identity);
        Ok(std::fs::write(&self.direct_kubeconfig, kubeconfig.to_string())?)
    }
}
