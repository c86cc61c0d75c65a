//! The proxy's own certificate, and the kubeconfig that points the client at it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use base64::Engine;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use serde_json::{Value, json};

use super::Credentials;
use super::crypto;
use crate::base::handover::Handover;

pub const KUBECONFIG: &str = "kubeconfig";
/// The key, its certificate and the CA's, in one file so that they are replaced together.
pub const KEY_FILE: &str = "serving.pem";
const CERTIFICATE_START: &str = "-----BEGIN CERTIFICATE-----";
const NOTE: &str = "serving";

pub struct ServingCertificate {
    pub ca_pem: String,
    /// Where a caller on this host reaches the listener.
    pub address: SocketAddr,
    pub(super) key: Arc<CertifiedKey>,
    /// All of [`KEY_FILE`].
    pem: String,
}

/// Writes the serving certificate and the client's kubeconfig into `dir`, unless they are already right.
#[expect(clippy::disallowed_methods, reason = "clippy.toml lists this function")]
pub fn prepare(credentials: &Credentials, dir: &Path, listen: SocketAddr) -> anyhow::Result<ServingCertificate> {
    let serving = ServingCertificate::load_or_make(dir, listen, credentials)?;
    serving.write_kubeconfig(credentials, &dir.join(KUBECONFIG), 0o600, || false)?;
    Ok(serving)
}

/// For a connection to the listener whose certificate `ca_pem` signed. It shows the certificate of `client`, if any.
pub fn connector(ca_pem: &str, client: Option<&Credentials>) -> anyhow::Result<tokio_rustls::TlsConnector> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(ca_pem.as_bytes())?)?;
    let builder =
        rustls::ClientConfig::builder_with_provider(crypto::provider()).with_safe_default_protocol_versions()?;
    let builder = builder.with_root_certificates(roots);
    let config = match client.and_then(|client| client.upstream.key.clone()) {
        Some(key) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key))),
        None => builder.with_no_client_auth(),
    };
    Ok(Arc::new(config).into())
}

impl ServingCertificate {
    /// A predecessor's certificate if there is one, and otherwise the one in `dir`.
    #[expect(clippy::disallowed_methods, reason = "offloaded")]
    pub async fn take_over(
        dir: &Path,
        listen: SocketAddr,
        credentials: Arc<Credentials>,
        handover: &Handover,
    ) -> anyhow::Result<Self> {
        if let Some(inherited) = handover.recall::<String>(NOTE).and_then(|pem| Self::parse(&pem, reachable(listen))) {
            return Ok(inherited);
        }
        let dir = dir.to_owned();
        let serving = crate::base::disk::offload(move || Self::load_or_make(&dir, listen, &credentials)).await?;
        handover.keep(NOTE, &serving.pem);
        Ok(serving)
    }

    #[expect(clippy::disallowed_methods, reason = "clippy.toml lists this function")]
    fn load_or_make(dir: &Path, listen: SocketAddr, credentials: &Credentials) -> anyhow::Result<Self> {
        let address = reachable(listen);
        let path = dir.join(KEY_FILE);
        let unusable =
            || format!("cannot use {}; check that {} is writable and has room", path.display(), dir.display());
        // Only a missing or damaged file is replaced: a running client trusts this one and no other.
        match crate::base::disk::read(&path).map(|pem| Self::parse(&String::from_utf8_lossy(&pem), address)) {
            Ok(Some(serving)) => return Ok(serving),
            Ok(None) => {
                tracing::warn!("replacing {KEY_FILE}, which is damaged or for another address; restart the client")
            }
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            Err(error) => return Err(error).with_context(unusable),
        }
        let pem = make(address.ip(), &credentials.upstream.name)?;
        crate::base::disk::replace(&path, pem.as_bytes(), 0o600).with_context(unusable)?;
        Self::parse(&pem, address).with_context(unusable)
    }

    fn parse(pem: &str, address: SocketAddr) -> Option<Self> {
        let chain: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>().ok()?;
        let [leaf, _ca] = chain.as_slice() else { return None };
        rustls::client::verify_server_name(&leaf.try_into().ok()?, &ServerName::from(address.ip())).ok()?;
        let key = PrivateKeyDer::from_pem_slice(pem.as_bytes()).ok()?;
        let key = CertifiedKey::from_der(vec![leaf.clone()], key, &crypto::provider()).ok()?;
        Some(Self {
            ca_pem: pem[pem.rfind(CERTIFICATE_START)?..].to_owned(),
            address,
            key: Arc::new(key),
            pem: pem.into(),
        })
    }

    /// Whether one kubeconfig can serve for this proxy and for an API server that is relayed to its port. Both
    /// certificates must hold one name, and both must take the same paths.
    pub fn can_be_relayed(&self, credentials: &Credentials) -> bool {
        let leaf = self.key.end_entity_cert().ok().and_then(|leaf| leaf.try_into().ok());
        credentials.server.prefix.is_empty()
            && leaf.is_some_and(|leaf| rustls::client::verify_server_name(&leaf, &credentials.upstream.name).is_ok())
    }

