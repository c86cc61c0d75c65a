//! Finds out whether a proxy would work, and changes nothing.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use jiff::Timestamp;
use tokio::time::{Instant, timeout};

use super::client::Client;
use super::host::Host;
use super::setup::Setup;
use super::{route, version, watchdog};
use crate::backends::direct::Direct;
use crate::backends::{Failure, HostPort, discovery, resolve};
use crate::credentials::Credentials;
use crate::policy::reply;
use crate::policy::skew::{Minor, Needs, ServerVersion};
use crate::policy::state::{Blame, Cause};
use crate::terminal;

const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Ok,
    Warning,
    /// One API server failed, which the proxy is there to survive.
    BackendFailed,
    Failed,
}

struct Row {
    subject: String,
    verdict: Verdict,
    detail: String,
}

#[derive(Default)]
pub struct Report {
    rows: Vec<Row>,
    credentials: Option<Arc<Credentials>>,
}

/// Of a host that is not live, only the files are checked.
pub async fn run(host: &Host, setup: &Setup, installed: Option<&Setup>) -> Report {
    let mut report = Report::default();
    match setup.credentials(host).await {
        Ok(credentials) => report.check_credentials(credentials),
        Err(error) => report.add("credentials", Verdict::Failed, format!("{error:#}")),
    }
    if let Some(file) = &setup.config {
        match crate::config::Config::load(&host.path(file)) {
            Ok((_, warnings)) => {
                report.add("config", Verdict::Ok, file.display().to_string());
                warnings.into_iter().for_each(|warning| report.add("config", Verdict::Warning, warning));
            }
            Err(error) => report.add("config", Verdict::Failed, format!("{error:#}")),
        }
    }
    if !host.is_live() {
        return report;
    }
    if let Some(installed) = installed {
        report.check_install(host, installed).await;
    }
    for (flag, address) in [("--listen", setup.listen), ("--metrics-listen", setup.metrics_listen)] {
        let is_ours =
            installed.is_some_and(|ours| [ours.listen.port(), ours.metrics_listen.port()].contains(&address.port()));
        let (verdict, detail) = match std::net::TcpListener::bind(address) {
            Ok(_) => (Verdict::Ok, "free".into()),
            Err(error) if is_ours && error.kind() == std::io::ErrorKind::AddrInUse => {
                (Verdict::Ok, "in use, and assigned to the installed proxy".into())
            }
            Err(error) => {
                (Verdict::Failed, format!("{error}: free it (`ss -ltnp` shows who has it), or pass another {flag}"))
            }
        };
        report.add(format!("port {address}"), verdict, detail);
    }
    if let Some(credentials) = report.credentials.clone() {
        let version = report.check_client_version(host, setup).await;
        let mut needs = Needs::of_user(&credentials.client, version);
        needs.strict |= setup.client != Client::Kubelet;
        report.check_backends(&credentials, setup, needs).await;
    }
    report
}

/// Why no API server would accept these credentials.
pub(super) fn unusable(credentials: &Credentials) -> Option<String> {
    let expired = credentials.expires.filter(|&end| end <= Timestamp::now());
    let expired = expired.map(|end| format!("the client certificate expired at {end}: renew it, or correct the clock"));
    credentials.problem.clone().or(expired)
}

impl Report {
    pub fn table(&self) -> String {
        let rows = self.rows.iter().map(|row| {
            let result = match row.verdict {
                Verdict::Ok => "ok",
                Verdict::Warning => "warning",
                Verdict::BackendFailed | Verdict::Failed => "FAILED",
            };
            [row.subject.clone(), result.into(), row.detail.clone()]
        });
        terminal::table(&["CHECK", "RESULT", "DETAIL"], rows)
    }

    pub fn failures(&self) -> usize {
        self.rows.iter().filter(|row| matches!(row.verdict, Verdict::Failed | Verdict::BackendFailed)).count()
    }

    /// The credentials, if a proxy can work with them here.
    pub(super) fn passed(self) -> Option<Arc<Credentials>> {
        self.credentials.filter(|_| self.rows.iter().all(|row| row.verdict != Verdict::Failed))
    }

