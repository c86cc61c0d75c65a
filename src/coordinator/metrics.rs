//! The coordinator's Prometheus metrics.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use prometheus::{GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, Registry, TextEncoder};

use super::cordons::ControlPlaneHost;
use crate::policy::drain::Drain;
use crate::telemetry::admin::AdminPages;
use crate::telemetry::metrics::{BUCKETS, opts, register_build};

#[derive(Clone)]
pub struct CoordinatorMetrics {
    pub reviews: HistogramVec,
    pub pods: IntCounterVec,
    healthy: GaugeVec,
    drained: GaugeVec,
    drains: GaugeVec,
    servers: Arc<Mutex<BTreeMap<SocketAddr, bool>>>,
    registry: Registry,
}

impl CoordinatorMetrics {
    pub fn new() -> prometheus::Result<Self> {
        let registry = Registry::new();
        register_build(&registry)?;
        let gauges = |name, help, label| {
            let gauges = GaugeVec::new(opts(name, help), &[label])?;
            registry.register(Box::new(gauges.clone())).map(|()| gauges)
        };
        let durations = opts("coordinator_webhook_duration_seconds", "How long admission reviews took.");
        let reviews = HistogramVec::new(HistogramOpts::from(durations).buckets(BUCKETS.into()), &["webhook"])?;
        let pods = IntCounterVec::new(opts("coordinator_pods_total", "Pods that asked for a sidecar."), &["result"])?;
        for (webhook, result) in [("cordon", "injected"), ("inject", "left_alone")] {
            reviews.with_label_values(&[webhook]);
            pods.with_label_values(&[result]);
        }
        registry.register(Box::new(reviews.clone()))?;
        registry.register(Box::new(pods.clone()))?;
        Ok(Self {
            healthy: gauges("coordinator_server_healthy", "1 if it passes the lookout's checks.", "server")?,
            drained: gauges("coordinator_server_drained", "1 while it is drained.", "server")?,
            drains: gauges("coordinator_drains", "Drains in force.", "source")?,
            servers: Arc::default(),
            reviews,
            pods,
            registry,
        })
    }

    /// A server that fails soon leaves the cluster's list, and the lookout. It counts as failed while its Node remains.
    pub fn update(&self, mut health: BTreeMap<SocketAddr, bool>, drains: &[Drain], hosts: &[ControlPlaneHost]) {
        let mut servers = self.servers.lock();
        for server in servers.keys() {
            let host = hosts.iter().find(|host| host.addresses.contains(&server.ip()));
            if host.is_some_and(|host| !health.keys().any(|listed| host.addresses.contains(&listed.ip()))) {
                health.insert(*server, false);
            }
        }
        *servers = health;
        self.healthy.reset();
        self.drained.reset();
        for (server, passes) in servers.iter() {
            let label = [server.to_string()];
            self.healthy.with_label_values(&label).set(f64::from(*passes));
            self.drained.with_label_values(&label).set(f64::from(drains.iter().any(|it| it.matches(*server, &[]))));
        }
        let by_cordon = drains.iter().filter(|drain| drain.node.is_some()).count();
        self.drains.with_label_values(&["coordinator"]).set(by_cordon as f64);
        self.drains.with_label_values(&["operator"]).set((drains.len() - by_cordon) as f64);
    }
}

impl AdminPages for CoordinatorMetrics {
    fn metrics(&self) -> anyhow::Result<String> {
        Ok(TextEncoder::new().encode_to_string(&self.registry.gather())?)
    }

    async fn livez(&self) -> anyhow::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_that_has_left_the_list_is_failed_until_its_node_is_gone() {
        let metrics = CoordinatorMetrics::new().unwrap();
        let server: SocketAddr = "192.0.2.1:6443".parse().unwrap();
        let hosts = [ControlPlaneHost { name: "cp-1".into(), cordoned: false, addresses: vec![server.ip()] }];
        let after = |health: &[(SocketAddr, bool)], hosts| {
            metrics.update(health.iter().copied().collect(), &[], hosts);
            let series = format!("leasegate_coordinator_server_healthy{{server=\"{server}\"}} ");
            metrics.metrics().unwrap().lines().find_map(|line| line.strip_prefix(&series)?.parse::<u8>().ok())
        };
        assert_eq!([after(&[(server, true)], &hosts), after(&[], &hosts), after(&[], &[])], [Some(1), Some(0), None]);
    }

    #[test]
    fn the_manual_names_every_series_and_the_rules_name_no_other() {
        let metrics = CoordinatorMetrics::new().unwrap();
        metrics.update([(([192, 0, 2, 1], 6443).into(), true)].into(), &[], &[]);
        let page = metrics.metrics().unwrap();
        for family in page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
            assert!(include_str!("../../docs/metrics.md").contains(&format!("`{family}`")), "{family}");
        }
        let words =
            include_str!("../../deploy/monitoring/alerts.yaml").split(|c: char| !c.is_alphanumeric() && c != '_');
        let named: Vec<_> = words.filter(|word| word.starts_with("leasegate_coordinator_")).collect();
        assert!(!named.is_empty() && named.iter().all(|name| page.contains(&format!("# TYPE {name} "))), "{named:?}");
    }
}
