//! What the proxy says about itself: `status`, `/metrics` and `/livez`.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::anyhow;
use tokio::net::UnixListener;
use tokio::time::{sleep, timeout};

use super::Proxy;
use super::listener::ACCEPT_PAUSE;
use super::standby::wait_for_port;
use crate::health::state::BackendState;
use crate::k8s::credentials::Source;
use crate::k8s::ping::ping;
use crate::telemetry::admin::{self, AdminPages};
use crate::telemetry::control::{self, ControlCommand};
use crate::telemetry::metrics::Readings;
use crate::telemetry::status::{BackendStatus, Renewal, Status};

const LIVENESS_LIMIT: Duration = Duration::from_secs(3);

impl AdminPages for Arc<Proxy> {
    fn metrics(&self) -> anyhow::Result<String> {
        self.scrape()
    }

    async fn livez(&self) -> anyhow::Result<()> {
        // What answers on the port meanwhile says nothing of this proxy, which the guard judges.
        if !self.has_port.load(Relaxed) {
            return Ok(());
        }
        let answer = timeout(LIVENESS_LIMIT, ping(self.serving.address, &self.serving.ca_pem)).await;
        answer.map_err(|_| anyhow!("the listener does not answer"))?
    }
}

impl Proxy {
    pub(super) async fn serve_control(self: Arc<Self>) {
        loop {
            let listener = self.bind_control().await;
            tokio::select! {
                () = self.accept_commands(&listener) => {}
                () = self.control_deleted() => {}
            }
            // Closing it frees the deleted file, which is work for the disk.
            crate::base::disk::offload(move || drop(listener)).await;
        }
    }

    async fn bind_control(&self) -> UnixListener {
        let dir = &self.options.dir;
        let mut warned = false;
        loop {
            match control::bind(dir.clone()).await {
                Ok(listener) => return listener,
                Err(error) if !std::mem::replace(&mut warned, true) => tracing::warn!(
                    "cannot make a socket in {}: {error}; `status` and `drain` need it writable, with room",
                    dir.display()
                ),
                Err(_) => self.pause().await,
            }
        }
    }

