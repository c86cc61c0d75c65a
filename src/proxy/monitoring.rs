//! What the proxy says about itself: `status`, `/metrics` and `/livez`.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::anyhow;
use tokio::time::timeout;

use super::accept::wait_for_port;
use super::relay_port::RelayPort;
use super::state::ProxyState;
use crate::health::state::BackendState;
use crate::k8s::credentials::Source;
use crate::k8s::ping::ping;
use crate::telemetry::admin::{self, AdminPages};
use crate::telemetry::metrics::Readings;
use crate::telemetry::status::{BackendStatus, BudgetStatus, InstalledStatus, Renewal, Status};

const LIVENESS_LIMIT: Duration = Duration::from_secs(3);

pub struct Monitoring {
    pub state: Arc<ProxyState>,
    pub relay: Arc<RelayPort>,
}

impl AdminPages for Arc<Monitoring> {
    fn metrics(&self) -> anyhow::Result<String> {
        self.scrape()
    }

    fn status(&self) -> Option<String> {
        serde_json::to_string(&Monitoring::status(self)).ok().filter(|_| self.state.options.guarded)
    }

    async fn livez(&self) -> anyhow::Result<()> {
        // Until the port is ours, whatever answers there is not this proxy. The watchdog checks it meanwhile.
        if !self.state.has_port.load(Relaxed) {
            return Ok(());
        }
        let answer = timeout(LIVENESS_LIMIT, ping(self.state.serving.address, &self.state.serving.ca_pem)).await;
        answer.map_err(|_| anyhow!("the listener does not answer"))?
    }
}

impl Monitoring {
    pub async fn serve_metrics(self: Arc<Self>, socket: TcpListener, address: SocketAddr) {
        if let Ok(listener) = wait_for_port(&self.state, socket, address).await {
            admin::serve(listener, self).await;
        }
    }

    /// Logs each warning once, when it appears. `status` shows it for as long as it holds.
    pub async fn log_warnings(self: Arc<Self>) {
        let mut warned = Vec::new();
        loop {
            let warnings = self.warnings();
            for warning in warnings.iter().filter(|warning| !warned.contains(*warning)) {
                tracing::warn!("{warning}");
            }
            warned = warnings;
            self.state.pause().await;
        }
    }

    fn scrape(&self) -> anyhow::Result<String> {
        let ranking = self.state.backends.monitor.snapshot.ranking();
        let readings = Readings {
            credential_errors: self.state.backends.reloader.errors().1,
            config_errors: self.state.settings.state.lock().errors,
            own_requests: self.state.backends.internal.count(),
            tally: self.state.recent_watchdog_counters().unwrap_or_default(),
            tasks: tokio::runtime::Handle::current().metrics().num_alive_tasks(),
            shares: self.state.backends.budget.usage(),
            started: self.state.started.1,
            passed_over: ranking.iter().map(|backend| (backend.address, backend.assessment().passed_over)).collect(),
        };
        Ok(self.state.metrics.render(&self.status(), &readings)?)
    }

