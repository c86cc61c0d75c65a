//! The relays before etcd, which can slow its answers or stall one server's watches.
//!
//! ```text
//! API server ─▶ front ─┬─ calls ─────────┬─▶ delay ─▶ etcd
//!                      └─ watches ─▶ hop ┘
//! ```

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::etcd::CLIENT_PORT;
use super::wait::{secs, wait_until};
use super::{Host, Process};

const SLOW_ANSWER: Duration = Duration::from_millis(2500);
const DELAY_PORT: u16 = 2479;
const HAPROXY_DEFAULTS: &str = "global\n nbthread 1\n maxconn 2000\n\
    defaults\n timeout connect 5s\n timeout client 1d\n timeout server 1d\n";

/// One API server's way to the delay.
pub struct Relay {
    front: Process,
    /// Only watches pass it.
    pub watch_hop: Process,
}

impl Relay {
    /// Where `server` connects to, on etcd's host.
    pub fn port(server: &Host) -> u16 {
        3000 + u16::from(server.ip.octets()[3])
    }

    pub fn start(etcd: &Host, server: &Host) -> Relay {
        let front = Relay::port(server);
        let hop = front + 1000;
        let hop_config = format!("listen hop\n bind :{hop}\n server delay 127.0.0.1:{DELAY_PORT}\n");
        let front_config = format!(
            "frontend front\n mode http\n bind :{front} proto h2\n default_backend calls\n \
             use_backend watches if {{ path_beg /etcdserverpb.Watch }}\n\
             backend calls\n mode http\n server delay 127.0.0.1:{DELAY_PORT} proto h2\n\
             backend watches\n mode http\n server hop 127.0.0.1:{hop} proto h2\n"
        );
        Relay { watch_hop: haproxy(etcd, hop, &hop_config), front: haproxy(etcd, front, &front_config) }
    }

    pub fn stop(&self) {
        self.front.kill();
        self.watch_hop.kill();
    }
}

fn haproxy(host: &Host, port: u16, config: &str) -> Process {
    let path = format!("/run/haproxy-{port}.cfg");
    host.write(&path, format!("{HAPROXY_DEFAULTS}{config}"));
    let process = host.spawn("haproxy", &["haproxy", "-db", "-f", &path]);
    wait_until("a relay before etcd", secs(30), || host.connect((host.ip, port).into()).is_ok());
    process
}

/// The runtime's thread stays in the network of the caller.
pub fn start_delay(slow: Arc<AtomicBool>) -> Runtime {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, DELAY_PORT))).unwrap();
    runtime.spawn(async move {
        while let Ok((caller, _)) = listener.accept().await {
            tokio::spawn(delay(caller, slow.clone()));
        }
    });
    runtime
}

/// Delays each answer without limiting throughput.
async fn delay(mut caller: TcpStream, slow: Arc<AtomicBool>) -> std::io::Result<()> {
    let mut etcd = TcpStream::connect((Ipv4Addr::LOCALHOST, CLIENT_PORT)).await?;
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
