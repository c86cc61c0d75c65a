//! A stand-in for a kubelet, at any pace, on client-go's own transport, which `kubectl proxy` lends it.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::caller::{Caller, LEASES};
use super::wait::{Background, secs, wait_until};
use super::{Host, Process, Server};

const SERVICES: &str = "/api/v1/namespaces/default/services";
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// A test must not wait for ever, though client-go would.
const CALL_LIMIT: Duration = secs(90);
const READ_LIMIT: Duration = secs(30);
/// How often [`tick`] gives the watches something to hear.
pub const TICK: Duration = Duration::from_millis(100);

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());

pub struct Client {
    pub process: Process,
    pub socket: PathBuf,
    node: String,
    tasks: JoinSet<()>,
    log: Arc<Mutex<Log>>,
}

#[derive(Default)]
struct Log {
    seen: Experience,
    delays: Vec<f64>,
    renewing_since: Option<Instant>,
    /// When each renewal succeeded.
    successes: Vec<Instant>,
    reads: Vec<TimedRead>,
    /// By watch.
    last_heard: Vec<Instant>,
    earlier_breaks: usize,
    /// Watches that did not end cleanly.
    watches_cut: usize,
}

/// One read of [`Client::keep_reading`].
#[derive(Clone, Copy)]
pub struct TimedRead {
    pub began: Instant,
    /// `None` while it is under way.
    pub ended: Option<Instant>,
    pub ok: bool,
}

/// What a client went through. Times are in seconds, and include a wait that is still going on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Experience {
    pub renewals: usize,
    /// Tries that failed, conflicts included.
    pub failures: usize,
    /// From the start of a renewal to its success, over however many tries.
    pub worst_delay: f64,
    pub median_delay: f64,
    /// How long the renewal now in progress has taken.
    pub waiting: f64,
    /// The longest that any watch heard nothing.
    pub worst_silence: f64,
    /// How long the deafest watch has now heard nothing.
    pub silent: f64,
    pub watches_ended: usize,
    /// Endings and refusals after which client-go's reflector would list again.
    pub relists: usize,
}

impl Client {
    /// `kubectl_args` must lead to the cluster as the node of this name. Creates the node's Lease if it has none.
    pub fn start(host: &Host, node: &str, kubectl_args: &[&str]) -> Client {
        let id = fastrand::u32(..);
        let socket = host.sandbox.dir.join(format!("{id}.sock"));
        let argv = [&["kubectl", "proxy", "--unix-socket", socket.to_str().unwrap()], kubectl_args].concat();
        let process = host.spawn(&format!("client-{node}-{id}"), &argv);
        Client::at(socket, process, node)
    }

    /// For a `kubectl proxy` that something else has started. `process` must print its log.
    pub fn at(socket: PathBuf, process: Process, node: &str) -> Client {
        let client = Client { process, socket, node: node.to_owned(), tasks: JoinSet::new(), log: Arc::default() };
        let lease = json!({"metadata": {"name": node}, "spec": {"holderIdentity": node, "leaseDurationSeconds": 40}});
        wait_until(&format!("the client of {node}"), secs(60), || {
            let created = RUNTIME.block_on(client.caller().call("POST", LEASES, &lease));
            matches!(created, Ok((201 | 409, _)))
        });
        client
    }

    fn caller(&self) -> Caller {
        Caller::new(self.socket.clone(), self.node.clone())
    }

    /// Renews the Lease from now on, with `pause` after each renewal.
    pub fn keep_renewing(&mut self, pause: Duration) {
        let mut caller = self.caller();
        let log = self.log.clone();
        let renew = async move {
            loop {
                let start = Instant::now();
                log.lock().unwrap().renewing_since = Some(start);
                while !matches!(timeout(secs(10), caller.renew()).await, Ok(Ok(()))) {
                    log.lock().unwrap().seen.failures += 1;
                    // A kubelet repairs a conflict at once.
                    if !std::mem::take(&mut caller.conflicted) {
                        sleep(RETRY_PAUSE).await;
                    }
                }
                log.lock().unwrap().renewed(start);
                sleep(pause).await;
            }
        };
        self.tasks.spawn_on(renew, RUNTIME.handle());
    }

