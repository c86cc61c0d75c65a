//! What a server does with a request.

use std::future::pending;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{Method, Request, Version};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tower::BoxError;

use super::access::{ANONYMOUS, PresentedCertificate};
use super::lease::{PROTOBUF, from_protobuf, to_protobuf};
use super::received::ReceivedRequest;
use super::reply::{JSON, MockResponse, TEXT, failure, full, object, reply};
use super::script::Action;
use super::state::{MockConnection, MockFault, MockServerState};
use super::store::{MockStore, MockTarget, StoreError};
use super::streams;

/// How many of the latest requests a cluster remembers.
const LOG_LENGTH: usize = 100_000;
const BODY_LIMIT: usize = 3 << 20;
const ETCD_CHECK_TIMEOUT: Duration = Duration::from_secs(2);
const CACHE_WAIT: Duration = Duration::from_secs(3);

pub async fn receive(
    server: Arc<MockServerState>,
    connection: MockConnection,
    certificate: Option<PresentedCertificate>,
    request: Request<Incoming>,
) -> Result<MockResponse, BoxError> {
    let cluster = &server.cluster;
    let received = ReceivedRequest {
        at: Instant::now(),
        server: server.address,
        connection: connection.id,
        user: cluster.access.lock().authenticate(certificate.as_ref(), request.headers()),
        certificate: certificate.map(|presented| (presented.user, presented.expires)),
        version: request.version(),
        method: request.method().clone(),
        uri: request.uri().clone(),
        headers: request.headers().clone(),
        body: Arc::default(),
        ending: Arc::default(),
    };
    {
        let mut log = cluster.log.lock();
        if log.len() == LOG_LENGTH {
            log.pop_front();
        }
        log.push_back(received.clone());
    }
    // kube-apiserver closes the HTTP/2 connection of a caller that is not authenticated.
    if received.version == Version::HTTP_2 && received.user.as_deref().is_none_or(|user| user == ANONYMOUS) {
        connection.go_away.cancel();
    }
    let guard = AbandonGuard(received.ending.clone());
    let mut reply = follow_script(&server, &connection, &received, request).await?;
    if let Some(id) = received.headers.get("audit-id") {
        reply.headers_mut().insert("audit-id", id.clone());
    }
    reply.headers_mut().insert("x-mock-server", server.address.to_string().try_into()?);
    guard.0.get_or_init(|| Some(reply.status().as_u16()));
    Ok(reply)
}

/// Marks a request as abandoned unless it was answered.
struct AbandonGuard(Arc<OnceLock<Option<u16>>>);

impl Drop for AbandonGuard {
    fn drop(&mut self) {
        self.0.get_or_init(|| None);
    }
}

async fn follow_script(
    server: &Arc<MockServerState>,
    connection: &MockConnection,
    received: &ReceivedRequest,
    request: Request<Incoming>,
) -> Result<MockResponse, BoxError> {
    let action = server.cluster.scripts.lock().iter_mut().find_map(|script| script.take(received));
    let work = route(server, connection, received, request);
    match action {
        None => {}
        Some(Action::Respond(code, headers)) => {
            let mut reply = failure(code, "Scripted", &format!("scripted by {}", server.address));
            for (name, value) in headers {
                reply.headers_mut().append(*name, value.parse()?);
            }
            return Ok(reply);
        }
        Some(Action::ShutdownNotice) => {
            let mut reply = reply(503, TEXT, full("The apiserver is shutting down, please try again later.\n"));
            reply.headers_mut().insert("retry-after", 1.into());
            return Ok(reply);
        }
        Some(Action::Initializing) => {
            let mut reply = failure(429, "TooManyRequests", "storage is (re)initializing");
            reply.headers_mut().insert("retry-after", 1.into());
            reply.headers_mut().insert("x-kubernetes-pf-flowschema-uid", 1.into());
            return Ok(reply);
        }
        Some(Action::Body(body)) => return Ok(reply(200, JSON, full(body))),
        Some(Action::Hang) => pending().await,
        Some(Action::Delay(delay)) => sleep(delay).await,
        Some(Action::Hold(release)) => release.cancelled().await,
        Some(Action::CommitAndHold(release)) => {
            let reply = work.await;
            release.cancelled().await;
            return Ok(reply);
        }
        Some(action @ (Action::CommitAndLoseReply | Action::ResetConnection)) => {
            if matches!(action, Action::CommitAndLoseReply) {
                work.await;
            }
            connection.reset.cancel();
            return pending().await;
        }
        Some(Action::ResetStream(reason)) => return Err(h2::Error::from(reason).into()),
        Some(Action::BreakBody(start, reason)) => return Ok(streams::broken(start, reason)),
        Some(Action::StallBody(start)) => return Ok(streams::stalled(start)),
    }
    Ok(work.await)
}

