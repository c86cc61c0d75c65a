//! The bearer token of the proxy's own requests. A caller's request never gets it.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use base64::Engine;
use http::HeaderValue;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::kubeconfig::Kubeconfig;

const PLUGIN_TIMEOUT: Duration = Duration::from_secs(20);
/// How often a plugin is run when its token states no expiry.
const PLUGIN_REFRESH: Duration = Duration::from_secs(300);
/// The least time between runs, also of a plugin that fails.
const PLUGIN_PAUSE: Duration = Duration::from_secs(2);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(into = "TokenNote", from = "TokenNote")]
pub struct Token {
    /// As an `Authorization` value. From `token` or `tokenFile`.
    pub(super) fixed: Option<HeaderValue>,
    /// Tokens that the file held before, which the client may still be using.
    pub(super) earlier: Vec<HeaderValue>,
    plugin: Option<Arc<Plugin>>,
}

struct Plugin {
    exec: ExecConfig,
    /// The JSON of `KUBERNETES_EXEC_INFO`.
    info: String,
    /// Held during a run.
    last_run: Arc<tokio::sync::Mutex<Option<PluginRun>>>,
    /// The last token, and when it expires. It serves while the plugin hangs, for instance on a dead disk.
    issued: Mutex<Option<(HeaderValue, Timestamp)>>,
}

/// How a plugin's run ended, and when the next is due.
type PluginRun = (Result<HeaderValue, TokenError>, Instant);