    fn cluster(&self, credentials: &Credentials) -> Value {
        let name = self.can_be_relayed(credentials).then(|| credentials.upstream.name.to_str());
        let mut trusted = self.ca_pem.clone();
        // Certificates alone: the file that they came from may hold a key too.
        for ca in CertificateDer::pem_slice_iter(&credentials.authority).flatten().filter(|_| name.is_some()) {
            let style = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
            trusted += &pem::encode_config(&pem::Pem::new("CERTIFICATE", ca.to_vec()), style);
        }
        let trusted = base64::prelude::BASE64_STANDARD.encode(trusted);
        let own = &credentials.kubeconfig.cluster;
        json!({
            "server": self.url(), "certificate-authority-data": trusted, "tls-server-name": name,
            "disable-compression": own.disable_compression, "extensions": own.extensions,
        })
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    /// Writes [`KEY_FILE`] again if it has been deleted, so that the next start keeps the client's trust.
    #[expect(clippy::disallowed_methods, reason = "clippy.toml lists this function")]
    pub fn restore(&self, dir: &Path) -> anyhow::Result<()> {
        let path = dir.join(KEY_FILE);
        if path.exists() {
            return Ok(());
        }
        crate::base::disk::replace(&path, self.pem.as_bytes(), 0o600).with_context(|| {
            format!("cannot write {}; check that its directory is writable and has room", path.display())
        })
    }

    /// A file that differs is left as it is if it then `must_stay`.
    #[expect(clippy::disallowed_methods, reason = "clippy.toml lists this function")]
    pub fn write_kubeconfig(
        &self,
        credentials: &Credentials,
        path: &Path,
        mode: u32,
        must_stay: impl FnOnce() -> bool,
    ) -> anyhow::Result<()> {
        let source = &credentials.kubeconfig;
        let without_nulls = |mut object: Value| {
            if let Some(fields) = object.as_object_mut() {
                fields.retain(|_, value| !value.is_null());
            }
            object
        };
        let context = json!({ "cluster": "leasegate", "user": source.user_name, "namespace": source.namespace });
        let wanted = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{ "name": "leasegate", "cluster": without_nulls(self.cluster(credentials)) }],
            "users": [{ "name": source.user_name, "user": without_nulls(serde_json::to_value(&source.user)?) }],
            "contexts": [{ "name": "leasegate", "context": without_nulls(context) }],
            "current-context": "leasegate",
        });
        if crate::base::disk::read_yaml::<Value>(path).is_ok_and(|found| found == wanted) || must_stay() {
            return Ok(());
        }
        crate::base::disk::replace(path, serde_saphyr::to_string(&wanted)?.as_bytes(), mode).with_context(|| {
            format!("cannot write {}; check that its directory is writable and has room", path.display())
        })
    }

    /// Whether the kubeconfig at `path` names another server: a kubelet that bootstraps again rewrites it so.
    #[expect(clippy::disallowed_methods, reason = "clippy.toml lists this function")]
    pub fn is_bypassed_by(&self, path: &Path) -> bool {
        let names_others = |text: &str| text.contains("server") && !text.contains(&self.url());
        crate::base::disk::read(path).is_ok_and(|bytes| names_others(&String::from_utf8_lossy(&bytes)))
    }
}

fn reachable(listen: SocketAddr) -> SocketAddr {
    match listen.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => (Ipv4Addr::LOCALHOST, listen.port()).into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => (Ipv6Addr::LOCALHOST, listen.port()).into(),
        _ => listen,
    }
}

/// Valid from 1970 to 4096, so that neither a wrong clock nor years of uptime matter. The CA's key is thrown away.
fn make(ip: IpAddr, cluster_name: &ServerName) -> Result<String, rcgen::Error> {
    let mut ca = CertificateParams::default();
    ca.not_before = rcgen::date_time_ymd(1970, 1, 1);
    ca.distinguished_name.push(DnType::CommonName, "leasegate-ca");
    ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let mut names = vec!["localhost".to_owned(), Ipv4Addr::LOCALHOST.to_string(), Ipv6Addr::LOCALHOST.to_string()];
    for name in [ip.to_string(), cluster_name.to_str().trim_end_matches('.').to_owned()] {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    let mut leaf = CertificateParams::new(names)?;
    leaf.not_before = ca.not_before;
    leaf.distinguished_name.push(DnType::CommonName, "leasegate");
    leaf.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ServerAuth];
    leaf.use_authority_key_identifier_extension = true;
    let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?;
    let key = KeyPair::generate()?;
    Ok([key.serialize_pem(), leaf.signed_by(&key, &ca)?.pem(), ca.pem()].concat())
}