    /// Reads the Service that every cluster has from now on, with `pause` after each read.
    pub fn keep_reading(&mut self, pause: Duration) {
        let mut caller = self.caller();
        let log = self.log.clone();
        let read = async move {
            loop {
                let began = Instant::now();
                log.lock().unwrap().reads.push(TimedRead { began, ended: None, ok: false });
                let answer =
                    timeout(READ_LIMIT, caller.call("GET", &format!("{SERVICES}/kubernetes"), &Value::Null)).await;
                let ok = matches!(answer, Ok(Ok((200, _))));
                *log.lock().unwrap().reads.last_mut().unwrap() = TimedRead { began, ended: Some(Instant::now()), ok };
                sleep(pause.mul_f64(0.8 + 0.4 * fastrand::f64())).await;
            }
        };
        self.tasks.spawn_on(read, RUNTIME.handle());
    }

    pub fn reads(&self) -> Vec<TimedRead> {
        self.log.lock().unwrap().reads.clone()
    }

    /// Holds `count` more watches on Services, and resumes each at once when it ends. Returns when all are open.
    pub fn keep_watching(&mut self, count: usize) {
        for _ in 0..count {
            let mut watch = Watch { caller: self.caller(), log: self.log.clone(), number: 0, version: "0".to_owned() };
            let first = RUNTIME.block_on(watch.open());
            assert!(first.is_some(), "{} could not open a watch", self.node);
            let mut log = self.log.lock().unwrap();
            watch.number = log.last_heard.len();
            log.last_heard.push(Instant::now());
            self.tasks.spawn_on(watch.keep(first), RUNTIME.handle());
        }
    }

    /// Renews `count` times with no pause, and returns how long each took.
    pub fn time_renewals(&self, count: usize) -> Vec<Duration> {
        let mut caller = self.caller();
        let work = async move {
            caller.fetch_lease().await.unwrap();
            let mut times = Vec::new();
            for _ in 0..count {
                let start = Instant::now();
                caller.renew().await.unwrap();
                times.push(start.elapsed());
            }
            times
        };
        RUNTIME.block_on(RUNTIME.spawn(work)).unwrap()
    }

    /// Reads a response to its end, and returns its length. Any status but 2xx is an error.
    pub fn call(&self, method: &str, path: &str, body: &Value) -> anyhow::Result<usize> {
        let (status, body) =
            RUNTIME.block_on(async { timeout(CALL_LIMIT, self.caller().call(method, path, body)).await })??;
        ensure!((200..300).contains(&status), "{status}: {:.300}", String::from_utf8_lossy(&body));
        Ok(body.len())
    }

    #[track_caller]
    pub fn download(&self, path: &str) -> usize {
        self.call("GET", path, &Value::Null).unwrap()
    }

    /// Opens a watch, and closes it after `count` events.
    pub fn read_events(&self, path: &str, count: usize) -> anyhow::Result<()> {
        let read = async {
            let mut caller = self.caller();
            let response = caller.send("GET", path, &Value::Null).await?;
            ensure!(response.status() == 200, "the watch got {}", response.status());
            let mut body = response.into_body();
            let mut events = 0;
            while events < count {
                let frame = body.frame().await.context("the watch ended")??;
                events += frame.into_data().unwrap_or_default().iter().filter(|byte| **byte == b'\n').count();
            }
            Ok(())
        };
        RUNTIME.block_on(async { timeout(CALL_LIMIT, read).await })?
    }

    /// When the first renewal after `moment` succeeded.
    pub fn renewal_after(&self, moment: Instant) -> Option<Instant> {
        self.log.lock().unwrap().successes.iter().copied().find(|success| *success > moment)
    }

    /// Forgets what it has been through so far.
    pub fn reset(&self) {
        let mut log = self.log.lock().unwrap();
        (log.seen, log.delays, log.earlier_breaks) = (Experience::default(), Vec::new(), self.broken_streams());
        log.watches_cut = 0;
        log.last_heard.fill(Instant::now());
    }

    pub fn experience(&self) -> Experience {
        let mut log = self.log.lock().unwrap();
        log.delays.sort_by(f64::total_cmp);
        let waiting = log.renewing_since.map_or(0.0, |start| start.elapsed().as_secs_f64());
        let silent = log.last_heard.iter().min().map_or(0.0, |time| time.elapsed().as_secs_f64());
        Experience {
            renewals: log.delays.len(),
            worst_delay: log.delays.last().map_or(waiting, |worst| worst.max(waiting)),
            median_delay: log.delays.get(log.delays.len() / 2).copied().unwrap_or(waiting),
            waiting,
            worst_silence: log.seen.worst_silence.max(silent),
            silent,
            // kubectl logs a broken list or write in the same words as a broken watch.
            relists: log.seen.relists + log.watches_cut.min(self.broken_streams() - log.earlier_breaks),
            ..log.seen
        }
    }