/// A [`Token`] as it is handed to a successor.
#[derive(Serialize, Deserialize)]
struct TokenNote {
    fixed: Option<Vec<u8>>,
    earlier: Vec<Vec<u8>>,
    plugin: Option<(ExecConfig, String)>,
    issued: Option<(Vec<u8>, Timestamp)>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExecConfig {
    command: String,
    api_version: Option<String>,
    args: Option<Vec<String>>,
    env: Option<Vec<ExecVariable>>,
    provide_cluster_info: Option<bool>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct ExecVariable {
    name: String,
    value: String,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum TokenError {
    #[error("the `exec` plugin `{0}` yields a client certificate, which is not supported; use one that yields a token")]
    YieldsCertificate(String),
    #[error("the `exec` plugin `{0}` {1}; run it by hand to see why")]
    Failed(String, String),
}

impl Token {
    pub(super) fn of(kubeconfig: &mut Kubeconfig) -> anyhow::Result<Self> {
        let text = match kubeconfig.user.token_file.clone().map(|path| (kubeconfig.file(&path), path)) {
            Some((Ok(bytes), _)) => Some(String::from_utf8_lossy(&bytes).into_owned()),
            Some((Err(error), path)) if kubeconfig.user.token.is_none() => {
                return Err(error).with_context(|| format!("cannot read the token file {}", path.display()));
            }
            _ => kubeconfig.user.token.clone(),
        };
        let fixed = text.map(|text| bearer(&text).context("the token is empty or not one line of text; replace it"));
        // client-go runs no plugin for a user that has a token or a certificate.
        let is_needed = fixed.is_none() && !kubeconfig.user.has_certificate();
        let plugin = match kubeconfig.user.exec.clone().filter(|_| is_needed) {
            Some(exec) => Some(Arc::new(Plugin::new(Value::Object(exec), kubeconfig)?)),
            None => None,
        };
        Ok(Self { fixed: fixed.transpose()?, earlier: Vec::new(), plugin })
    }

    pub(super) fn has_plugin(&self) -> bool {
        self.plugin.is_some()
    }

    pub async fn header(&self) -> Result<Option<HeaderValue>, TokenError> {
        let Some(plugin) = &self.plugin else { return Ok(self.fixed.clone()) };
        let answer = timeout(PLUGIN_TIMEOUT, plugin.header()).await;
        answer.unwrap_or_else(|_| Err(plugin.too_slow())).map(Some)
    }

    /// A plugin that has not changed keeps its token, and its run if one is stuck.
    pub(super) fn keep_plugin_of(&mut self, old: &Self) {
        if let (Some(new), Some(old)) = (&mut self.plugin, &old.plugin)
            && (&new.exec, &new.info) == (&old.exec, &old.info)
        {
            *new = old.clone();
        }
    }

    /// Whether a caller's `Authorization` is the client's own.
    pub fn is_own(&self, header: &HeaderValue) -> bool {
        let same =
            |own: &HeaderValue| aws_lc_rs::constant_time::verify_slices_are_equal(own.as_bytes(), header.as_bytes());
        self.fixed.iter().chain(&self.earlier).any(|own| same(own).is_ok())
    }

    /// The subject of a service account's token.
    pub(super) fn user(&self) -> Option<String> {
        let claims = self.fixed.as_ref()?.to_str().ok()?.split('.').nth(1)?;
        let claims: Value =
            serde_json::from_slice(&base64::prelude::BASE64_URL_SAFE_NO_PAD.decode(claims).ok()?).ok()?;
        claims["sub"].as_str().map(str::to_owned)
    }
}

impl Plugin {
    fn new(exec: Value, kubeconfig: &mut Kubeconfig) -> anyhow::Result<Self> {
        let exec: ExecConfig = serde_json::from_value(exec).map_err(|_| {
            anyhow!("its `exec` needs a `command`, and text in `args` and `env`; put numbers in quotes")
        })?;
        let mut spec = json!({ "interactive": false });
        if exec.provide_cluster_info == Some(true) {
            let server = &kubeconfig.server;
            let host = if server.host.contains(':') { format!("[{}]", server.host) } else { server.host.clone() };
            spec["cluster"] = json!({
                "server": format!("https://{host}:{}{}", server.port, server.prefix),
                "certificate-authority-data": base64::prelude::BASE64_STANDARD.encode(kubeconfig.authority()?),
            });
            let cluster = &kubeconfig.cluster;
            let mut extensions = cluster.extensions.iter().filter_map(Value::as_array).flatten();
            let config = extensions.find(|extension| extension["name"] == "client.authentication.k8s.io/exec");
            let optional = [
                ("tls-server-name", cluster.tls_server_name.clone().map(Value::from)),
                ("disable-compression", cluster.disable_compression.clone()),
                ("config", config.map(|extension| extension["extension"].clone())),
            ];
            for (key, value) in optional {
                if let Some(value) = value {
                    spec["cluster"][key] = value;
                }
            }
        }
        let info = json!({ "apiVersion": exec.api_version, "kind": "ExecCredential", "spec": spec }).to_string();
        Ok(Self { exec, info, last_run: Arc::default(), issued: Mutex::default() })
    }

    async fn header(self: &Arc<Self>) -> Result<HeaderValue, TokenError> {
        let unexpired = self.issued.lock().clone().filter(|(_, expires)| Timestamp::now() < *expires);
        let mut last_run = match (self.last_run.clone().try_lock_owned(), &unexpired) {
            (Ok(last_run), _) => last_run,
            (Err(_), Some((header, _))) => return Ok(header.clone()),
            (Err(_), None) => self.last_run.clone().lock_owned().await,
        };
        if let Some((result, _)) = last_run.as_ref().filter(|(_, due)| Instant::now() < *due) {
            return result.clone().or_else(|error| unexpired.map(|(header, _)| header).ok_or(error));
        }
        // A plugin can be slower than the check that asks for it, and must finish all the same.
        let this = self.clone();
        let run = tokio::spawn(async move {
            let run = this.run().await;
            let lasts = run.as_ref().map_or(PLUGIN_PAUSE, |(_, lasts)| PLUGIN_PAUSE.max(*lasts));
            let result = run.map(|(header, _)| header);
            *last_run = Some((result.clone(), Instant::now() + lasts));
            result
        });
        match unexpired {
            Some((header, _)) => Ok(header),
            None => run.await.map_err(|_| TokenError::Failed(self.exec.command.clone(), "was interrupted".into()))?,
        }
    }

    fn too_slow(&self) -> TokenError {
        TokenError::Failed(self.exec.command.clone(), format!("did not finish in {PLUGIN_TIMEOUT:?}"))
    }

    /// Returns the token, and how soon to fetch the next.
    async fn run(&self) -> Result<(HeaderValue, Duration), TokenError> {
        let ExecConfig { command, args, env, .. } = &self.exec;
        let failed = |why: String| TokenError::Failed(command.clone(), why);
        let mut process = tokio::process::Command::new(command);
        process
            .args(args.iter().flatten())
            .envs(env.iter().flatten().map(|variable| (&variable.name, &variable.value)));
        process.env("KUBERNETES_EXEC_INFO", &self.info).kill_on_drop(true);
        process.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        #[expect(clippy::disallowed_methods, reason = "offloaded")]
        let process = crate::base::disk::offload(move || process.spawn()).await;
        let process = process.map_err(|error| failed(format!("cannot be started: {error}")))?;
        let output = timeout(PLUGIN_TIMEOUT, process.wait_with_output()).await.map_err(|_| self.too_slow())?;
        let output = output.map_err(|error| failed(format!("cannot be read: {error}")))?;
        if !output.status.success() {
            return Err(failed(format!("ended with {}", output.status)));
        }
        let status = &serde_json::from_slice::<Value>(&output.stdout).unwrap_or_default()["status"];
        if status["clientCertificateData"].as_str().is_some_and(|pem| !pem.is_empty()) {
            return Err(TokenError::YieldsCertificate(command.clone()));
        }
        let header = status["token"].as_str().and_then(bearer).ok_or_else(|| failed("printed no token".into()))?;
        let expires = status["expirationTimestamp"].as_str().and_then(|text| text.parse::<Timestamp>().ok());
        *self.issued.lock() = Some((header.clone(), expires.unwrap_or(Timestamp::MAX)));
        let left =
            expires.map(|expires| Duration::try_from(expires.duration_since(Timestamp::now())).unwrap_or_default());
        Ok((header, left.map_or(PLUGIN_REFRESH, |left| (left / 2).min(12 * PLUGIN_REFRESH))))
    }
}

impl From<Token> for TokenNote {
    fn from(token: Token) -> Self {
        let bytes = |header: &HeaderValue| header.as_bytes().to_vec();
        let issued = token.plugin.as_ref().and_then(|plugin| plugin.issued.lock().clone());
        Self {
            fixed: token.fixed.as_ref().map(bytes),
            earlier: token.earlier.iter().map(bytes).collect(),
            plugin: token.plugin.map(|plugin| (plugin.exec.clone(), plugin.info.clone())),
            issued: issued.map(|(header, expires)| (bytes(&header), expires)),
        }
    }
}

impl From<TokenNote> for Token {
    fn from(note: TokenNote) -> Self {
        let issued = Mutex::new(note.issued.and_then(|(header, expires)| Some((sensitive(header)?, expires))));
        Self {
            fixed: note.fixed.and_then(sensitive),
            earlier: note.earlier.into_iter().filter_map(sensitive).collect(),
            plugin: note.plugin.map(|(exec, info)| Arc::new(Plugin { exec, info, last_run: Arc::default(), issued })),
        }
    }
}

fn bearer(token: &str) -> Option<HeaderValue> {
    let token = Some(token.trim()).filter(|token| !token.is_empty())?;
    sensitive(format!("Bearer {token}").into())
}

fn sensitive(value: Vec<u8>) -> Option<HeaderValue> {
    let mut header = HeaderValue::try_from(value).ok()?;
    header.set_sensitive(true);
    Some(header)
}
