//! Runs `leasegate` in a pod. What comes back is outside input.

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{AttachParams, AttachedProcess};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::k8s::objects::explain;

/// A report with the most incidents that one can hold is about half of this.
const MAX_OUTPUT_BYTES: u64 = 2 << 20;
const MAX_ERROR_BYTES: u64 = 64 << 10;

/// A container that has the program, and can reach a proxy's files.
#[derive(Clone)]
pub struct ExecTarget {
    pub namespace: String,
    pub pod: String,
    /// `None` for its main one.
    pub container: Option<String>,
    /// Tells the command where to look.
    pub flag: String,
}

impl ExecTarget {
    pub async fn start(&self, client: &kube::Client, arguments: &[String], stdin: bool) -> Result<AttachedProcess> {
        let command = [&["/leasegate".into()], arguments, std::slice::from_ref(&self.flag)].concat();
        let streams = AttachParams { container: self.container.clone(), stdin, ..AttachParams::default() };
        let pods = Api::<Pod>::namespaced(client.clone(), &self.namespace);
        pods.exec(&self.pod, command, &streams.max_stdout_buf_size(64 << 10)).await.map_err(without_url)
    }

    /// What it prints, whatever its exit status. It has no time limit of its own.
    pub async fn output(&self, client: &kube::Client, arguments: &[String]) -> Result<Vec<u8>> {
        let mut process = self.start(client, arguments, false).await?;
        let (output, failure) = tokio::try_join!(read(process.stdout(), MAX_OUTPUT_BYTES), failure(&mut process))?;
        ensure!(!output.is_empty(), failure);
        Ok(output)
    }
}

/// Waits for its end, and returns what to say of it should it have given no result.
pub async fn failure(process: &mut AttachedProcess) -> Result<String> {
    let status = process.take_status().context("no status")?;
    let stderr = read(process.stderr(), MAX_ERROR_BYTES).await?;
    let stderr = String::from_utf8_lossy(&stderr);
    Ok(match stderr.trim() {
        "" => status.await.and_then(|status| status.message).unwrap_or("its answer was empty".into()),
        text => text.strip_prefix("leasegate: ").unwrap_or(text).to_owned(),
    })
}

/// When a server cannot reach a kubelet, it quotes the whole URL before the cause.
fn without_url(error: kube::Error) -> anyhow::Error {
    let text = format!("{:#}", explain(error));
    let cause = text.split_once(" \"https://").and_then(|(_, rest)| rest.split_once("\": "));
    anyhow!(cause.map_or(text.clone(), |(_, cause)| format!("the API server cannot reach its kubelet: {cause}")))
}

async fn read(stream: Option<impl AsyncRead + Unpin>, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.context("no stream")?.take(limit + 1).read_to_end(&mut bytes).await?;
    ensure!(bytes.len() as u64 <= limit, "its answer is over {} KiB; narrow it with --since", limit >> 10);
    Ok(bytes)
}