    /// Every error reaches us as a cut connection, so only kubectl's log tells those that a reflector resumes from.
    fn broken_streams(&self) -> usize {
        let resumable = ["EOF", "connection reset", "GOAWAY", "closed network connection", "context canceled"];
        let log = self.process.log();
        let breaks = log.lines().filter(|line| line.contains("read error during body copy"));
        breaks.filter(|line| !resumable.iter().any(|error| line.contains(error))).count()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.process.kill();
    }
}

impl Log {
    fn renewed(&mut self, start: Instant) {
        self.renewing_since = None;
        self.successes.push(Instant::now());
        self.delays.push(start.elapsed().as_secs_f64());
    }
}

/// Changes a Service through `server`, again and again, until dropped.
pub fn tick(server: &Server) -> Background {
    tick_with_timeout(server, secs(30))
}

/// A change that etcd dropped in an election would fail only after 7 s, and the watches would take the blame.
pub fn tick_through_elections(server: &Server) -> Background {
    tick_with_timeout(server, 2 * TICK)
}

fn tick_with_timeout(server: &Server, timeout: Duration) -> Background {
    let mut api = server.api();
    let service = json!({"metadata": {"name": "tick"}, "spec": {"type": "ExternalName", "externalName": "invalid"}});
    api.send("POST", SERVICES, &service);
    api.timeout = timeout;
    Background::every(TICK, move || {
        let change = json!({"metadata": {"annotations": {"time": Timestamp::now()}}});
        if let Ok(reply) = api.try_send("PATCH", &format!("{SERVICES}/tick"), &change) {
            assert!(reply.status == 200 || reply.status >= 429, "{reply:?}");
        }
    })
}

struct Watch {
    caller: Caller,
    log: Arc<Mutex<Log>>,
    number: usize,
    version: String,
}

impl Watch {
    async fn keep(mut self, mut body: Option<Incoming>) {
        loop {
            match body {
                Some(body) => self.follow(body).await,
                None => sleep(RETRY_PAUSE).await,
            }
            body = self.open().await;
        }
    }

    async fn open(&mut self) -> Option<Incoming> {
        let path = format!("{SERVICES}?watch=true&resourceVersion={}", self.version);
        let response = self.caller.send("GET", &path, &Value::Null).await.ok()?;
        let status = response.status();
        if status == 200 {
            return Some(response.into_body());
        }
        let reason = String::from_utf8_lossy(&response.collect().await.ok()?.to_bytes()).into_owned();
        if status != 429 && !["connection refused", "connection reset", "EOF"].iter().any(|e| reason.contains(e)) {
            self.log.lock().unwrap().seen.relists += 1;
        }
        None
    }

    async fn follow(&mut self, mut body: Incoming) {
        let opened = Instant::now();
        let mut heard = false;
        let mut refused = false;
        let mut pending = Vec::new();
        while let Some(frame) = body.frame().await {
            let Ok(frame) = frame else {
                self.log.lock().unwrap().watches_cut += 1;
                break;
            };
            pending.extend_from_slice(&frame.into_data().unwrap_or_default());
            while let Some(end) = pending.iter().position(|byte| *byte == b'\n') {
                let event: Value = serde_json::from_slice(&pending[..end]).unwrap();
                pending.drain(..=end);
                match event["object"]["metadata"]["resourceVersion"].as_str() {
                    Some(version) => self.record_event(version),
                    None => refused = true,
                }
                heard = true;
            }
        }
        let seen = &mut self.log.lock().unwrap().seen;
        seen.watches_ended += 1;
        if refused || (!heard && opened.elapsed() < secs(1)) {
            seen.relists += 1;
            self.version = "0".to_owned();
        }
    }

    fn record_event(&mut self, version: &str) {
        version.clone_into(&mut self.version);
        let mut log = self.log.lock().unwrap();
        let silence = std::mem::replace(&mut log.last_heard[self.number], Instant::now()).elapsed();
        log.seen.worst_silence = log.seen.worst_silence.max(silence.as_secs_f64());
    }
}
