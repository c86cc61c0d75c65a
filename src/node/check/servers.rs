//! Probes each API server that the proxy would know of.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use http::StatusCode;
use tokio::time::{Instant, timeout};

use super::rows::{CheckVerdict, Rows};
use crate::base::terminal;
use crate::health::state::{Blame, Cause};
use crate::k8s::client::{ApiClient, ApiError, within};
use crate::k8s::credentials::Credentials;
use crate::k8s::resolve::{self, HostPort};
use crate::node::setup::Setup;
use crate::policy::probe::{ProbeOutcome, ServerProbe};
use crate::policy::skew::{Minor, Needs, ServerVersion};
use crate::upstream::discovery;

const TIMEOUT: Duration = Duration::from_secs(5);

/// Adds a row for each server, and returns those that work.
pub async fn check(
    rows: &mut Rows,
    credentials: &Arc<Credentials>,
    setup: &Setup,
    needs: Needs,
    remembered: BTreeSet<SocketAddr>,
) -> BTreeSet<SocketAddr> {
    let entry = HostPort::from(&credentials.server);
    let names: Vec<HostPort> = std::iter::once(entry).chain(setup.backends.iter().flat_map(|b| b.parse())).collect();
    let lookups = join_all(names.iter().map(|name| timeout(TIMEOUT, resolve::lookup(&name.host, name.port)))).await;
    let by_name: Vec<Vec<_>> = lookups.iter().flatten().flatten().cloned().collect();
    let mut entries = BTreeSet::new();
    let mut named = BTreeSet::new();
    for (index, (name, found)) in names.iter().zip(lookups).enumerate() {
        match found.unwrap_or_else(|late| Err(late.into())) {
            Ok(addresses) if index == 0 => entries.extend(addresses),
            Ok(addresses) => named.extend(addresses),
            Err(error) => {
                let detail = format!("{error:#}: correct the name, /etc/hosts or /etc/resolv.conf");
                rows.add(format!("backend {name}"), CheckVerdict::Survivable, detail);
            }
        }
    }
    let known = &(&entries | &named) | &remembered;
    let mut results = join_all(known.iter().map(|&address| probe_server(credentials, address))).await;
    let listed: BTreeSet<_> = results.iter().flat_map(|result| &result.listed).copied().collect();
    results.extend(join_all(listed.difference(&known).map(|&address| probe_server(credentials, address))).await);

    let entry_version =
        results.iter().filter(|result| entries.contains(&result.address)).filter_map(|result| result.version).min();
    let mut working = BTreeSet::new();
    let answered: BTreeSet<_> =
        results.iter().filter(|result| result.outcome.is_ok()).map(|result| result.address).collect();
    let has_working_twin = |address: SocketAddr| {
        let mut twins = by_name.iter().filter(|addresses| addresses.contains(&address)).flatten();
        twins.any(|twin| twin.is_ipv4() != address.is_ipv4() && answered.contains(twin))
    };
    let mut barred = 0;
    let unlisted = &(&(&remembered - &listed) - &entries) - &named;
    for ServerResult { address, outcome, version, .. } in results {
        let sources =
            [(&entries, "kubeconfig"), (&named, "configured"), (&listed, "discovered"), (&unlisted, "remembered")];
        let sources: Vec<_> = sources.iter().filter(|(set, _)| set.contains(&address)).map(|(_, name)| *name).collect();
        let passed_over = needs.judge(version, entries.contains(&address), entry_version);
        match passed_over {
            _ if outcome.is_err() => {}
            Some(why) if why.is_barred() => barred += 1,
            _ => {
                working.insert(address);
            }
        }
        let (verdict, detail) = match (outcome, passed_over) {
            (Ok(_), Some(why)) => (CheckVerdict::Warning, format!("passed over: {why} ({})", sources.join(", "))),
            (Ok(detail), None) => (CheckVerdict::Ok, format!("{detail} ({})", sources.join(", "))),
            // A client tries a name's other family too, and `localhost` often has one that nothing listens on.
            (Err(detail), _) if !listed.contains(&address) && has_working_twin(address) => {
                (CheckVerdict::Warning, format!("{detail} (its name works in the other address family)"))
            }
            // The cluster has most likely replaced it.
            (Err(detail), _) if unlisted.contains(&address) => {
                (CheckVerdict::Warning, format!("{detail} (remembered)"))
            }
            (Err(detail), _) => (CheckVerdict::Survivable, detail),
        };
        rows.add(format!("backend {address}"), verdict, detail);
    }
    // Beside a list from the cluster, the kubeconfig's server is only another way to one of those.
    let choices = if listed.is_empty() { working.len() } else { (&working & &(&listed | &named)).len() };
    if working.is_empty() {
        let which = if barred > 0 { " that the client may use" } else { "" };
        rows.add(
            "backends",
            CheckVerdict::Failed,
            format!("no API server{which} works: mend one of the failures above"),
        );
    } else if choices < 2 {
        let fix = match listed.is_empty() {
            _ if barred > 0 => "finish the upgrade of the others",
            true => "this user cannot list the others: grant that, or name them with --backend",
            false => "add another, or make it reachable from this host",
        };
        rows.add(
            "backends",
            CheckVerdict::Warning,
            format!("only one API server to choose from, so nothing to fail over to; {fix}"),
        );
    }
    working
}