    pub fn status(&self) -> Status {
        let credentials = self.state.backends.reloader.current();
        let stats = self.state.leases.stats.lock().clone();
        let describe = |(place, backend): (usize, &Arc<crate::upstream::Backend>)| {
            let assessment = backend.assessment();
            let active = place == 0;
            let reason = match (assessment.state, active) {
                _ if self.state.stage.server() == Some(backend.address) => "a drill stages a fault for it".into(),
                _ if let Some(why) = assessment.passed_over.filter(|_| assessment.works) => {
                    format!("passed over: {why}")
                }
                (BackendState::Healthy, true) => "takes new requests".into(),
                (BackendState::Healthy, false) => "standby: this node prefers another".into(),
                (BackendState::Fallback, false) => "the kubeconfig's server may hide one of the others".into(),
                (BackendState::Fallback | BackendState::Recovering, true) | (_, false) => assessment.reason.clone(),
                (_, true) => format!("{}; no other is known to be better", assessment.reason),
            };
            BackendStatus {
                address: backend.address.to_string(),
                active,
                state: assessment.state,
                cause: assessment.cause,
                reason,
                sources: assessment.member.sources(),
                version: assessment.version.clone(),
                passed_over: assessment.passed_over.map(|why| why.to_string()),
                watches: backend.watches.load(Relaxed),
            }
        };
        let backends: Vec<_> =
            self.state.backends.monitor.snapshot.ranking().iter().enumerate().map(describe).collect();
        let (state, left) = self.state.backends.monitor.load_budget();
        let size = self.state.settings.live.load().load_budget;
        Status {
            version: crate::base::version::RELEASE.into(),
            build: Some(crate::base::version::BUILD.into()),
            client: credentials.client.clone(),
            client_version: self.state.backends.monitor.needs().version.map(|version| version.to_string()),
            kubeconfig: match &self.state.options.source {
                Source::Kubeconfig { path, .. } => std::path::absolute(path).ok(),
                Source::InCluster { .. } => None,
            },
            cert_dir: match &self.state.options.source {
                Source::Kubeconfig { cert_dir, .. } => cert_dir.clone(),
                Source::InCluster { .. } => None,
            },
            listen: self.state.serving.address,
            uptime_seconds: self.state.started.0.elapsed().as_secs_f64(),
            restarts: self.state.restarts.load(Relaxed),
            active: backends.first().map(|backend| backend.address.clone()),
            backends,
            load_budget: Some(BudgetStatus { state, left: left as u64, size }),
            renewals: stats.renewals,
            last_renewal: stats
                .last_renewal
                .map(|(at, renewal)| Renewal { age_seconds: at.elapsed().as_secs_f64(), ..renewal }),
            discovery_age_seconds: self.state.backends.list.age().map(|age| age.as_secs_f64()),
            certificate_expires: credentials.expires,
            dropped_records: self.state.journal.dropped(),
            dropped_log_lines: crate::telemetry::log::dropped(),
            waiting_for_port: !self.state.has_port.load(Relaxed),
            bypassed: self.bypass().is_some(),
            relay: self.relay.status(),
            drill: self.state.drill.lock().clone(),
            installed: self.state.options.guarded.then(|| InstalledStatus {
                standing: self.state.recent_watchdog_counters().and_then(|counters| counters.standing),
            }),
            warnings: self.warnings(),
        }
    }

    fn warnings(&self) -> Vec<String> {
        let credentials = self.state.backends.reloader.current();
        let expired = credentials.expires.filter(|expires| *expires < jiff::Timestamp::now());
        let mut warnings = [credentials.warnings.clone(), self.state.settings.state.lock().warnings.clone()].concat();
        warnings
            .extend(credentials.problem.as_ref().map(|problem| format!("waiting for usable credentials: {problem}")));
        warnings.extend(
            expired.map(|expired| format!("the client certificate expired at {expired:.0}; waiting for the next")),
        );
        warnings.extend(
            [self.state.backends.reloader.errors().0, self.state.journal.problem(), self.bypass()]
                .into_iter()
                .flatten(),
        );
        warnings.extend(self.state.hung_files.lock().iter().map(|files| {
            format!("the disk under {files} does not answer, so changes there are not seen; check that disk")
        }));
        warnings.extend(crate::telemetry::log::problem());
        warnings.extend(self.relay.warning());
        warnings.iter().map(|warning| crate::base::terminal::plain(warning)).collect()
    }

    /// Why the client seems to have stopped using the proxy.
    fn bypass(&self) -> Option<String> {
        if self.state.options.export_account.is_some() {
            return self.state.direct_connection.lock().map(|server| {
                format!(
                    "the client is bypassing the proxy: a container of this pod is connected to {server} itself; have \
                     it dial KUBERNETES_SERVICE_HOST, and not a name or a kubeconfig of its own"
                )
            });
        }
        let path = self.state.kubeconfig();
        let after = self.state.settings.live.load().bypass_after;
        let (renewals, last_request) = {
            let stats = self.state.leases.stats.lock();
            (stats.renewals, stats.last_request)
        };
        // Only a node must always renew: a controller may have no Lease at all.
        let is_node = self.state.backends.reloader.current().node.is_some();
        let is_awaited = (renewals > 0 || is_node) && self.state.has_port.load(Relaxed);
        let silent = is_awaited && last_request.unwrap_or(self.state.started.0).elapsed() > after;
        if self.state.kubeconfig_rewritten.load(Relaxed) {
            Some(format!(
                "the client is bypassing the proxy: {} names another server, as it does after a kubelet bootstraps \
                 again; run `leasegate install` again",
                path.display()
            ))
        } else {
            silent.then(|| {
                format!(
                    "the client has sent no lease request for over {}: it has stopped, or is bypassing the proxy; \
                     check that it runs with {}",
                    humantime::format_duration(after),
                    path.display()
                )
            })
        }
    }
}
