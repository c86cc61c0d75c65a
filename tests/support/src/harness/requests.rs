//! Making requests, and reading what came of them.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{Request, Response};
use leasegate::mock::{Login, MockBody, MockCaller, MockFault, Protocol, ReceivedRequest, full, lease};
use serde_json::{Value, json};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::rig::{EVENTS, LEASE, Rig, SERVICES};
use super::wait::{ms, soon, until};

pub type Answer = Response<Bytes>;

pub fn request(method: &str, path: &str, body: impl ToString) -> Request<MockBody> {
    let request = Request::builder().method(method).uri(path).header("content-type", "application/json");
    request.body(full(body.to_string())).unwrap()
}

/// A write that must not be applied twice.
pub fn new_event(name: &str) -> Request<MockBody> {
    request("POST", EVENTS, json!({"metadata": {"name": name}}))
}

pub async fn call(caller: &MockCaller, request: Request<MockBody>) -> Answer {
    soon("an answer", caller.fetch(request)).await.unwrap()
}

pub async fn get(caller: &MockCaller, path: &str) -> Answer {
    call(caller, request("GET", path, "")).await
}

pub fn in_background(caller: &MockCaller, request: Request<MockBody>) -> JoinHandle<Answer> {
    let caller = caller.clone();
    tokio::spawn(async move { call(&caller, request).await })
}

pub fn parsed(answer: &Answer) -> Value {
    serde_json::from_slice(answer.body()).unwrap_or_else(|_| panic!("not JSON: {answer:?}"))
}

pub fn served_by<B>(answer: &Response<B>) -> SocketAddr {
    let server = answer.headers().get("x-mock-server");
    server
        .unwrap_or_else(|| panic!("the proxy answered {} by itself", answer.status()))
        .to_str()
        .unwrap()
        .parse()
        .unwrap()
}

/// Asserts that `answer` is a well-formed error from the proxy itself, and returns its message.
#[track_caller]
pub fn own_error(answer: &Answer) -> String {
    assert!(!answer.headers().contains_key("x-mock-server"), "a server's answer: {answer:?}");
    assert!(answer.status().as_u16() >= 400 && answer.status() != 401, "{answer:?}");
    assert!(!answer.headers().contains_key("retry-after"), "client-go would repeat any method: {answer:?}");
    assert_eq!(answer.headers()["content-type"], "application/json");
    let status = parsed(answer);
    assert_eq!((&status["kind"], &status["status"]), (&json!("Status"), &json!("Failure")));
    assert_eq!(status["code"], answer.status().as_u16());
    status["message"].as_str().unwrap().to_owned()
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.to_lowercase().contains(&part.to_lowercase()), "no {part:?} in: {text}");
    }
}

/// How each attempt in a lease record ended.
pub fn outcomes(record: &Value) -> Vec<&str> {
    record["attempts"].as_array().unwrap().iter().map(|attempt| attempt["outcome"].as_str().unwrap()).collect()
}

impl Rig {
    pub fn lease_version(&self) -> String {
        self.cluster.get(LEASE).unwrap()["metadata"]["resourceVersion"].as_str().unwrap().to_owned()
    }

    /// One PUT of the node's Lease, in JSON, that would succeed now.
    pub fn lease_put(&self, query: &str) -> Request<MockBody> {
        request("PUT", &format!("{LEASE}{query}"), lease("kube-node-lease", "worker-1", &self.lease_version()))
    }

    /// Renews as a kubelet does, and asserts that it works.
    pub async fn renew(&self, client: &MockCaller) {
        let before = self.lease_version();
        soon("a renewal", client.renew("kube-node-lease", "worker-1", &mut before.clone())).await.unwrap();
        assert_ne!(self.lease_version(), before, "the renewal was invented");
    }

    pub async fn renew_for(&self, client: &MockCaller, time: Duration) {
        let start = Instant::now();
        while start.elapsed() < time {
            self.renew(client).await;
            sleep(ms(100)).await;
        }
    }

    /// Waits until a new connection of the client can renew.
    pub async fn until_renewing(&self) {
        until("the client renews", async || match self.connect(&self.login, Protocol::Http2).await {
            Ok(client) => client.renew("kube-node-lease", "worker-1", &mut String::new()).await.is_ok(),
            Err(_) => false,
        })
        .await;
    }

    /// Callers' requests that reached a server.
    pub fn seen(&self, method: &str, part: &str) -> Vec<ReceivedRequest> {
        self.cluster.seen(|request| request.is(method, part))
    }

    pub async fn until_received(&self, method: &str, part: &str, count: usize) -> Vec<ReceivedRequest> {
        let what = format!("the servers have received {count} of {method} {part}");
        until(&what, async || self.seen(method, part).len() >= count).await;
        self.seen(method, part)
    }

    /// Waits until the proxy has made `count` more requests of its own that have `part` in them.
    pub async fn until_asked(&self, part: &str, count: usize) {
        let start = Instant::now();
        let asked = || {
            self.cluster.seen(|request| {
                request.is_own() && request.has(part) && request.at > start && request.status().is_some()
            })
        };
        until(&format!("the proxy asks for {part}"), async || asked().len() >= count).await;
    }

    /// The user that the servers take `caller` for; `None` if it gets no further than the proxy, or gets a 401.
    pub async fn user_of(&self, caller: &MockCaller) -> Option<String> {
        let mark = format!("mark={}", fastrand::u64(..));
        soon("an answer", caller.get(&format!("{SERVICES}?{mark}"))).await.ok()?;
        self.seen("GET", &mark).pop()?.user
    }

    /// The user that the servers take a new connection with `login` for.
    pub async fn user_with(&self, login: &Login) -> Option<String> {
        self.user_of(&self.connect(login, Protocol::Http2).await.ok()?).await
    }

    pub fn fail_all(&self, fault: MockFault) {
        for server in &self.cluster.servers {
            server.fail(fault);
        }
    }

    pub fn heal_all(&self) {
        for server in &self.cluster.servers {
            server.heal().unwrap();
        }
    }
}
