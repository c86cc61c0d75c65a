//! The credentials in memory, and where they are loaded from.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::certificate::{self, CertificatePair, ClientIdentity, PairPem, Pin};
use super::kubeconfig::{Kubeconfig, ServerUrl};
use super::token::{Token, TokenError};
use super::upstream::Upstream;

pub const SERVICE_ACCOUNT_DIR: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

#[derive(Clone, Debug)]
pub enum Source {
    Kubeconfig {
        path: PathBuf,
        /// Where the kubelet rotates its certificate, if not in the usual place.
        cert_dir: Option<PathBuf>,
        /// All paths are read below this directory, and no plugin is run: it would be this machine's.
        root: Option<PathBuf>,
    },
    /// A pod's service account.
    InCluster { dir: PathBuf },
}

impl Source {
    pub fn file(path: impl AsRef<Path>) -> Self {
        Self::Kubeconfig { path: path.as_ref().into(), cert_dir: None, root: None }
    }

    pub fn in_cluster() -> Self {
        Self::InCluster { dir: SERVICE_ACCOUNT_DIR.into() }
    }
}

/// The credentials as they stood on disk at one moment.
pub struct Credentials {
    pub server: ServerUrl,
    /// The user's name, as far as the credentials tell it.
    pub client: String,
    pub node: Option<String>,
    pub expires: Option<Timestamp>,
    pub warnings: Vec<String>,
    /// Why the certificate or token cannot be used for now. The proxy stays up and waits for the next.
    pub problem: Option<String>,
    /// Every file and directory that they come from.
    pub files: Vec<PathBuf>,
    pub runs_plugin: bool,
    pub upstream: Arc<Upstream>,
    pub token: Token,
    /// The kubeconfig names a certificate, whether or not there is one now.
    pub uses_certificate: bool,
    pub(super) pins: Vec<Pin>,
    pub(super) kubeconfig: Kubeconfig,
    pub(super) authority: Vec<u8>,
    pem: Option<PairPem>,
}

/// All that was read from the files, from which the credentials can be made again with no disk.
#[derive(Deserialize)]
pub(super) struct Material {
    kubeconfig: Kubeconfig,
    authority: Vec<u8>,
    pem: Option<PairPem>,
    pins: Vec<Pin>,
    token: Token,
    warnings: Vec<String>,
    problem: Option<String>,
}

impl Credentials {
    /// Reads the credentials, and runs their exec plugin, if any, to see what it yields.
    #[expect(clippy::disallowed_methods, reason = "offloaded")]
    pub async fn load(source: &Source) -> anyhow::Result<Arc<Self>> {
        let source = source.clone();
        let mut credentials = crate::base::disk::offload(move || Self::read(&source)).await?;
        if credentials.kubeconfig.root.is_some() {
            return Ok(Arc::new(credentials));
        }
        match credentials.token.header().await {
            Err(TokenError::YieldsCertificate(command)) => {
                return Err(TokenError::YieldsCertificate(command).into());
            }
            Err(error) => credentials.problem = Some(error.to_string()),
            Ok(_) => {}
        }
        Ok(Arc::new(credentials))
    }

    #[expect(clippy::disallowed_methods, reason = "clippy.toml lists this function")]
    pub(super) fn read(source: &Source) -> anyhow::Result<Self> {
        match source {
            Source::Kubeconfig { path, cert_dir, root } => {
                let read = Kubeconfig::read(path, root.as_deref())
                    .and_then(|file| Self::from_kubeconfig(file, cert_dir.as_deref()));
                read.with_context(|| format!("cannot use the kubeconfig {}", path.display()))
            }
            Source::InCluster { dir } => {
                let read = Kubeconfig::in_cluster(dir).and_then(|file| Self::from_kubeconfig(file, None));
                read.with_context(|| format!("cannot use the service account in {}", dir.display()))
            }
        }
    }

    fn from_kubeconfig(mut kubeconfig: Kubeconfig, cert_dir: Option<&Path>) -> anyhow::Result<Self> {
        let authority = kubeconfig.authority()?;
        let ClientIdentity { current, pins, warnings, problem } = ClientIdentity::find(&mut kubeconfig, cert_dir);
        let (token, token_problem) = match Token::of(&mut kubeconfig) {
            Ok(token) => (token, None),
            Err(error) => (Token::default(), Some(format!("{error:#}"))),
        };
        let pem = current.map(|pair| pair.pem);
        let problem = problem.or(token_problem);
        Self::new(Material { kubeconfig, authority, pem, pins, token, warnings, problem })
    }

    /// Their [`Material`] as a note for the supervisor, keys and tokens included.
    pub(super) fn to_note(&self) -> Option<Value> {
        let Self { kubeconfig, authority, pem, pins, token, warnings, problem, .. } = self;
        // A path that is not UTF-8 has no JSON.
        let kubeconfig = serde_json::to_value(kubeconfig).ok()?;
        Some(json!({
            "kubeconfig": kubeconfig, "authority": authority, "pem": pem, "pins": pins, "token": token,
            "warnings": warnings, "problem": problem,
        }))
    }

    pub(super) fn new(material: Material) -> anyhow::Result<Self> {
        let Material { kubeconfig, authority, pem, pins, token, warnings, problem } = material;
        let current = pem.as_ref().map(|pem| CertificatePair::parse(&pem.chain, &pem.key)).transpose()?;
        let client = current.as_ref().map(|pair| pair.pin.user.clone()).or_else(|| token.user());
        let client = client.unwrap_or_else(|| kubeconfig.user_name.clone());
        Ok(Self {
            server: kubeconfig.server.clone(),
            node: client.strip_prefix(certificate::NODE_PREFIX).map(str::to_owned),
            client,
            expires: current.as_ref().map(|pair| pair.pin.expires),
            warnings,
            problem,
            files: kubeconfig.files.clone(),
            runs_plugin: token.has_plugin(),
            upstream: Arc::new(Upstream::new(&kubeconfig, &authority, current.map(|pair| pair.key))?),
            token,
            uses_certificate: kubeconfig.user.has_certificate(),
            pins,
            kubeconfig,
            authority,
            pem,
        })
    }

    /// Why no API server would accept them.
    pub fn unusable(&self) -> Option<String> {
        let expired = self.expires.filter(|&end| end <= Timestamp::now());
        let expired =
            expired.map(|end| format!("the client certificate expired at {end}: renew it, or correct the clock"));
        self.problem.clone().or(expired)
    }

    /// Whether the holder of this public key is the client. The current key counts even after its certificate has
    /// expired: that is for the API server's clock to judge.
    pub fn is_client_key(&self, public_key: &[u8], now: Timestamp) -> bool {
        self.pins.iter().any(|pin| pin.public_key == public_key && (pin.current || now <= pin.expires))
    }
}
