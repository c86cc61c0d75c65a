//! Puts the core's questions to one backend, and reports the answers.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::timeout;

use super::handle::Monitor;
use crate::health::rank::Assessment;
use crate::health::{Check, CheckFailure, CheckId, HealthEvent, Question};
use crate::k8s::transport::Pool;
use crate::policy::skew::ServerVersion;
use crate::upstream::internal_client::InternalClient;

pub struct Examiner {
    pub monitor: Arc<Monitor>,
    pub own: Arc<InternalClient>,
    pub backend: Arc<Assessment>,
}

impl Examiner {
    /// Has no time limit: the core ends it.
    pub async fn examine(self, id: CheckId, check: Check, fresh: Option<Arc<Pool>>) {
        let route = fresh.as_deref().unwrap_or(&self.own.route);
        let ask = async |question: &Question| -> Result<bool, CheckFailure> {
            let head = self.own.head(question.path()).await?;
            let sent = |link| self.monitor.tell(HealthEvent::Sent(id, link));
            let (answer, _) = self.own.fetch(route, &self.backend, check.lane, &head, sent).await?;
            question.judge(answer.status(), answer.body())?;
            Ok(*question != Question::Ready)
        };
        let mut answers = FuturesUnordered::new();
        for question in &check.questions {
            answers.push(ask(question));
        }
        let mut result = Ok(());
        while result.is_ok()
            && let Some(answer) = answers.next().await
        {
            result = answer.map(drop);
        }
        self.monitor.tell(HealthEvent::Checked(id, result));
        while let Some(answer) = answers.next().await {
            if answer == Ok(true) {
                self.monitor.tell(HealthEvent::Stirred(id));
            }
        }
    }

    pub async fn identify(self, limit: Duration) {
        let answer = timeout(limit, self.own.get(&self.backend, "/version")).await.ok().and_then(Result::ok);
        let answer = answer.filter(|(answer, _)| answer.status().is_success());
        let version = answer.and_then(|(answer, link)| Some((link, ServerVersion::parse(answer.body())?)));
        self.monitor.tell(HealthEvent::Identified(self.backend.address, version));
    }
}
