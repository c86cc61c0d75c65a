//! A mock fleet of any size, for the tests and the benchmark: one API server that lists nodes, and runs their
//! reports over WebSockets.

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures_util::SinkExt;
use http::{Request, Response, header};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use jiff::Timestamp;
use leasegate::mock::{Authority, KubeconfigBuilder, server_config};
use serde_json::{Value, json};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Message, Role};

pub struct Member {
    pub node: Value,
    pub lease: Value,
    /// The installer's pod, or null if the node has none.
    pub pod: Value,
    pub answer: Answer,
}

/// What comes of running `leasegate report` in a node's pod.
#[derive(Clone)]
pub enum Answer {
    Prints(Bytes),
    Fails(&'static str),
    /// The API server refuses the exec, with this message.
    Refused(&'static str),
    Hangs,
}

impl Member {
    /// A protected worker that has the chart's pod.
    pub fn new(name: &str, answer: Answer) -> Self {
        let now = Timestamp::now();
        let annotations = json!({"leasegate/version": "1.0.0+a", "leasegate/api-server": "192.0.2.11:6443", "leasegate/boot": "5f0c"});
        let conditions = json!([
            {"type": "Ready", "status": "True"},
            {"type": "LeasegateProtected", "reason": "Protected", "lastHeartbeatTime": now, "lastTransitionTime": now},
        ]);
        Self {
            node: json!({
                "metadata": {"name": name, "labels": {"kubernetes.io/os": "linux"}, "annotations": annotations},
                "status": {"conditions": conditions, "nodeInfo": {"bootID": "5f0c2a9e"}},
            }),
            lease: json!({"metadata": {"name": name, "managedFields": [{"time": now}]}, "spec": {"renewTime": now}}),
            pod: json!({
                "metadata": {"name": name, "namespace": "kube-system", "labels": {"app.kubernetes.io/name": "leasegate-installer"}},
                "spec": {"nodeName": name, "containers": [{"image": "leasegate:1"}]},
                "status": {"containerStatuses": [{"ready": true, "state": {"running": {}}}]},
            }),
            answer,
        }
    }
}

#[derive(Default)]
pub struct Crowd {
    /// By path, each item as JSON.
    pub lists: HashMap<&'static str, Vec<String>>,
    answers: HashMap<String, Answer>,
    /// How long a node takes to answer.
    delay: Duration,
    running: AtomicUsize,
    /// Statuses for the next requests for a later page of a list, last first.
    pub page_refusals: Mutex<Vec<u16>>,
    /// The most execs that have run at once.
    pub most_running: AtomicUsize,
}

impl Crowd {
    /// Serves on loopback until the runtime ends, and writes a kubeconfig.
    pub async fn start(members: impl IntoIterator<Item = Member>, delay: Duration, kubeconfig: &Path) -> Arc<Self> {
        let mut crowd = Self { delay, ..Self::default() };
        for Member { node, lease, pod, answer } in members {
            crowd.answers.insert(node["metadata"]["name"].as_str().unwrap().into(), answer);
            for (path, item) in [
                ("/api/v1/nodes", node),
                ("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases", lease),
                ("/api/v1/namespaces/kube-system/pods", pod),
                ("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases", Value::Null),
                ("/api/v1/pods", Value::Null),
                ("/api/v1/namespaces/kube-system/configmaps", Value::Null),
            ] {
                let list = crowd.lists.entry(path).or_default();
                if !item.is_null() {
                    list.push(item.to_string());
                }
            }
        }
        let crowd = Arc::new(crowd);
        let ca = Authority::new("mock-fleet-ca").unwrap();
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let login = KubeconfigBuilder::new(listener.local_addr().unwrap(), &ca).user(json!({"token": "admin"}));
        std::fs::write(kubeconfig, login.to_string()).unwrap();

        let tls = server_config(&ca.serving(&["127.0.0.1"]).unwrap(), true).unwrap();
        let acceptor = tokio_rustls::TlsAcceptor::from(tls);
        let served = crowd.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let acceptor = acceptor.clone();
                let crowd = served.clone();
                tokio::spawn(async move {
                    socket.set_nodelay(true).ok()?;
                    let stream = TokioIo::new(acceptor.accept(socket).await.ok()?);
                    let reply = |request| std::future::ready(Ok::<_, Infallible>(crowd.clone().reply(request)));
                    let server = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
                    server.serve_connection_with_upgrades(stream, hyper::service::service_fn(reply)).await.ok()
                });
            }
        });
        crowd
    }

    fn reply(self: Arc<Self>, mut request: Request<Incoming>) -> Response<Full<Bytes>> {
        let plain = |status: u16, body: String| Response::builder().status(status).body(body.into()).unwrap();
        let path = request.uri().path();
        if let Some(items) = self.lists.get(path) {
            let query = request.uri().query().unwrap_or_default();
            let query: HashMap<_, _> = form_urlencoded::parse(query.as_bytes()).collect();
            if let Some(status) = query.get("continue").and_then(|_| self.page_refusals.lock().unwrap().pop()) {
                let body = json!({"kind": "Status", "code": status}).to_string();
                return Response::builder().status(status).header("retry-after", "1").body(body.into()).unwrap();
            }
            let from = query.get("continue").map_or(0, |text| text.parse().unwrap());
            let to = items.len().min(from + query.get("limit").map_or(items.len(), |text| text.parse().unwrap()));
            let next = if to < items.len() { to.to_string() } else { String::new() };
            return plain(
                200,
                format!(r#"{{"metadata":{{"continue":"{next}"}},"items":[{}]}}"#, items[from..to].join(",")),
            );
        }
        let pod = path.strip_suffix("/exec").and_then(|path| path.rsplit('/').next());
        match pod.map(|pod| self.answers[pod].clone()) {
            None => plain(if path == "/readyz" { 200 } else { 404 }, "{}".into()),
            Some(Answer::Refused(message)) => {
                plain(403, json!({"status": "Failure", "code": 403, "message": message}).to_string())
            }
            Some(answer) => {
                let accept = derive_accept_key(request.headers()[header::SEC_WEBSOCKET_KEY].as_bytes());
                tokio::spawn(self.run(hyper::upgrade::on(&mut request), answer));
                let head =
                    Response::builder().status(101).header("connection", "Upgrade").header("upgrade", "websocket");
                let head = head.header("sec-websocket-accept", accept);
                head.header("sec-websocket-protocol", "v5.channel.k8s.io").body(Full::default()).unwrap()
            }
        }
    }

    async fn run(self: Arc<Self>, upgrade: hyper::upgrade::OnUpgrade, answer: Answer) -> Option<()> {
        let mut socket = WebSocketStream::from_raw_socket(TokioIo::new(upgrade.await.ok()?), Role::Server, None).await;
        self.most_running.fetch_max(self.running.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
        tokio::time::sleep(self.delay).await;
        self.running.fetch_sub(1, Ordering::SeqCst);
        let (channel, output, status) = match answer {
            Answer::Prints(output) => (1, output, json!({"status": "Success"})),
            Answer::Fails(output) => (2, output.into(), json!({"status": "Failure", "message": "exit code 1"})),
            Answer::Hangs | Answer::Refused(_) => std::future::pending().await,
        };
        for part in output.chunks(32 << 10) {
            socket.send(Message::binary([&[channel], part].concat())).await.ok()?;
        }
        socket.send(Message::binary([&[3], status.to_string().as_bytes()].concat())).await.ok()?;
        socket.close(None).await.ok()
    }
}
