//! Finds out whether a proxy would work, and changes nothing.

mod capacity;
mod places;
mod reservation;
mod rows;
mod servers;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};

use self::rows::CheckVerdict;
pub use self::rows::Rows;
use super::client::Client;
use super::detect::kubelet::{Kubelet, is_https_proxy};
use super::detect::version;
use super::files::plan::Plan;
use super::files::{containerd, state};
use super::host::Host;
use super::setup::{ResourceRequests, Setup};
use crate::k8s::credentials::Credentials;
use crate::policy::skew::{Minor, Needs};
use crate::telemetry::control;
use crate::telemetry::standing::{ClientStatus, Protection};

pub struct CheckReport {
    pub rows: Rows,
    /// The client's protection, if leasegate is installed.
    pub client_status: Option<ClientStatus>,
    credentials: Option<Arc<Credentials>>,
    /// What the pod can request without evicting another.
    requests: ResourceRequests,
    /// The port for other clients, if it is free.
    relay_listen: Option<SocketAddr>,
    working: BTreeSet<SocketAddr>,
}

/// On a host that is not live, only the files are checked.
pub async fn run(host: &Host, setup: &Setup, installed: Option<&Setup>) -> CheckReport {
    let mut rows = Rows::default();
    let mut client_status = None;
    if let Some(installed) = installed.filter(|_| host.is_live()) {
        client_status = Some(check_install(&mut rows, host, installed).await);
    }
    let credentials = check_credentials(&mut rows, setup.credentials(host).await);
    check_config(&mut rows, host, setup);
    let mut requests = capacity::wanted(setup);
    let mut working = BTreeSet::new();
    let mut relay_listen = setup.relay_listen;
    let kubelet = Kubelet::find(host).ok();
    if let Some(kubelet) = kubelet.as_ref().filter(|_| setup.is_pod()) {
        check_image_policy(&mut rows, kubelet, setup.client);
    }
    if host.is_live() {
        check_ports(&mut rows, setup, installed);
        relay_listen = relay_listen.filter(|&address| check_relay_port(&mut rows, address, installed));
    }
    if let Some(credentials) = credentials.as_ref().filter(|_| host.is_live()) {
        let version = check_client_version(&mut rows, host, setup).await;
        let mut needs = Needs::of_user(&credentials.client, version);
        needs.strict |= setup.client != Client::Kubelet;
        let remembered = remembered(host, setup, installed).await;
        working = servers::check(&mut rows, credentials, setup, needs, remembered).await;
        let in_own_environment =
            std::env::vars_os().any(|(name, value)| is_https_proxy(&name.to_string_lossy(), &value.to_string_lossy()));
        if working.is_empty() && (in_own_environment || kubelet.is_some_and(|kubelet| kubelet.has_https_proxy)) {
            let detail = "it is set, and leasegate does not use it, because it must reach each API server itself: if \
                          that is the only way out, leasegate cannot serve this node";
            rows.add("HTTPS_PROXY", CheckVerdict::Warning, detail);
        }
        if setup.is_pod() && !working.is_empty() {
            requests = capacity::check(&mut rows, host, setup, &working).await;
        }
    }
    CheckReport { rows, client_status, credentials, requests, relay_listen, working }
}

impl CheckReport {
    /// Not for the watchdog, which can write to few of them.
    pub fn check_places(&mut self, host: &Host, setup: &Setup) {
        places::check(&mut self.rows, host, setup);
    }

    /// Writes the proxy's manifest or unit, and returns whether that changed it.
    pub(super) async fn put_proxy(&self, host: &Host, plan: &Plan) -> Result<bool> {
        let credentials = self.credentials.as_ref().context("the credentials cannot be used")?;
        reservation::put_proxy(host, plan, credentials, &self.working).await
    }

    /// Fits `setup` to the node and gives the credentials, if a proxy can work here.
    pub(super) fn approve(&self, setup: &mut Setup) -> Result<Arc<Credentials>> {
        setup.requests = self.requests;
        setup.relay_listen = self.relay_listen;
        let blocker = self.rows.blocker();
        self.credentials.clone().filter(|_| blocker.is_none()).with_context(|| blocker.unwrap_or_default())
    }
}

/// The API servers that the proxy for the same kubeconfig has stored, whether it is installed or only running.
async fn remembered(host: &Host, setup: &Setup, installed: Option<&Setup>) -> BTreeSet<SocketAddr> {
    let served = match installed {
        Some(installed) => Some(installed.kubeconfig.clone()),
        None => control::status(&setup.state_dir).await.ok().and_then(|status| status.kubeconfig),
    };
    let is_same = served.as_ref() == Some(&setup.kubeconfig);
    if is_same { state::remembered(host, setup).into_iter().collect() } else { BTreeSet::new() }
}

async fn check_install(rows: &mut Rows, host: &Host, installed: &Setup) -> ClientStatus {
    let client_status =
        crate::node::status::for_install(host, installed, control::status(&installed.state_dir).await.is_ok()).await;
    let verdict = match client_status.state {
        Protection::Protected if client_status.fix.is_none() => CheckVerdict::Ok,
        Protection::Protected | Protection::Relayed => CheckVerdict::Warning,
        Protection::Direct | Protection::Absent | Protection::Unknown => CheckVerdict::Survivable,
    };
    rows.add("install", verdict, client_status.in_one_line());
    client_status
}

