//! What a server answers, to a caller with a node's rights.

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, StatusCode};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::etcd;
use super::watch::{Watch, drains_config_map};
use crate::policy::resource_version;
use crate::simulation::clock::secs;
use crate::simulation::cpu;
use crate::simulation::history::REQUEST_ID;
use crate::simulation::net::{FLOATING, NodeKind, address};
use crate::simulation::world::World;

/// The two nodes of a run each have a Lease under this one name. Those of a fleet add their number.
pub const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/node";
pub const STATUS: &str = "/api/v1/nodes/node/status";
pub const PODS: &str = "/api/v1/pods";
const ENDPOINTS: &str = "/api/v1/namespaces/default/endpoints/kubernetes";
const CONFIG_MAPS: &str = "/api/v1/namespaces/kube-system/configmaps";

const OPENAPI_BYTES: usize = 100_000;
const READYZ_LIMIT: Duration = secs(2);
const CACHE_LIMIT: Duration = secs(3);
const REQUEST_LIMIT: Duration = secs(60);

/// The caller's connection, as the server sees it.
#[derive(Clone, Copy)]
pub struct Peer {
    pub node: NodeKind,
    pub dialled: SocketAddr,
    pub connection: u64,
    pub has_certificate: bool,
}

pub struct ApiRequest<'a> {
    pub world: &'a Arc<World>,
    pub server: usize,
    pub peer: Peer,
    pub head: &'a http::request::Parts,
    pub body: &'a [u8],
    pub is_stopping: bool,
}

pub enum ApiAnswer {
    Whole(StatusCode, Bytes),
    Watch(Watch),
}

pub async fn answer(request: ApiRequest<'_>) -> ApiAnswer {
    let limit = request.query("timeout").map_or(REQUEST_LIMIT, |text| humantime::parse_duration(text).unwrap());
    match timeout(limit, request.route()).await {
        Ok(Some(answer)) => answer,
        Ok(None) => failure(500, "etcdserver: request timed out"),
        Err(_) => failure(504, "request did not complete within the allotted timeout"),
    }
}

/// The body of a large write or list. No stretch of it is like its neighbours, so a lost or swapped part shows.
pub fn filler(bytes: usize) -> Bytes {
    static FILLER: LazyLock<Bytes> = LazyLock::new(|| (0..1u32 << 18).flat_map(u32::to_le_bytes).collect());
    FILLER.slice(..bytes)
}