    fn add(&mut self, subject: impl Into<String>, verdict: Verdict, detail: impl Into<String>) {
        self.rows.push(Row { subject: subject.into(), verdict, detail: detail.into() });
    }

    fn check_credentials(&mut self, credentials: Arc<Credentials>) {
        if let Some(problem) = unusable(&credentials) {
            return self.add("credentials", Verdict::Failed, problem);
        }
        let until = credentials.expires.map(|end| format!(", valid until {end}")).unwrap_or_default();
        self.add("credentials", Verdict::Ok, format!("{}{until}", credentials.client));
        credentials.warnings.iter().for_each(|warning| self.add("credentials", Verdict::Warning, warning));
        self.credentials = Some(credentials);
    }

    async fn check_install(&mut self, host: &Host, installed: &Setup) {
        let client = installed.client;
        if let Some(notice) = route::fallback_notice(host, client) {
            return self.add("install", Verdict::Warning, notice);
        }
        let problem = match watchdog::probe(host, installed).await {
            Err(error) => format!("the proxy does not answer ({error:#})"),
            Ok(()) if !route::is_proxied(host, client) => format!("the {client} connects directly"),
            Ok(()) => return self.add("install", Verdict::Ok, format!("the {client} is behind the proxy")),
        };
        self.add("install", Verdict::Warning, format!("{problem}: run `leasegate install --for {client}`"));
    }

    async fn check_client_version(&mut self, host: &Host, setup: &Setup) -> Option<Minor> {
        const SUBJECT: &str = "client version";
        let Some(found) = version::of_client(host, setup).await else {
            self.add(SUBJECT, Verdict::Ok, "not known here; pass --client-version to see which servers are too old");
            return None;
        };
        let detail = format!("{}, from {}", found.version, found.source);
        // The flag is remembered, and so outlives an upgrade of the client.
        let actual =
            if setup.client_version.is_some() { version::on_disk(host, &setup.kubeconfig).await } else { None };
        match actual.filter(|actual| actual.version != found.version) {
            Some(actual) => {
                let (source, version) = (actual.source, actual.version);
                let detail = format!("{detail}, but {source} says {version}: install with `--client-version auto`");
                self.add(SUBJECT, Verdict::Warning, detail);
            }
            None => self.add(SUBJECT, Verdict::Ok, detail),
        }
        Some(found.version)
    }

    async fn check_backends(&mut self, credentials: &Arc<Credentials>, setup: &Setup, needs: Needs) {
        let entry = HostPort::from(&credentials.server);
        let names: Vec<HostPort> =
            std::iter::once(entry).chain(setup.backends.iter().flat_map(|b| b.parse())).collect();
        let lookups =
            join_all(names.iter().map(|name| timeout(PATIENCE, resolve::lookup(&name.host, name.port)))).await;
        let (mut entries, mut named) = (BTreeSet::new(), BTreeSet::new());
        for (index, (name, found)) in names.iter().zip(lookups).enumerate() {
            match found.unwrap_or_else(|late| Err(late.into())) {
                Ok(addresses) if index == 0 => entries.extend(addresses),
                Ok(addresses) => named.extend(addresses),
                Err(error) => {
                    let detail = format!("{error:#}: correct the name, /etc/hosts or /etc/resolv.conf");
                    self.add(format!("backend {name}"), Verdict::BackendFailed, detail);
                }
            }
        }
        let known = &entries | &named;
        let mut calls = join_all(known.iter().map(|&address| call(credentials, address))).await;
        let listed: BTreeSet<_> = calls.iter().flat_map(|call| &call.listed).copied().collect();
        calls.extend(join_all(listed.difference(&known).map(|&address| call(credentials, address))).await);

        let entry_version =
            calls.iter().filter(|call| entries.contains(&call.address)).filter_map(|it| it.version).min();
        let mut working = BTreeSet::new();
        let mut barred = 0;
        for Call { address, outcome, version, .. } in calls {
            let sources = [(&entries, "kubeconfig"), (&named, "configured"), (&listed, "discovered")];
            let sources: Vec<_> =
                sources.iter().filter(|(set, _)| set.contains(&address)).map(|(_, name)| *name).collect();
            let passed_over = needs.judge(version, entries.contains(&address), entry_version);
            match passed_over {
                _ if outcome.is_err() => {}
                Some(why) if why.is_barred() => barred += 1,
                _ => _ = working.insert(address),
            }
            let (verdict, detail) = match (outcome, passed_over) {
                (Ok(_), Some(why)) => (Verdict::Warning, format!("passed over: {why} ({})", sources.join(", "))),
                (Ok(detail), None) => (Verdict::Ok, format!("{detail} ({})", sources.join(", "))),
                (Err(detail), _) => (Verdict::BackendFailed, detail),
            };
            self.add(format!("backend {address}"), verdict, detail);
        }
        // Beside a list from the cluster, the kubeconfig's server is only another way to one of those.
        let choices = if listed.is_empty() { working.len() } else { (&working & &(&listed | &named)).len() };
        if working.is_empty() {
            let which = if barred > 0 { " that the client may use" } else { "" };
            self.add(
                "backends",
                Verdict::Failed,
                format!("no API server{which} works: mend one of the failures above"),
            );
        } else if choices < 2 {
            let fix = match listed.is_empty() {
                _ if barred > 0 => "finish the upgrade of the others",
                true => "this user cannot list the others: grant that, or name them with --backend",
                false => "add another, or make it reachable from this host",
            };
            self.add(
                "backends",
                Verdict::Warning,
                format!("only one API server to choose from, so nothing to fail over to; {fix}"),
            );
        }
    }
}

