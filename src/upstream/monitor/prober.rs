//! Sends a check's probes to one backend, and reports the results to the core.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::timeout;

use super::handle::Monitor;
use crate::health::assessment::Assessment;
use crate::health::{Check, CheckFailure, CheckId, HealthEvent, Question};
use crate::k8s::transport::Pool;
use crate::policy::skew::ServerVersion;
use crate::upstream::internal_client::InternalClient;

pub struct BackendProber {
    pub monitor: Arc<Monitor>,
    pub internal: Arc<InternalClient>,
    pub backend: Arc<Assessment>,
}

impl BackendProber {
    /// Runs with no time limit, because the core cancels a check that takes too long.
    pub async fn run_check(self, id: CheckId, check: Check, fresh: Option<Arc<Pool>>) {
        let pool = fresh.as_deref().unwrap_or(&self.internal.pool);
        let ask = async |probe: &Question| -> Result<(), CheckFailure> {
            let head = self.internal.head(probe.path()).await?;
            let sent = |conn| self.monitor.send(HealthEvent::Sent(id, conn));
            let (answer, _) = self.internal.fetch(pool, &self.backend, check.lane, &head, sent).await?;
            probe.judge(answer.status(), answer.body())
        };
        let result = try_join_all(check.probes.iter().map(ask)).await.map(drop);
        self.monitor.send(HealthEvent::Checked(id, result));
    }

    pub async fn identify(self, limit: Duration) {
        let answer = timeout(limit, self.internal.get(&self.backend, "/version")).await.ok().and_then(Result::ok);
        let answer = answer.filter(|(answer, _)| answer.status().is_success());
        let version = answer.and_then(|(answer, conn)| Some((conn, ServerVersion::parse(answer.body())?)));
        self.monitor.send(HealthEvent::Identified(self.backend.address, version));
    }
}