async fn route(
    server: &Arc<MockServerState>,
    connection: &MockConnection,
    received: &ReceivedRequest,
    request: Request<Incoming>,
) -> MockResponse {
    wait_while_faulty(server, MockFault::Hung).await;
    let Some(user) = &received.user else { return failure(401, "Unauthorized", "Unauthorized") };
    let missing = || failure(404, "NotFound", "the server could not find the requested resource");
    let prefix = server.cluster.access.lock().prefix.clone();
    let Some(path) = received.uri.path().strip_prefix(&prefix) else { return missing() };
    if let Some(length) = path.strip_prefix("/mock/bytes/").and_then(|length| length.parse().ok()) {
        return streams::bytes(server, length);
    }
    let target = match path {
        "/readyz" => return readiness(server).await,
        "/livez" | "/healthz" => return reply(200, TEXT, full("ok")),
        "/version" | "/version/" => return version(server),
        "/mock/echo" => return reply(200, TEXT, request.into_body().map_err(BoxError::from).boxed_unsync()),
        _ => MockTarget::parse(path, received.uri.query().unwrap_or_default()),
    };
    let Some(target) = target else { return missing() };
    if server.fault() == Some(MockFault::Forbidding)
        || !server.cluster.access.lock().allows(user, &received.method, &target)
    {
        let message = format!("{} is forbidden: User {user:?} cannot {} it", target.resource, received.method);
        return failure(403, "Forbidden", &message);
    }
    if received.headers.contains_key("upgrade") {
        return streams::upgrade(connection, request);
    } else if target.subresource.as_deref() == Some("log") {
        return streams::log();
    } else if target.is_watch() {
        return streams::watch(server, target, !received.is_own());
    }
    let Ok(body) = Limited::new(request.into_body(), BODY_LIMIT).collect().await else {
        return failure(413, "RequestEntityTooLarge", "the body is incomplete, or over 3 MiB");
    };
    let body = received.body.get_or_init(|| body.to_bytes());
    let limit = target.query.get("timeout").and_then(|limit| humantime::parse_duration(limit).ok());
    let work = async {
        if received.method == Method::GET {
            read(server, &target).await
        } else {
            write(server, &received.method, &target, body).await
        }
    };
    let wants_protobuf =
        received.headers.get("accept").is_some_and(|accept| accept.as_bytes().starts_with(PROTOBUF.as_bytes()));
    let code = if received.method == Method::POST { 201 } else { 200 };
    match timeout(limit.unwrap_or(Duration::from_secs(60)), work).await {
        Ok(Ok(found)) if wants_protobuf && found["kind"] == "Lease" => reply(code, PROTOBUF, full(to_protobuf(&found))),
        Ok(Ok(found)) => object(code, &found),
        Ok(Err((code, reason, message))) => failure(code, reason, &message),
        Err(_) => failure(504, "Timeout", "request did not complete within the allotted timeout"),
    }
}

async fn readiness(server: &MockServerState) -> MockResponse {
    let failing = match server.fault() {
        Some(MockFault::ShuttingDown) => "shutdown",
        _ if timeout(ETCD_CHECK_TIMEOUT, reach_storage(server)).await.is_err() => "etcd",
        _ => return reply(200, TEXT, full("ok")),
    };
    let lines = ["ping", "log", "etcd", "informer-sync", "shutdown"].map(|check| {
        if check == failing { format!("[-]{check} failed: reason withheld\n") } else { format!("[+]{check} ok\n") }
    });
    reply(500, TEXT, full(lines.concat() + "readyz check failed\n"))
}

fn version(server: &MockServerState) -> MockResponse {
    let version = server.version.lock().clone();
    let info = json!({
        "major": "1", "minor": version.split('.').nth(1), "gitVersion": version, "gitCommit": "", "gitTreeState": "clean",
        "buildDate": "", "goVersion": "", "compiler": "", "platform": "mock",
    });
    object(200, &info)
}

async fn read(server: &MockServerState, target: &MockTarget) -> Result<Value, StoreError> {
    let find = |store: &MockStore| match &target.name {
        Some(name) => {
            let missing = (404, "NotFound", format!("{} {name:?} not found", target.resource));
            store.objects.get(&target.path(name)).cloned().ok_or(missing)
        }
        None => {
            let items = store.list(target);
            let kind = format!("{}List", items.first().and_then(|item| item["kind"].as_str()).unwrap_or_default());
            let metadata = json!({"resourceVersion": store.revision.to_string()});
            Ok(json!({"apiVersion": target.api, "kind": kind, "metadata": metadata, "items": items}))
        }
    };
    let Some(wanted) = target.resource_version() else {
        reach_storage(server).await;
        return find(&server.cluster.store.borrow());
    };
    let mut cache = streams::MockWatchCache::of(server);
    let found = timeout(CACHE_WAIT, cache.wait_for(|store| (store.revision >= wanted).then(|| find(store)))).await;
    found.unwrap_or_else(|_| Err((504, "Timeout", format!("Timeout: Too large resource version: {wanted}"))))
}

async fn write(
    server: &MockServerState,
    method: &Method,
    target: &MockTarget,
    body: &Bytes,
) -> Result<Value, StoreError> {
    let bad = |message: &str| (400, "BadRequest", message.to_owned());
    let sent = if method == Method::DELETE {
        Some(json!({}))
    } else {
        from_protobuf(body).or_else(|| serde_json::from_slice(body).ok())
    };
    let sent = sent.filter(Value::is_object).ok_or_else(|| bad("the body is no object"))?;
    let name = target.name.as_deref().or(sent["metadata"]["name"].as_str()).ok_or_else(|| bad("a name is required"))?;
    let path = target.path(name);
    reach_storage(server).await;
    let mut result = Ok(Value::Null);
    let dry_run = target.query.contains_key("dryRun");
    server.cluster.store.send_modify(|store| {
        // Only a server-side apply can be forced, and it creates what is missing.
        let creates = target.query.contains_key("force") && !store.objects.contains_key(&path);
        result = store.write(if creates { &Method::POST } else { method }, &path, sent, dry_run);
    });
    result
}

async fn reach_storage(server: &MockServerState) {
    wait_while_faulty(server, MockFault::StorageLoss).await;
    if let Some(MockFault::Slow(delay)) = server.fault() {
        sleep(delay).await;
    }
}

async fn wait_while_faulty(server: &MockServerState, fault: MockFault) {
    // The sender is in `server`, so this cannot fail.
    let _ = server.fault_state.subscribe().wait_for(|fault_state| fault_state.fault != Some(fault)).await;
}