struct ServerResult {
    address: SocketAddr,
    /// The row's detail, for a server that passes or one that fails.
    outcome: Result<String, String>,
    /// The version of the API that it serves.
    version: Option<Minor>,
    /// The API servers that this one knows of.
    listed: Vec<SocketAddr>,
}

async fn probe_server(credentials: &Arc<Credentials>, address: SocketAddr) -> ServerResult {
    let client = match within(TIMEOUT, ApiClient::connect(credentials.clone(), address)).await {
        Ok(client) => client,
        Err(error) => return ServerResult { address, outcome: Err(explain(error)), version: None, listed: Vec::new() },
    };
    // A server that has lost etcd still knows the others.
    let (outcome, listed, version) = tokio::join!(
        within(TIMEOUT, check_access_and_readiness(&client)),
        timeout(TIMEOUT, discovery::ask(&client)),
        within(TIMEOUT, client.probe(ServerProbe::Version)),
    );
    let version = version.ok().and_then(|(_, response)| ServerVersion::parse(response.body()));
    ServerResult {
        address,
        outcome: outcome.unwrap_or_else(|error| Err(explain(error))),
        version: version.map(|version| version.minor),
        listed: listed.ok().flatten().unwrap_or_default(),
    }
}

/// The inner result is the row's detail, for a server that passes or one that fails.
async fn check_access_and_readiness(client: &ApiClient) -> Result<Result<String, String>, ApiError> {
    let began = Instant::now();
    let (access, response) = client.probe(ServerProbe::Access).await?;
    // Only `Passed` will do here and below, so a throttled probe fails the server's row.
    if access.outcome != ProbeOutcome::Passed {
        return Ok(Err(explain_no_access(response.status())));
    }
    let latency = terminal::span(began.elapsed());
    let (ready, response) = client.probe(ServerProbe::Ready).await?;
    if ready.outcome != ProbeOutcome::Passed {
        let status = response.status().as_u16();
        let failing = ready.failing_checks[..ready.failing_checks.len().min(5)].join(", ");
        return Ok(Err(format!("it is not ready ({status}) {failing}: read the server's log")));
    }
    Ok(Ok(format!("authenticated in {latency}, ready")))
}

fn explain_no_access(status: StatusCode) -> String {
    match status.as_u16() {
        401 => "it refuses the credentials (401): renew them, or check that this is the right cluster".into(),
        403 => "it forbids /api (403): check that the kubeconfig names a user, or wait if it has just started".into(),
        other => format!("it answers /api with {other}: check the address, and read the server's log"),
    }
}

fn explain(error: ApiError) -> String {
    let fix = match &error {
        ApiError::TimedOut(_) => "check that the server runs and no firewall drops this",
        ApiError::Transport(failure) if failure.blame == Blame::Server(Cause::Untrusted) => {
            "check that it belongs to this cluster, and the kubeconfig's CA and tls-server-name"
        }
        _ => "check that an API server listens there and that this host may reach it",
    };
    format!("{error}: {fix}")
}