struct Call {
    address: SocketAddr,
    outcome: Result<String, String>,
    /// Of the API that it serves.
    version: Option<Minor>,
    /// The API servers that this one knows of.
    listed: Vec<SocketAddr>,
}

async fn call(credentials: &Arc<Credentials>, address: SocketAddr) -> Call {
    let silent =
        || format!("no answer in {} s: check that the server runs and no firewall drops this", PATIENCE.as_secs());
    match timeout(PATIENCE, authenticate(credentials, address)).await.unwrap_or_else(|_| Err(silent())) {
        Ok((server, detail)) => {
            let listed = timeout(PATIENCE, discovery::ask(&server)).await.ok().flatten().unwrap_or_default();
            let answer = timeout(PATIENCE, server.get("/version")).await.ok().and_then(Result::ok);
            let version = answer.and_then(|answer| ServerVersion::parse(answer.body())).map(|version| version.minor);
            Call { address, outcome: Ok(detail), version, listed }
        }
        Err(detail) => Call { address, outcome: Err(detail), version: None, listed: Vec::new() },
    }
}

async fn authenticate(credentials: &Arc<Credentials>, address: SocketAddr) -> Result<(Direct, String), String> {
    let server = Direct::open(credentials.clone(), address).await.map_err(explain)?;
    let began = Instant::now();
    // Unlike /readyz, this is closed to anonymous callers, so it proves that the credentials count.
    match server.get("/api").await.map_err(explain)?.status().as_u16() {
        // A path is looked up only after the caller has been let in.
        200 | 404 => {}
        401 => {
            return Err("it refuses the credentials (401): renew them, or check that this is the right cluster".into());
        }
        403 => {
            return Err(
                "it forbids /api (403): check that the kubeconfig names a user, or wait if it has just started".into(),
            );
        }
        other => return Err(format!("it answers /api with {other}: check the address, and read the server's log")),
    }
    let latency = terminal::span(began.elapsed());
    let ready = server.get("/readyz").await.map_err(explain)?;
    if !ready.status().is_success() {
        let (status, failing) = (ready.status().as_u16(), reply::failing_checks(ready.body()));
        return Err(format!(
            "it is not ready ({status}) {}: read the server's log",
            failing[..failing.len().min(5)].join(", ")
        ));
    }
    Ok((server, format!("authenticated in {latency}, ready")))
}

fn explain(failure: Failure) -> String {
    let fix = match failure.blame {
        Blame::Server(Cause::Untrusted) => {
            "check that it belongs to this cluster, and the kubeconfig's CA and tls-server-name"
        }
        _ => "check that an API server listens there and that this host may reach it",
    };
    format!("{failure}: {fix}")
}