impl ApiRequest<'_> {
    /// `None` if etcd failed.
    async fn route(&self) -> Option<ApiAnswer> {
        let Self { world, server, peer, head, .. } = *self;
        let is_watch = self.query("watch").is_some();
        let path = head.uri.path();
        let cpu = &world.cpus[server];
        if path != "/readyz" && (cpu.is_full() || world.with(|state| state.servers[server].rejects)) {
            cpu.work(cpu::REJECTION).await;
            return Some(failure(429, "Too many requests, please try again later."));
        }
        cpu.work(1.0).await;
        let delay = world.with(|state| state.servers[server].delay);
        if !delay.is_zero() {
            sleep(delay).await;
        }
        let is_older = world.with(|state| state.servers[server].is_older);
        Some(match (&head.method, if path.starts_with(LEASE) { LEASE } else { path }) {
            (_, "/readyz") => self.readyz().await,
            _ if self.is_stopping => failure(503, "The apiserver is shutting down, please try again later."),
            (_, "/version") => ok(json!({"gitVersion": if is_older { "v1.33.7" } else { "v1.34.3" }})),
            (_, path) if path.starts_with("/openapi/") => ApiAnswer::Whole(StatusCode::OK, filler(OPENAPI_BYTES)),
            _ if !peer.has_certificate => failure(403, "forbidden"),
            (&Method::GET, LEASE) => self.read_lease().await?,
            (&Method::PUT, LEASE) => self.write_lease().await?,
            (&Method::GET, STATUS) => {
                etcd::read(world, server).await?;
                ok(json!({}))
            }
            (&Method::PATCH, STATUS) => {
                sleep(world.scenario.pace.write_takes).await;
                ok(json!({"revision": etcd::write(world, server, |stored| stored.next_revision()).await?}))
            }
            (&Method::GET, PODS) if is_watch => {
                if peer.node == NodeKind::Proxied && head.headers.contains_key(REQUEST_ID) {
                    world.history.lock().in_use = server;
                } else {
                    world.history.lock().direct_watch = server;
                }
                ApiAnswer::Watch(Watch::Pods { after: self.version().unwrap() })
            }
            // The reflector's list, which the cache serves.
            (&Method::GET, PODS) if self.version().is_some() => ok(world.with(|state| state.events(server).into())),
            // The other lists stand for an API that the kubelet's release has added.
            (&Method::GET, PODS) if is_older => failure(404, "the server could not find the requested resource"),
            (&Method::GET, PODS) => {
                etcd::read(world, server).await?;
                ApiAnswer::Whole(StatusCode::OK, filler(world.scenario.pace.lists.map_or(0, |load| load.bytes)))
            }
            (&Method::GET, ENDPOINTS) => {
                self.catch_up().await?;
                let listed = match world.scenario.lists_only_balancer {
                    true => vec![FLOATING],
                    false => world.with(|state| state.listed().map(address).collect()),
                };
                let addresses: Vec<_> = listed.iter().map(|server| json!({"ip": server.ip()})).collect();
                let ports = json!([{"name": "https", "port": FLOATING.port()}]);
                ok(json!({"kind": "Endpoints", "metadata": {}, "subsets": [{"addresses": addresses, "ports": ports}]}))
            }
            (&Method::GET, CONFIG_MAPS) if is_watch => {
                let lasts = self.query("timeoutSeconds").map_or(secs(1800), |text| secs(text.parse().unwrap()));
                ApiAnswer::Watch(Watch::Drains { after: self.version().unwrap_or(0), lasts })
            }
            (&Method::GET, CONFIG_MAPS) => {
                self.catch_up().await?;
                ok(world.with(|state| {
                    let cache = state.cache(server);
                    json!({"metadata": {"resourceVersion": cache.revision.to_string()}, "items": [drains_config_map(cache)]})
                }))
            }
            _ => failure(403, "forbidden"),
        })
    }

    async fn readyz(&self) -> ApiAnswer {
        let (status, text) = if self.is_stopping {
            (StatusCode::INTERNAL_SERVER_ERROR, "[-]shutdown failed: reason withheld\nreadyz check failed\n")
        } else if timeout(READYZ_LIMIT, etcd::read(self.world, self.server)).await.is_err() {
            (StatusCode::INTERNAL_SERVER_ERROR, "[-]etcd failed: reason withheld\nreadyz check failed\n")
        } else {
            (StatusCode::OK, "ok")
        };
        ApiAnswer::Whole(status, text.into())
    }

    async fn read_lease(&self) -> Option<ApiAnswer> {
        let Self { world, server, .. } = *self;
        let Some(version) = self.version() else {
            etcd::read(world, server).await?;
            return Some(lease(world.with(|state| state.stored.lease(self.lease_number()))));
        };
        Some(match timeout(CACHE_LIMIT, world.until(|state| state.cache(server).revision >= version)).await {
            Ok(()) => lease(world.with(|state| state.cache(server).lease(self.lease_number()))),
            Err(_) => failure(504, "Too large resource version"),
        })
    }

    async fn write_lease(&self) -> Option<ApiAnswer> {
        let expected: u64 = resource_version::of(self.body).unwrap().parse().unwrap();
        let node = self.lease_number();
        let written = etcd::write(self.world, self.server, move |stored| {
            (stored.lease(node) == expected).then(|| {
                let revision = stored.next_revision();
                stored.leases.insert(node, revision);
                revision
            })
        });
        Some(written.await?.map_or_else(|| failure(409, "the object has been modified"), lease))
    }

    fn lease_number(&self) -> usize {
        self.head.uri.path()[LEASE.len()..].parse().unwrap_or(self.peer.node as usize)
    }

    /// A read with no resourceVersion goes to etcd.
    async fn catch_up(&self) -> Option<()> {
        if self.version().is_none() { etcd::read(self.world, self.server).await } else { Some(()) }
    }

    fn version(&self) -> Option<u64> {
        self.query("resourceVersion")?.parse().ok()
    }

    fn query(&self, key: &str) -> Option<&str> {
        self.head.uri.query()?.split('&').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
    }
}

fn lease(version: u64) -> ApiAnswer {
    ApiAnswer::Whole(
        StatusCode::OK,
        format!(r#"{{"kind":"Lease","metadata":{{"resourceVersion":"{version}"}}}}"#).into(),
    )
}

fn ok(body: Value) -> ApiAnswer {
    ApiAnswer::Whole(StatusCode::OK, body.to_string().into())
}

fn failure(code: u16, message: &str) -> ApiAnswer {
    let status = json!({"kind": "Status", "status": "Failure", "message": message, "code": code});
    ApiAnswer::Whole(StatusCode::from_u16(code).unwrap(), status.to_string().into())
}
