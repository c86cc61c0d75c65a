//! Reads the cluster's own list of its API servers.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Response, StatusCode};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::direct::Direct;
use super::resolve::MAX_ADDRESSES;
use super::routing::race;
use super::transport::Lane;
use super::{Backends, backoff, jittered};
use crate::policy::hedge::Hedge;
use crate::policy::member;
use crate::policy::reply::Reply;

/// Best first. Nodes may only get the Endpoints, and the controller manager may only list.
const SOURCES: [&str; 2] = [
    "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?labelSelector=kubernetes.io%2Fservice-name%3Dkubernetes",
    "/api/v1/namespaces/default/endpoints/kubernetes",
];
/// How long a source that was denied is left alone while another works.
const DENIED_PAUSE: Duration = Duration::from_secs(600);

/// The list as one server gives it, if this user may read it.
pub async fn ask(server: &Direct) -> Option<Vec<SocketAddr>> {
    for source in SOURCES {
        if let Some(answer) = server.get(source).await.ok().filter(|answer| answer.status() == StatusCode::OK) {
            return parse(answer.body());
        }
    }
    None
}

impl Backends {
    /// How long ago the list was last read.
    pub fn discovery_age(&self) -> Option<Duration> {
        self.discovered.lock().map(|read| read.elapsed())
    }

    pub(super) async fn follow_list(self: Arc<Self>) {
        let (mut first, mut failures, mut reset) = (0, 0, Instant::now());
        loop {
            let config = self.config.load_full();
            self.wait_until(config.check_patience, || self.ranking().iter().any(|backend| backend.standing().works))
                .await;
            if reset.elapsed() > DENIED_PAUSE {
                (first, reset) = (0, Instant::now());
            }
            let read = if config.discovery { Box::pin(self.read_list(first)).await } else { Err(Unread::Denied) };
            if read != Err(Unread::Unanswered) {
                self.update(|table| table.founding = false);
            }
            failures = if read.is_ok() { 0 } else { failures + 1 };
            let pause = match read {
                Ok(source) => {
                    first = source;
                    jittered(config.discovery_interval)
                }
                Err(Unread::Unanswered) => backoff(config.check_patience, failures, config.discovery_interval),
                // A server that has just started denies everything for a while.
                Err(Unread::Denied) => {
                    (first, self.proof.lock().list) = (0, None);
                    backoff(config.check_patience * 2, failures, config.discovery_interval * 6)
                }
            };
            let least = pause.min(config.check_patience);
            sleep(least).await;
            _ = timeout(pause - least, self.rediscover.notified()).await;
        }
    }

    /// Returns the source that worked.
    async fn read_list(self: &Arc<Self>, first: usize) -> Result<usize, Unread> {
        for (index, source) in SOURCES.iter().enumerate().skip(first) {
            // From the server's cache, so that a fleet's polling never reaches etcd.
            let separator = if source.contains('?') { '&' } else { '?' };
            let answer = self.read(&format!("{source}{separator}resourceVersion=0")).await.ok_or(Unread::Unanswered)?;
            match answer.status().as_u16() {
                200 => {}
                403 | 404 => continue,
                _ => return Err(Unread::Unanswered),
            }
            let Some(listed) = parse(answer.body()) else { continue };
            self.proof.lock().list = Some((*source).to_owned());
            *self.discovered.lock() = Some(Instant::now());
            self.edit_members(|members| member::apply_list(members, &listed));
            if !listed.is_empty() || index + 1 == SOURCES.len() {
                return Ok(index);
            }
        }
        Err(Unread::Denied)
    }

    /// A GET of the proxy's own, to whichever backend will serve it.
    pub(super) async fn read(&self, path: &str) -> Option<Response<Bytes>> {
        let (config, mut plan) = (self.config.load_full(), self.ranking().to_vec());
        if plan.iter().any(|backend| backend.standing().works) {
            plan.retain(|backend| backend.standing().works);
            // A denial is the usual answer to some of these reads, and asking all would multiply their cost.
            plan.truncate(1);
        }
        let attempt = |index: usize| {
            let answer = self.get(&self.route, &plan[index], Lane::Lease, path);
            async move {
                let answer = answer.await.ok();
                (answer.as_ref().map_or(Reply::Broken, |answer| Reply::of(answer.status(), answer.headers())), answer)
            }
        };
        let hedge = Hedge::new(plan.len(), config.check_patience / 4, Instant::now() + config.check_timeout);
        race(hedge, attempt, std::future::pending()).await.1?.1
    }
}

#[derive(PartialEq)]
enum Unread {
    Denied,
    Unanswered,
}

/// Reads an EndpointSliceList or an Endpoints.
fn parse(body: &[u8]) -> Option<Vec<SocketAddr>> {
    fn each(value: &Value) -> impl Iterator<Item = &Value> {
        value.as_array().into_iter().flatten()
    }
    let document = serde_json::from_slice::<Value>(body).ok().filter(Value::is_object)?;
    let mut found = Vec::new();
    for group in each(&document["items"]).chain(each(&document["subsets"])) {
        let port = each(&group["ports"]).find(|port| port["name"] == "https").unwrap_or(&group["ports"][0]);
        let Some(port @ 1..) = port["port"].as_u64().and_then(|port| u16::try_from(port).ok()) else { continue };
        let ready = each(&group["endpoints"]).filter(|endpoint| endpoint["conditions"]["ready"] != false);
        let ips =
            ready.flat_map(|endpoint| each(&endpoint["addresses"])).chain(each(&group["addresses"]).map(|a| &a["ip"]));
        found.extend(
            ips.filter_map(|ip| ip.as_str()?.parse().ok()).filter(is_server).map(|ip| SocketAddr::new(ip, port)),
        );
    }
    found.sort_unstable();
    found.dedup();
    found.truncate(MAX_ADDRESSES);
    Some(found)
}

fn is_server(ip: &IpAddr) -> bool {
    let link_local = match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    !(link_local || ip.is_unspecified() || ip.is_multicast())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLICES: &[u8] = br#"{"items":[
        {"endpoints":[{"addresses":["192.0.2.1"]},{"addresses":["192.0.2.2"],"conditions":{"ready":false}}],
         "ports":[{"name":"other","port":1},{"name":"https","port":6443}]},
        {"endpoints":[{"addresses":["2001:db8::1","fe80::1","nonsense"]}],"ports":[{"port":443}]},
        {"endpoints":null,"ports":null}]}"#;
    const ENDPOINTS: &[u8] =
        br#"{"subsets":[{"addresses":[{"ip":"192.0.2.1"},{"ip":"0.0.0.0"}],"ports":[{"port":6443}]}]}"#;

    #[test]
    fn both_kinds_of_list_give_their_ready_addresses() {
        let text = |body| parse(body).unwrap().iter().map(ToString::to_string).collect::<Vec<_>>();
        assert_eq!(text(SLICES), ["192.0.2.1:6443", "[2001:db8::1]:443"]);
        assert_eq!(text(ENDPOINTS), ["192.0.2.1:6443"]);
        assert_eq!(parse(b"<html>"), None);
    }

    #[test]
    fn no_damaged_list_panics_or_yields_an_unusable_address() {
        for body in crate::fuzz::mutations([SLICES, ENDPOINTS], 10_000) {
            assert!(parse(&body).into_iter().flatten().all(|at| at.port() != 0 && !at.ip().is_unspecified()));
        }
    }
}
