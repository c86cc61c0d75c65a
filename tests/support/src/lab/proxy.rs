//! leasegate on a host, seen only through its commands and its files.

use std::fs;
use std::net::SocketAddr;

use base64::prelude::*;
use jiff::Timestamp;
use serde_json::Value;

use super::wait::{secs, wait_for, wait_until};
use super::{Api, FLOATING, Host, Identity, Lab, Process, Server, children_of};
use crate::paths::binary;

#[derive(Clone)]
pub struct Proxy {
    pub host: Host,
    /// As the host sees it.
    pub state_dir: String,
    name: String,
    args: Vec<String>,
    process: Option<Process>,
}

impl Proxy {
    /// Starts `leasegate run ARGS` with the state directory /var/lib/NAME, and waits until it serves.
    pub fn start(host: &Host, name: &str, args: &[&str]) -> Proxy {
        let mut proxy = Proxy::at(host, &format!("/var/lib/{name}"));
        proxy.name = name.to_owned();
        proxy.args = args.iter().map(|arg| arg.to_string()).collect();
        proxy.start_again();
        proxy
    }

    /// A proxy that something else starts, such as a static pod.
    pub fn at(host: &Host, state_dir: &str) -> Proxy {
        let kept = host.sandbox.dir.join(format!("logs/{}{}-journal", host.name, state_dir.replace('/', "-")));
        let _ = std::os::unix::fs::symlink(host.path(state_dir).join("journal"), kept);
        Proxy { host: host.clone(), state_dir: state_dir.to_owned(), name: String::new(), args: vec![], process: None }
    }

    /// Starts it as before, once its process has been stopped.
    pub fn start_again(&mut self) {
        let mut argv = vec![binary(), "run", "--state-dir", &self.state_dir];
        argv.extend(self.args.iter().map(String::as_str));
        let process = self.host.spawn(&self.name, &argv);
        wait_until("the proxy to serve", secs(30), || {
            assert!(process.is_running(), "the proxy exited: {}", process.log());
            self.try_status().is_some()
        });
        self.process = Some(process);
    }

    /// The first process, which holds the sockets.
    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("the lab did not start this proxy")
    }

    pub fn serving_pid(&self) -> u32 {
        wait_for("a serving process", secs(10), || children_of(self.process().pid).pop())
    }

    /// The kubeconfig that it wrote for its client.
    pub fn kubeconfig(&self) -> String {
        format!("{}/kubeconfig", self.state_dir)
    }

    pub fn try_status(&self) -> Option<Value> {
        let output = self.host.output(&[binary(), "status", "--state-dir", &self.state_dir, "--json"]);
        serde_json::from_slice(&output.stdout).ok()
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        wait_for("the proxy's status", secs(10), || self.try_status())
    }

    pub fn listen(&self) -> SocketAddr {
        self.status()["listen"].as_str().unwrap().parse().unwrap()
    }

    /// The server in use.
    pub fn active(&self, lab: &Lab) -> Server {
        lab.server_at(self.status()["active"].as_str().expect("no backend is active"))
    }

    /// The server in use, then the others in the order in which it would turn to them: targets for [`Lab::strike`].
    pub fn ranking(&self, lab: &Lab) -> Vec<Server> {
        let status = self.status();
        let active = self.active(lab);
        let backends = status["backends"].as_array().unwrap();
        let place = |server: &Server| backends.iter().position(|b| b["address"] == server.address().to_string());
        let mut servers = lab.servers();
        servers.sort_by_key(|server| (server.ip != active.ip, place(server).unwrap_or(usize::MAX)));
        servers
    }

    /// A backend's entry in the status; `Null` if it has none.
    pub fn backend(&self, server: &Server) -> Value {
        let status = self.status();
        let mut backends = status["backends"].as_array().unwrap().iter();
        backends.find(|backend| backend["address"] == server.address().to_string()).cloned().unwrap_or_default()
    }

    /// Callers' open watches on a server, those through the floating address included.
    pub fn watches_on(&self, lab: &Lab, server: &Server) -> u64 {
        let status = self.status();
        let floating = lab.floating_server().ip == server.ip;
        let leads_there = |backend: &&Value| {
            backend["address"] == server.address().to_string()
                || (floating && backend["address"] == FLOATING.to_string())
        };
        let backends = status["backends"].as_array().unwrap().iter().filter(leads_there);
        backends.map(|backend| backend["watches"].as_u64().unwrap()).sum()
    }

    /// Waits until at least `count` backends are healthy, and one of those is in use.
    #[track_caller]
    pub fn wait_for_healthy(&self, count: usize) {
        wait_until(&format!("{count} healthy backends on {}", self.host.name), secs(120), || {
            let status = self.try_status().unwrap_or_default();
            let backends = status["backends"].as_array().into_iter().flatten();
            let healthy: Vec<_> = backends.filter(|backend| backend["state"] == "healthy").collect();
            healthy.len() >= count && healthy.iter().any(|backend| backend["active"] == true)
        });
    }

    /// The journal's records of one kind, such as `lease`, that began at or after `since`.
    pub fn journal(&self, kind: &str, since: Timestamp) -> Vec<Value> {
        let dir = self.host.path(&self.state_dir).join("journal");
        let mut files: Vec<_> = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
        files.sort();
        let text: String = files.iter().filter_map(|file| fs::read_to_string(file).ok()).collect();
        let records = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        records.filter(|record| record["kind"] == kind && began(record) >= since).collect()
    }

    /// Asserts that every lease request since then succeeded, and that there were some.
    #[track_caller]
    pub fn assert_no_failed_renewal(&self, since: Timestamp) {
        let requests = self.journal("lease", since);
        assert!(!requests.is_empty(), "no lease request passed through the proxy");
        let failed: Vec<_> = requests.iter().filter(|request| request["status"] != 200).collect();
        assert!(failed.is_empty(), "lease requests failed: {failed:#?}");
    }

    /// A caller on the proxy's host that trusts the proxy as its kubeconfig says to.
    pub fn api(&self, user: Option<&Identity>) -> Api {
        let kubeconfig: Value = serde_saphyr::from_str(&self.host.read(&self.kubeconfig())).unwrap();
        let ca = kubeconfig["clusters"][0]["cluster"]["certificate-authority-data"].as_str().unwrap();
        Api::new(&self.host, self.listen(), &String::from_utf8(BASE64_STANDARD.decode(ca).unwrap()).unwrap(), user)
    }
}

fn began(record: &Value) -> Timestamp {
    record["time"].as_str().unwrap().parse().unwrap()
}
