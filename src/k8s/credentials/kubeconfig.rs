//! Reads the part of a kubeconfig that its current context selects.
//!
//! kube's types for this file refuse some that a client starts with, such as one whose entries have no names. Its
//! `AuthInfo` also rewrites an `exec`, which must reach the client's new kubeconfig as it was.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use base64::Engine;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Deserialize, Serialize)]
pub struct Kubeconfig {
    pub server: ServerUrl,
    pub cluster: KubeconfigCluster,
    pub user_name: String,
    /// With its paths made absolute, so that it can be copied to another directory.
    pub user: KubeconfigUser,
    pub namespace: Option<String>,
    /// Every path that was read, or tried.
    pub files: Vec<PathBuf>,
    pub root: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct ServerUrl {
    pub host: String,
    pub port: u16,
    /// Empty, or a path with no slash at its end.
    pub prefix: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct KubeconfigFile {
    clusters: Option<Vec<KubeconfigEntry>>,
    users: Option<Vec<KubeconfigEntry>>,
    contexts: Option<Vec<KubeconfigEntry>>,
    current_context: Option<String>,
}

#[derive(Deserialize)]
struct KubeconfigEntry {
    name: Option<String>,
    cluster: Option<KubeconfigCluster>,
    user: Option<KubeconfigUser>,
    context: Option<KubeconfigContext>,
}

#[derive(Deserialize)]
struct KubeconfigContext {
    cluster: Option<String>,
    user: Option<String>,
    namespace: Option<String>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct KubeconfigCluster {
    server: Option<String>,
    pub tls_server_name: Option<String>,
    certificate_authority: Option<PathBuf>,
    certificate_authority_data: Option<String>,
    insecure_skip_tls_verify: Option<bool>,
    proxy_url: Option<String>,
    /// The proxy only copies this and `extensions` into the client's new kubeconfig.
    pub disable_compression: Option<Value>,
    pub extensions: Option<Value>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct KubeconfigUser {
    pub client_certificate: Option<PathBuf>,
    pub client_certificate_data: Option<String>,
    pub client_key: Option<PathBuf>,
    pub client_key_data: Option<String>,
    pub token: Option<String>,
    #[serde(rename = "tokenFile")]
    pub token_file: Option<PathBuf>,
    pub exec: Option<Map<String, Value>>,
    /// Other keys, such as `as`, which the proxy only copies into the client's new kubeconfig.
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl Kubeconfig {
    /// With a `root`, `path` and all that it names are those of the host whose root directory that is.
    pub fn read(path: &Path, root: Option<&Path>) -> anyhow::Result<Self> {
        let path = std::path::absolute(path)?;
        let file: Option<KubeconfigFile> =
            crate::base::disk::read_yaml(&root.map_or(path.clone(), |root| crate::base::disk::below(root, &path)))?;
        let file = file.context("it is empty; name the file that the client itself uses")?;
        let current = file.current_context.filter(|name| !name.is_empty());
        let context = pick("context", file.contexts, current.as_deref())?.context;
        let context = context.context("its context is empty; give it a cluster and a user")?;
        let mut cluster = pick("cluster", file.clusters, context.cluster.as_deref())?.cluster.unwrap_or_default();
        let user = pick("user", file.users, context.user.as_deref())?;
        let user_name = user.name.unwrap_or_default();
        let mut user = user.user.unwrap_or_default();

        let dir = path.parent().unwrap_or(&path);
        let paths = [&mut cluster.certificate_authority, &mut user.client_certificate, &mut user.client_key];
        for path in paths.into_iter().chain([&mut user.token_file]) {
            *path = path.take().filter(|path| !path.as_os_str().is_empty()).map(|path| dir.join(path));
        }
        let texts = [&mut cluster.tls_server_name, &mut cluster.proxy_url, &mut cluster.certificate_authority_data];
        for text in
            texts.into_iter().chain([&mut user.client_certificate_data, &mut user.client_key_data, &mut user.token])
        {
            text.take_if(|text| text.trim().is_empty());
        }
        if let Some(Value::String(command)) = user.exec.as_mut().and_then(|exec| exec.get_mut("command"))
            && command.contains('/')
        {
            *command = dir.join(&command).to_string_lossy().into_owned();
        }

        refuse_unsupported(&cluster, &user)?;
        let server = ServerUrl::parse(cluster.server.as_deref().context("its cluster has no `server`; add one")?)?;
        let namespace = context.namespace;
        let root = root.map(Path::to_owned);
        Ok(Self { server, cluster, user_name, user, namespace, files: vec![path], root })
    }

    pub fn in_cluster(dir: &Path) -> anyhow::Result<Self> {
        let variable = |name| {
            let value = std::env::var(name).ok().filter(|value| !value.is_empty());
            value.with_context(|| format!("{name} is not set, so this is no pod; use --kubeconfig"))
        };
        let host = variable("KUBERNETES_SERVICE_HOST")?;
        let port = variable("KUBERNETES_SERVICE_PORT")?;
        let port = port.parse().context("KUBERNETES_SERVICE_PORT is not a port number")?;
        let dir = std::path::absolute(dir)?;
        Ok(Self {
            server: ServerUrl { host, port, prefix: String::new() },
            cluster: KubeconfigCluster {
                certificate_authority: Some(dir.join("ca.crt")),
                ..KubeconfigCluster::default()
            },
            user_name: "service-account".into(),
            user: KubeconfigUser { token_file: Some(dir.join("token")), ..KubeconfigUser::default() },
            namespace: std::fs::read_to_string(dir.join("namespace")).ok().map(|name| name.trim().to_owned()),
            files: Vec::new(),
            root: None,
        })
    }

    /// The CA bundle, as PEM.
    pub fn authority(&mut self) -> anyhow::Result<Vec<u8>> {
        let data = self.cluster.certificate_authority_data.clone();
        let path = self.cluster.certificate_authority.clone();
        ensure!(
            data.is_some() || path.is_some(),
            "it has no `certificate-authority`, and leasegate does not trust the system's; add that or \
             `certificate-authority-data`"
        );
        self.material("certificate-authority", data, path)
    }

    /// The content of a field that is either embedded or a path. Embedded data wins, as it does in client-go.
    pub fn material(&mut self, field: &str, data: Option<String>, path: Option<PathBuf>) -> anyhow::Result<Vec<u8>> {
        match (data, path) {
            (Some(data), _) => {
                let decoded = base64::prelude::BASE64_STANDARD.decode(data.split_whitespace().collect::<String>());
                decoded.map_err(|_| anyhow!("its `{field}-data` is not base64; encode the PEM with `base64 -w0`"))
            }
            (None, Some(path)) => {
                self.file(&path).with_context(|| format!("cannot read its `{field}` {}", path.display()))
            }
            (None, None) => bail!("it has no `{field}`; add that or `{field}-data`"),
        }
    }

    pub fn file(&mut self, path: &Path) -> std::io::Result<Vec<u8>> {
        let bytes = crate::base::disk::read(&self.follow(path))?;
        Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
    }

    /// Notes `path` as one to watch for changes, and returns where it is to be read.
    pub fn follow(&mut self, path: &Path) -> PathBuf {
        if !self.files.iter().any(|known| known == path) {
            self.files.push(path.to_owned());
        }
        self.locate(path)
    }

    pub fn locate(&self, path: &Path) -> PathBuf {
        self.root.as_deref().map_or_else(|| path.to_owned(), |root| crate::base::disk::below(root, path))
    }
}

impl KubeconfigUser {
    pub fn has_certificate(&self) -> bool {
        self.client_certificate.is_some() || self.client_certificate_data.is_some()
    }
}

/// The entry called `name`, or with no name to go by, the only one.
fn pick(kind: &str, entries: Option<Vec<KubeconfigEntry>>, name: Option<&str>) -> anyhow::Result<KubeconfigEntry> {
    let mut entries = entries.unwrap_or_default();
    let found = match name {
        Some(name) => entries.iter().position(|entry| entry.name.as_deref() == Some(name)),
        None => (entries.len() == 1).then_some(0),
    };
    let names = entries.iter().filter_map(|entry| entry.name.as_deref()).collect::<Vec<_>>().join(", ");
    found.map(|index| entries.swap_remove(index)).ok_or_else(|| match name {
        _ if entries.is_empty() => anyhow!("it has no {kind}s; name the kubeconfig that the client itself uses"),
        Some(name) => anyhow!("it has no {kind} named `{name}`; choose one of: {names}"),
        None if kind == "context" => anyhow!("it has no `current-context`; set it to one of: {names}"),
        None => anyhow!("its context names no {kind}; choose one of: {names}"),
    })
}

fn refuse_unsupported(cluster: &KubeconfigCluster, user: &KubeconfigUser) -> anyhow::Result<()> {
    let has = |key| user.rest.get(key).is_some_and(|value| !value.is_null() && value != "");
    ensure!(
        cluster.proxy_url.is_none(),
        "`proxy-url` is not supported, because leasegate must reach each API server itself; remove it"
    );
    ensure!(
        cluster.insecure_skip_tls_verify != Some(true),
        "`insecure-skip-tls-verify` is not supported, because every API server is verified; \
         give `certificate-authority` instead"
    );
    ensure!(!has("auth-provider"), "`auth-provider` is not supported; use an `exec` plugin that yields a token");
    ensure!(!has("password"), "`username` and `password` are not supported; use a certificate or a token");
    Ok(())
}

impl ServerUrl {
    fn parse(url: &str) -> anyhow::Result<Self> {
        let url = url.trim();
        let url = if url.contains("://") { url.to_owned() } else { format!("https://{url}") };
        // The URL is not quoted, since it can hold a password.
        let invalid = || anyhow!("its `server` is not a URL; write it as https://HOST:PORT");
        let uri: http::Uri = url.parse().map_err(|_| invalid())?;
        ensure!(uri.scheme_str() == Some("https"), "its `server` does not use https; write it as https://HOST:PORT");
        let (authority, host) = uri.authority().zip(uri.host().filter(|host| !host.is_empty())).ok_or_else(invalid)?;
        let port = if authority.as_str().ends_with(host) { 443 } else { uri.port_u16().ok_or_else(invalid)? };
        let prefix = uri.path().trim_end_matches('/').to_owned();
        Ok(Self { host: host.trim_matches(['[', ']']).to_ascii_lowercase(), port, prefix })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: &str = "s3cr3t";
    const FILE: &str = "\
current-context: c
contexts:
- name: c
  context: {cluster: k, user: u}
clusters:
- name: k
  cluster:
    server: https://api.example:6443/prefix
    certificate-authority-data: UEVN
users:
- name: u
  user:
    client-certificate: pki/client.pem
    as-groups: [a]
    novel: {x: 1}
    exec: {command: ./login, args: [-v]}
    token: s3cr3t
";

    fn read(dir: &Path, bytes: &[u8]) -> anyhow::Result<Kubeconfig> {
        std::fs::write(dir.join("kubeconfig"), bytes).unwrap();
        Kubeconfig::read(&dir.join("kubeconfig"), None)
    }

    #[test]
    fn what_kubes_types_refuse_is_read() {
        let dir = tempfile::tempdir().unwrap();
        assert!(kube::config::Kubeconfig::from_yaml(FILE).is_ok());
        for (old, new) in [
            ("current-context: c\ncontexts:\n- name: c\n ", "contexts:\n-"),
            ("cluster: k, ", ""),
            ("    server:", "    extensions: [{name: provider}]\n    server:"),
            ("args: [-v]", "provideClusterInfo: null"),
        ] {
            let text = FILE.replace(old, new);
            assert!(kube::config::Kubeconfig::from_yaml(&text).is_err(), "{text}");
            assert_eq!(read(dir.path(), text.as_bytes()).unwrap().server.host, "api.example");
        }
    }

    #[test]
    fn a_users_unknown_keys_are_kept_and_none_is_added() {
        let dir = tempfile::tempdir().unwrap();
        let user = serde_json::to_value(read(dir.path(), FILE.as_bytes()).unwrap().user).unwrap();
        assert_eq!((&user["novel"]["x"], &user["as-groups"][0]), (&1.into(), &"a".into()));
        assert_eq!(user["exec"], serde_json::json!({"command": dir.path().join("./login"), "args": ["-v"]}));
    }

    #[test]
    fn no_damaged_file_panics_or_has_its_token_quoted() {
        let dir = tempfile::tempdir().unwrap();
        let json = crate::base::disk::parse_yaml::<Value>(FILE).unwrap().to_string();
        let mut usable = 0;
        for bytes in crate::base::fuzz::mutations([FILE.as_bytes(), json.as_bytes()], 3000) {
            match read(dir.path(), &bytes).and_then(|mut file| file.authority().map(|_| file)) {
                Ok(file) => {
                    assert!(!file.server.host.is_empty() && !file.server.prefix.ends_with('/'));
                    assert!(file.user.client_certificate.is_none_or(|path| path.is_absolute()));
                    usable += 1;
                }
                Err(error) => assert!(!format!("{error:#}").contains(SECRET), "{error:#}"),
            }
        }
        assert!(usable > 50, "{usable}");
    }

    #[test]
    fn a_server_is_read_in_every_form() {
        for (url, host, port, prefix) in [
            ("https://api.example:6443", "api.example", 6443, ""),
            (" HTTPS://API.example/ ", "api.example", 443, ""),
            ("api.example:6443", "api.example", 6443, ""),
            ("https://[2001:db8::1]:16443/k8s/clusters/c-1/", "2001:db8::1", 16443, "/k8s/clusters/c-1"),
        ] {
            assert_eq!(ServerUrl::parse(url).unwrap(), ServerUrl { host: host.into(), port, prefix: prefix.into() });
        }
        for url in ["http://api.example", "https://", "https://api.example:99999", "https://a b"] {
            assert!(ServerUrl::parse(url).unwrap_err().to_string().contains("https://HOST:PORT"), "{url}");
        }
    }
}