fn check_credentials(rows: &mut Rows, loaded: Result<Arc<Credentials>>) -> Option<Arc<Credentials>> {
    let usable =
        loaded.map_err(|error| format!("{error:#}")).and_then(|loaded| loaded.unusable().map_or(Ok(loaded), Err));
    let credentials = match usable {
        Ok(credentials) => credentials,
        Err(problem) => {
            rows.add("credentials", CheckVerdict::Failed, problem);
            return None;
        }
    };
    let until = credentials.expires.map(|end| format!(", valid until {end}")).unwrap_or_default();
    rows.add("credentials", CheckVerdict::Ok, format!("{}{until}", credentials.client));
    for warning in &credentials.warnings {
        rows.add("credentials", CheckVerdict::Warning, warning);
    }
    if !credentials.server.prefix.is_empty() {
        let detail = "the kubeconfig's server has a path, which no relay can add: while the proxy is away the client \
                      has no route, and after 20 s it is restarted direct";
        rows.add("relay", CheckVerdict::Warning, detail);
    }
    Some(credentials)
}

fn check_config(rows: &mut Rows, host: &Host, setup: &Setup) {
    let Some(file) = &setup.config else { return };
    match crate::base::config::Config::load(&host.path(file)) {
        Ok((_, warnings)) => {
            rows.add("config", CheckVerdict::Ok, file.display().to_string());
            for warning in warnings {
                rows.add("config", CheckVerdict::Warning, warning);
            }
        }
        Err(error) => rows.add("config", CheckVerdict::Failed, format!("{error:#}")),
    }
}

fn check_image_policy(rows: &mut Rows, kubelet: &Kubelet, client: Client) {
    if let Some(policy) = kubelet.config.policy_that_blocks(&containerd::repository(client)) {
        let detail = format!(
            "under {policy} the kubelet would never start the pod, whose image is in no registry: pass --systemd, or \
             use NeverVerifyAllowlistedImages with localhost/leasegate/* in preloadedImagesVerificationAllowlist"
        );
        rows.add("image policy", CheckVerdict::Failed, detail);
    }
}

/// Returns whether the relay can have its port. The client does not need the relay, so a taken port is only a warning.
fn check_relay_port(rows: &mut Rows, address: SocketAddr, installed: Option<&Setup>) -> bool {
    let is_ours = installed.and_then(|setup| setup.relay_listen).is_some_and(|ours| ours.port() == address.port());
    let (verdict, detail) = match std::net::TcpListener::bind(address) {
        Ok(_) => (CheckVerdict::Ok, "free".into()),
        Err(_) if is_ours => (CheckVerdict::Ok, "in use, and assigned to the installed proxy".into()),
        Err(error) => (
            CheckVerdict::Warning,
            format!("{error}, so the node's other clients get no relay: free it, or pass another --relay-listen"),
        ),
    };
    rows.add(format!("port {address}"), verdict, detail);
    verdict == CheckVerdict::Ok
}

fn check_ports(rows: &mut Rows, setup: &Setup, installed: Option<&Setup>) {
    for (flag, address) in [("--listen", setup.listen), ("--metrics-listen", setup.metrics_listen)] {
        let is_ours =
            installed.is_some_and(|ours| [ours.listen.port(), ours.metrics_listen.port()].contains(&address.port()));
        let (verdict, detail) = match std::net::TcpListener::bind(address) {
            Ok(_) => (CheckVerdict::Ok, "free".into()),
            Err(error) if is_ours && error.kind() == std::io::ErrorKind::AddrInUse => {
                (CheckVerdict::Ok, "in use, and assigned to the installed proxy".into())
            }
            Err(error) => (
                CheckVerdict::Failed,
                format!("{error}: free it (`ss -ltnp` shows who has it), or pass another {flag}"),
            ),
        };
        rows.add(format!("port {address}"), verdict, detail);
    }
}

async fn check_client_version(rows: &mut Rows, host: &Host, setup: &Setup) -> Option<Minor> {
    const SUBJECT: &str = "client version";
    let Some(found) = version::of_client(host, setup).await else {
        rows.add(SUBJECT, CheckVerdict::Ok, "not known here; pass --client-version to see which servers are too old");
        return None;
    };
    let detail = format!("{}, from {}", found.version, found.source);
    // The flag is remembered, and so outlives an upgrade of the client.
    let actual = if setup.client_version.is_some() { version::on_disk(host, &setup.kubeconfig).await } else { None };
    match actual.filter(|actual| actual.version != found.version) {
        Some(actual) => {
            let source = actual.source;
            let version = actual.version;
            let detail = format!("{detail}, but {source} says {version}: install with `--client-version auto`");
            rows.add(SUBJECT, CheckVerdict::Warning, detail);
        }
        None => rows.add(SUBJECT, CheckVerdict::Ok, detail),
    }
    Some(found.version)
}
