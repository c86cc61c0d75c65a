//! What is kept of the report of a controller's proxy or a sidecar. Like a node's, it may be damaged or made up.

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::truncate;

/// How many of one leader's incidents are kept, latest first.
const MAX_INCIDENTS: usize = 20;
const MAX_EVIDENCE: usize = 8;
const MAX_SENTENCE_CHARS: usize = 400;

#[derive(Deserialize, Serialize)]
pub struct LeaderReport {
    /// A pod as `NAMESPACE/NAME`, or such as `kube-scheduler on cp-1`.
    #[serde(default)]
    pub name: String,
    pub renewals: u64,
    pub summary: String,
    pub incidents: Vec<LeaderIncident>,
}

#[derive(Deserialize, Serialize)]
pub struct LeaderIncident {
    pub verdict: String,
    pub start: Timestamp,
    pub summary: String,
    pub evidence: Vec<String>,
    pub advice: String,
}

impl LeaderReport {
    /// `None` for a standby, or a pod that holds no election, to which nothing has happened.
    pub fn parse(json: &[u8], name: &str) -> Result<Option<Self>> {
        let mut report: Self = serde_json::from_slice(json).context("its answer is no report")?;
        report.name = name.into();
        report.incidents.drain(..report.incidents.len().saturating_sub(MAX_INCIDENTS));
        report.summary = truncate(&report.summary, MAX_SENTENCE_CHARS);
        for LeaderIncident { verdict, summary, evidence, advice, .. } in &mut report.incidents {
            evidence.truncate(MAX_EVIDENCE);
            for sentence in [verdict, summary, advice].into_iter().chain(evidence) {
                *sentence = truncate(sentence, MAX_SENTENCE_CHARS);
            }
        }
        Ok(Some(report).filter(|report| report.renewals > 0 || !report.incidents.is_empty()))
    }
}