    async fn accept_commands(self: &Arc<Self>, listener: &UnixListener) {
        loop {
            let this = self.clone();
            match listener.accept().await {
                Ok((stream, _)) => _ = tokio::spawn(control::answer(stream, move |command| this.obey(command))),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    async fn control_deleted(&self) {
        loop {
            self.pause().await;
            if control::is_deleted(self.options.dir.clone()).await {
                return;
            }
        }
    }

    fn obey(&self, command: ControlCommand) -> anyhow::Result<serde_json::Value> {
        let parse = |address: String| address.parse().map_err(|error: String| anyhow!(error));
        Ok(match command {
            ControlCommand::Status => serde_json::to_value(self.status())?,
            ControlCommand::Drain { address, lasts } => self.backends.drains.drain(&parse(address)?, lasts)?.into(),
            ControlCommand::Undrain { address } => self.backends.drains.undrain(&parse(address)?)?.into(),
        })
    }

    pub(super) async fn serve_metrics(self: Arc<Self>, socket: TcpListener, address: SocketAddr) {
        if let Ok(listener) = wait_for_port(socket, address).await {
            admin::serve(listener, self).await;
        }
    }

    fn scrape(&self) -> anyhow::Result<String> {
        let ranking = self.backends.monitor.snapshot.ranking();
        let readings = Readings {
            credential_errors: self.backends.reloader.errors().1,
            config_errors: self.settings.state.lock().errors,
            own_requests: self.backends.own.count(),
            tally: self.guards_tally().unwrap_or_default(),
            tasks: tokio::runtime::Handle::current().metrics().num_alive_tasks(),
            shares: self.backends.budget.usage(),
            started: self.started.1,
            passed_over: ranking.iter().map(|it| (it.address, it.standing().passed_over)).collect(),
        };
        Ok(self.metrics.render(&self.status(), &readings)?)
    }

    fn status(&self) -> Status {
        let credentials = self.backends.reloader.current();
        let seen = self.leases.seen.lock().clone();
        let describe = |(place, backend): (usize, &Arc<crate::upstream::Backend>)| {
            let standing = backend.standing();
            let active = place == 0;
            let reason = match (standing.state, active) {
                _ if let Some(why) = standing.passed_over.filter(|_| standing.works) => format!("passed over: {why}"),
                (BackendState::Healthy, true) => "takes new requests".into(),
                (BackendState::Healthy, false) => "standby: this node prefers another".into(),
                (BackendState::Fallback, false) => "the kubeconfig's server may hide one of the others".into(),
                (BackendState::Fallback | BackendState::Recovering, true) | (_, false) => standing.reason.clone(),
                (_, true) => format!("{}; no other is known to be better", standing.reason),
            };
            BackendStatus {
                address: backend.address.to_string(),
                active,
                state: standing.state,
                cause: standing.cause,
                reason,
                sources: standing.member.sources(),
                version: standing.version.clone(),
                passed_over: standing.passed_over.map(|why| why.to_string()),
                watches: backend.watches.load(Relaxed),
            }
        };
        let backends: Vec<_> = self.backends.monitor.snapshot.ranking().iter().enumerate().map(describe).collect();
        Status {
            version: crate::base::version::RELEASE.into(),
            build: Some(crate::base::version::BUILD.into()),
            client: credentials.client.clone(),
            client_version: self.backends.monitor.needs().version.map(|version| version.to_string()),
            kubeconfig: match &self.options.source {
                Source::Kubeconfig { path, .. } => std::path::absolute(path).ok(),
                Source::InCluster { .. } => None,
            },
            listen: self.serving.address,
            uptime_seconds: self.started.0.elapsed().as_secs_f64(),
            restarts: self.options.restarts,
            active: backends.first().map(|backend| backend.address.clone()),
            backends,
            renewals: seen.renewals,
            last_renewal: seen
                .last_renewal
                .map(|(at, renewal)| Renewal { age_seconds: at.elapsed().as_secs_f64(), ..renewal }),
            discovery_age_seconds: self.backends.list.age().map(|age| age.as_secs_f64()),
            certificate_expires: credentials.expires,
            dropped_records: self.journal.dropped(),
            dropped_log_lines: crate::telemetry::log::dropped(),
            waiting_for_port: !self.has_port.load(Relaxed),
            bypassed: self.bypass().is_some(),
            relay: self.relay_status(),
            warnings: self.warnings(),
        }
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let credentials = self.backends.reloader.current();
        let expired = credentials.expires.filter(|expires| *expires < jiff::Timestamp::now());
        let mut warnings = [credentials.warnings.clone(), self.settings.state.lock().warnings.clone()].concat();
        warnings
            .extend(credentials.problem.as_ref().map(|problem| format!("waiting for usable credentials: {problem}")));
        warnings.extend(
            expired.map(|expired| format!("the client certificate expired at {expired:.0}; waiting for the next")),
        );
        warnings
            .extend([self.backends.reloader.errors().0, self.journal.problem(), self.bypass()].into_iter().flatten());
        warnings.extend(self.hung_files.lock().iter().map(|files| {
            format!("the disk under {files} does not answer, so changes there are not seen; check that disk")
        }));
        warnings.extend(crate::telemetry::log::problem());
        warnings.extend(self.relay_warning());
        warnings.iter().map(|warning| crate::base::terminal::plain(warning)).collect()
    }

    /// Why the client seems to have stopped using the proxy.
    fn bypass(&self) -> Option<String> {
        let path = self.kubeconfig();
        let after = self.settings.live.load().bypass_after;
        let (renewals, last_request) = {
            let seen = self.leases.seen.lock();
            (seen.renewals, seen.last_request)
        };
        // Only a node must always renew: a controller may have no Lease at all.
        let is_node = self.backends.reloader.current().node.is_some();
        let is_awaited = (renewals > 0 || is_node) && self.has_port.load(Relaxed);
        let silent = is_awaited && last_request.unwrap_or(self.started.0).elapsed() > after;
        if self.kubeconfig_rewritten.load(Relaxed) {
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
