//! etcd itself: alone, or as a cluster with a member on each control-plane host.

use std::process::Output;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use super::wait::{secs, wait_for, wait_until};
use super::{Host, Process, api, words};

pub const CLIENT_PORT: u16 = 2379;
const PEER_PORT: u16 = 2380;
const DATA_DIR: &str = "/run/etcd";

/// With no peer to lose, it may elect itself quickly.
pub fn start_alone(host: &Host) -> Process {
    let process = spawn(host, "--heartbeat-interval=50 --election-timeout=250");
    wait_until("etcd", secs(60), || host.connect((host.ip, CLIENT_PORT).into()).is_ok());
    process
}

fn spawn(host: &Host, flags: &str) -> Process {
    // Progress notifications are as kubeadm sets them. Without them no bookmark moves a quiet watch on.
    let line = format!(
        "etcd --data-dir={DATA_DIR} --listen-client-urls=http://0.0.0.0:{CLIENT_PORT} --advertise-client-urls={} \
         --experimental-watch-progress-notify-interval=5s {flags}",
        client_url(host)
    );
    host.spawn("etcd", &words(&line))
}

fn client_url(host: &Host) -> String {
    format!("http://{}:{CLIENT_PORT}", host.ip)
}

fn peer_url(host: &Host) -> String {
    format!("http://{}:{PEER_PORT}", host.ip)
}

/// A cluster with etcd's default timing, which kubeadm keeps: a heartbeat every 0.1 s, and an election after 1 to 2 s.
pub struct Members {
    /// Where etcdctl runs.
    desk: Host,
    members: Mutex<Vec<Member>>,
    separated: AtomicBool,
}

#[derive(Clone)]
struct Member {
    host: Host,
    id: u64,
    process: Process,
}

impl Members {
    pub fn new(desk: &Host) -> Members {
        Members { desk: desk.clone(), members: Mutex::default(), separated: AtomicBool::new(false) }
    }

    /// Starts a member on each host. The first call founds the cluster.
    pub fn add(&self, hosts: &[Host]) {
        if self.hosts().is_empty() {
            return self.start(hosts, "new");
        }
        for host in hosts {
            let add = format!("member add {} --peer-urls={}", host.name, peer_url(host));
            self.change_membership(&add, "Peer URLs already exists");
            host.run(&["rm", "-rf", DATA_DIR]);
            self.start(std::slice::from_ref(host), "existing");
        }
    }

    /// The member exits by itself when it learns of this.
    pub fn remove(&self, host: &Host) {
        let member = self.take(host);
        self.change_membership(&format!("member remove {:x}", member.id), "member not found");
    }

    /// A leader that is told to stop hands over first.
    pub fn restart(&self, host: &Host) {
        self.take(host).process.stop();
        self.start(std::slice::from_ref(host), "existing");
    }

    /// One that is powered off may still think that it leads, but then the desk cannot ask it either.
    pub fn leader(&self) -> Host {
        let leads = |host: &Host| self.leader_seen_by(host).is_some_and(|leader| leader.ip == host.ip);
        wait_for("etcd to have a leader", secs(30), || self.hosts().into_iter().find(leads))
    }

    pub fn leader_seen_by(&self, host: &Host) -> Option<Host> {
        let id = self.reported_id(host, "/leader")?;
        self.members.lock().unwrap().iter().find(|member| member.id == id).map(|member| member.host.clone())
    }

    pub fn move_leader(&self, host: &Host) {
        let id = self.members.lock().unwrap().iter().find(|member| member.host.ip == host.ip).unwrap().id;
        wait_until(&format!("{} to lead etcd", host.name), secs(60), || {
            let leader = self.leader();
            if leader.ip != host.ip {
                self.etcdctl(&[leader], &format!("move-leader {id:x}"));
                return false;
            }
            true
        });
    }

    /// Drops all traffic between members, in a table of its own so that other faults come and go beside it.
    pub fn separate(&self) {
        self.separated.store(true, Ordering::Relaxed);
        for host in self.hosts() {
            host.nft(&format!(
                "add table inet quorum; add chain inet quorum input {{ type filter hook input priority 0; }}; \
                 add rule inet quorum input tcp dport {PEER_PORT} drop; \
                 add rule inet quorum input tcp sport {PEER_PORT} drop"
            ));
        }
    }

    pub fn reunite(&self) {
        if self.separated.swap(false, Ordering::Relaxed) {
            for host in self.hosts() {
                host.nft("delete table inet quorum");
            }
        }
    }

    fn hosts(&self) -> Vec<Host> {
        self.members.lock().unwrap().iter().map(|member| member.host.clone()).collect()
    }

    fn take(&self, host: &Host) -> Member {
        let mut members = self.members.lock().unwrap();
        let place = members.iter().position(|member| member.host.ip == host.ip);
        members.remove(place.unwrap_or_else(|| panic!("{} has no etcd member", host.name)))
    }

    fn start(&self, hosts: &[Host], cluster_state: &str) {
        let named = |host: &Host| format!("{}={}", host.name, peer_url(host));
        let cluster = self.hosts().iter().chain(hosts).map(named).collect::<Vec<_>>().join(",");
        let start_member = |host: &Host| {
            let name = &host.name;
            let peer = peer_url(host);
            // A removed member may not have exited yet.
            wait_until("etcd's port to be free", secs(30), || host.connect((host.ip, PEER_PORT).into()).is_err());
            // Pre-votes are the default from etcd 3.5. Without them a member that returns unseats the leader.
            let flags = format!(
                "--name={name} --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --pre-vote \
                 --initial-cluster={cluster} --initial-cluster-state={cluster_state} --snapshot-count=10000"
            );
            spawn(host, &flags)
        };
        let processes: Vec<_> = hosts.iter().map(start_member).collect();
        for (host, process) in hosts.iter().zip(processes) {
            let id = wait_for(&format!("the etcd member of {}", host.name), secs(60), || {
                assert!(process.is_running(), "the etcd member of {} exited", host.name);
                self.reported_id(host, "/header/member_id")
            });
            self.members.lock().unwrap().push(Member { host: host.clone(), id, process });
        }
    }

    /// etcd refuses a change until its members have been connected for 5 s. `done` is its error for a repeat.
    fn change_membership(&self, command: &str, done: &str) {
        wait_until(&format!("etcdctl {command}"), secs(60), || {
            let output = self.etcdctl(&self.hosts(), command);
            output.status.success() || String::from_utf8_lossy(&output.stderr).contains(done)
        });
    }

    /// One id from a member's status. This is far cheaper than etcdctl.
    fn reported_id(&self, host: &Host, pointer: &str) -> Option<u64> {
        let stream = self.desk.connect((host.ip, CLIENT_PORT).into()).ok()?;
        stream.set_read_timeout(Some(secs(2))).ok()?;
        let reply =
            api::exchange(stream, "POST /v3/maintenance/status HTTP/1.0\r\nContent-Length: 2\r\n\r\n{}").ok()?;
        reply.json().pointer(pointer)?.as_str()?.parse().ok()
    }

    fn etcdctl(&self, hosts: &[Host], command: &str) -> Output {
        let endpoints = hosts.iter().map(client_url).collect::<Vec<_>>().join(",");
        let line = format!("etcdctl --endpoints={endpoints} --dial-timeout=2s --command-timeout=5s {command}");
        self.desk.output(&words(&line))
    }
}
