//! The one etcd behind all servers, and the relays that can slow it or stall one server's watches.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::wait::{secs, wait_until};
use super::{Host, Process, words};

const SLOW_ANSWER: Duration = Duration::from_millis(2500);
const ETCD_PORT: u16 = 2379;
const RELAY_PORT: u16 = 2479;
const HAPROXY_DEFAULTS: &str = "global\n nbthread 1\n maxconn 2000\n\
    defaults\n timeout connect 5s\n timeout client 1d\n timeout server 1d\n";

pub struct Storage {
    pub host: Host,
    relay: Mutex<Option<Runtime>>,
    slow: Arc<AtomicBool>,
    /// By server name: the hop that only its watches pass.
    watch_hops: Mutex<HashMap<String, Process>>,
}

impl Storage {
    pub fn start(host: Host, relays: bool) -> Storage {
        // Progress notifications are as kubeadm sets them. Without them no bookmark moves a quiet watch on.
        let line = format!(
            "etcd --data-dir=/run/etcd --listen-client-urls=http://0.0.0.0:{ETCD_PORT} \
             --advertise-client-urls=http://{}:{ETCD_PORT} --heartbeat-interval=50 --election-timeout=250 \
             --experimental-watch-progress-notify-interval=5s",
            host.ip
        );
        host.spawn("etcd", &words(&line));
        wait_until("etcd", secs(60), || host.connect((host.ip, ETCD_PORT).into()).is_ok());
        let slow = Arc::new(AtomicBool::new(false));
        let relay = relays.then(|| host.in_network(|| start_relay(slow.clone())));
        Storage { host, relay: relay.into(), slow, watch_hops: Mutex::default() }
    }

    pub fn endpoint_for(&self, server: &Host) -> SocketAddr {
        if self.relay.lock().unwrap().is_none() {
            return (self.host.ip, ETCD_PORT).into();
        }
        let number = u16::from(server.ip.octets()[3]);
        let (front, hop) = (3000 + number, 4000 + number);
        let hop_config = format!("listen hop\n bind :{hop}\n server relay 127.0.0.1:{RELAY_PORT}\n");
        self.watch_hops.lock().unwrap().insert(server.name.clone(), self.haproxy(hop, &hop_config));
        let front_config = format!(
            "frontend front\n mode http\n bind :{front} proto h2\n default_backend calls\n \
             use_backend watches if {{ path_beg /etcdserverpb.Watch }}\n\
             backend calls\n mode http\n server relay 127.0.0.1:{RELAY_PORT} proto h2\n\
             backend watches\n mode http\n server hop 127.0.0.1:{hop} proto h2\n"
        );
        self.haproxy(front, &front_config);
        (self.host.ip, front).into()
    }

    fn haproxy(&self, port: u16, config: &str) -> Process {
        let path = format!("/run/haproxy-{port}.cfg");
        self.host.write(&path, format!("{HAPROXY_DEFAULTS}{config}"));
        let process = self.host.spawn("haproxy", &["haproxy", "-db", "-f", &path]);
        wait_until("a relay before etcd", secs(30), || self.host.connect((self.host.ip, port).into()).is_ok());
        process
    }

    pub fn set_slow(&self, slow: bool) {
        let relayed = self.relay.lock().unwrap().is_some();
        assert!(relayed, "slow-storage needs Lab::with_relays");
        self.slow.store(slow, Ordering::Relaxed);
    }

    pub fn is_slow(&self) -> bool {
        self.slow.load(Ordering::Relaxed)
    }

    pub fn watch_hop(&self, server: &Host) -> Process {
        let hop = self.watch_hops.lock().unwrap().get(&server.name).cloned();
        hop.expect("watch-stall needs Lab::with_relays")
    }

    pub fn stop_relay(&self) {
        self.relay.lock().unwrap().take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// The runtime's thread stays in the network of the caller.
fn start_relay(slow: Arc<AtomicBool>) -> Runtime {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, RELAY_PORT))).unwrap();
    runtime.spawn(async move {
        while let Ok((caller, _)) = listener.accept().await {
            tokio::spawn(relay(caller, slow.clone()));
        }
    });
    runtime
}

/// Delays each answer without limiting throughput.
async fn relay(mut caller: TcpStream, slow: Arc<AtomicBool>) -> std::io::Result<()> {
    let mut etcd = TcpStream::connect((Ipv4Addr::LOCALHOST, ETCD_PORT)).await?;
    caller.set_nodelay(true)?;
    etcd.set_nodelay(true)?;
    let ((mut from_caller, mut to_caller), (mut from_etcd, mut to_etcd)) = (caller.split(), etcd.split());
    let (queue, mut queued) = mpsc::unbounded_channel();
    let receive = async {
        let mut buffer = vec![0; 16 * 1024];
        while let Ok(count @ 1..) = from_etcd.read(&mut buffer).await {
            let due = slow.load(Ordering::Relaxed).then(|| Instant::now() + SLOW_ANSWER);
            let _ = queue.send((due, buffer[..count].to_vec()));
        }
    };
    let deliver = async {
        while let Some((due, bytes)) = queued.recv().await {
            if let Some(due) = due {
                sleep_until(due).await;
            }
            to_caller.write_all(&bytes).await?;
        }
        Ok(())
    };
    tokio::select! {
        () = receive => Ok(()),
        result = deliver => result,
        result = tokio::io::copy(&mut from_caller, &mut to_etcd) => result.map(drop),
    }
}
