//! Sends a check's probes to one backend, and reports the results to the core.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use http::{HeaderName, HeaderValue};
use tokio::time::timeout;

use super::handle::Monitor;
use crate::health::assessment::Assessment;
use crate::health::{Check, CheckFailure, CheckId, HealthEvent, LargeAnswer, Question};
use crate::k8s::transport::Pool;
use crate::policy::classify::Lane;
use crate::policy::skew::ServerVersion;
use crate::upstream::internal_client::InternalClient;

/// Any user may read it, and a server keeps it in memory.
const LARGE_DOCUMENT: &str = "/openapi/v3/apis/coordination.k8s.io/v1";
/// Go's TLS records start small, and have outgrown a jumbo frame by then.
const LARGE_BYTES: usize = 48 << 10;
const PADDING: HeaderName = HeaderName::from_static("leasegate-padding");
/// More than a jumbo frame.
const PADDING_BYTES: usize = 10 << 10;

pub struct BackendProber {
    pub monitor: Arc<Monitor>,
    pub internal: Arc<InternalClient>,
    pub backend: Arc<Assessment>,
}

impl BackendProber {
    /// Runs with no time limit, because the core cancels a check that takes too long.
    pub async fn run_check(self, id: CheckId, check: Check, fresh: Option<Arc<Pool>>) {
        let pool = fresh.as_deref().unwrap_or(&self.internal.pool);
        let choose = || async {
            let checkout = match check.on.filter(|_| !check.fresh) {
                Some(conn) => pool.acquire_on(check.address, conn)?,
                None => pool.acquire(&self.backend, check.lane).await?,
            };
            self.monitor.send(HealthEvent::Sent(id, checkout.link.id));
            if check.after_pong {
                tokio::select! { biased; () = checkout.link.pong() => {}, () = checkout.link.abandoned() => {} }
            }
            Ok(checkout)
        };
        let ask = async |probe: &Question| -> Result<(), CheckFailure> {
            let head = self.internal.head(probe.path()).await?;
            let (answer, _) = self.internal.fetch_on(pool, &choose, &self.backend, check.lane, &head).await?;
            probe.judge(answer.status(), answer.body())
        };
        let result = try_join_all(check.probes.iter().map(ask)).await.map(drop);
        self.monitor.send(HealthEvent::Checked(id, result));
    }

    pub async fn fetch_large(self, limit: Duration) {
        let fetching = async {
            let mut head = self.internal.head(LARGE_DOCUMENT).await?;
            // The way there may be the one that drops them. No compression of headers shortens this character.
            head.headers.extend(HeaderValue::try_from("~".repeat(PADDING_BYTES)).map(|padding| (PADDING, padding)));
            self.internal.fetch(&self.internal.pool.fresh(), &self.backend, Lane::Lease, &head).await
        };
        let answer = match timeout(limit, fetching).await {
            Ok(Ok((answer, _))) if answer.body().len() >= LARGE_BYTES => LargeAnswer::Arrived,
            Ok(Ok(_)) => LargeAnswer::NotOffered,
            _ => LargeAnswer::Failed,
        };
        self.monitor.send(HealthEvent::LargeFetched(self.backend.address, answer));
    }

    pub async fn identify(self, limit: Duration) {
        let answer = timeout(limit, self.internal.get(&self.backend, "/version")).await.ok().and_then(Result::ok);
        let answer = answer.filter(|(answer, _)| answer.status().is_success());
        let version = answer.and_then(|(answer, conn)| Some((conn, ServerVersion::parse(answer.body())?)));
        self.monitor.send(HealthEvent::Identified(self.backend.address, version));
    }
}
