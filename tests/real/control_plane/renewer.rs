//! A node's proxy, with a client that renews ten times a second and notes when it asks and when it succeeds.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;

use crate::lab::{Background, Host, Lab, Node, Proxy, secs, wait_for};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
const PAUSE: Duration = Duration::from_millis(100);

pub struct Renewer {
    pub node: Node,
    pub proxy: Proxy,
    log: Arc<Mutex<Log>>,
    _renewing: Background,
}

#[derive(Default)]
struct Log {
    sent: Vec<Timestamp>,
    renewed: Vec<Timestamp>,
}

impl Renewer {
    pub fn start(lab: &Lab, host: &Host) -> Renewer {
        let node = lab.join(host);
        let proxy = node.start_proxy(&[]);
        proxy.wait_for_healthy(lab.sound_servers().len());
        let api = proxy.api(Some(&node.identity));
        let path = format!("{LEASES}/{}?timeout=10s", node.name);
        let mut cached = Some(api.send("POST", LEASES, &json!({"metadata": {"name": node.name}})).json());
        let log = Arc::new(Mutex::new(Log::default()));
        let noted = log.clone();
        // As a kubelet does, it writes the Lease that it has, and reads it again only after a conflict.
        let renewing = Background::every(PAUSE, move || {
            noted.lock().unwrap().sent.push(Timestamp::now());
            let Some(lease) = &mut cached else {
                cached = Some(api.get(&path)).filter(|reply| reply.status == 200).map(|reply| reply.json());
                return;
            };
            lease["spec"]["renewTime"] = format!("{:.6}", Timestamp::now()).into();
            let reply = api.send("PUT", &path, lease);
            match reply.status {
                200 => {
                    noted.lock().unwrap().renewed.push(Timestamp::now());
                    cached = Some(reply.json());
                }
                409 => cached = None,
                _ => {}
            }
        });
        let renewer = Renewer { node, proxy, log, _renewing: renewing };
        renewer.first_renewal_after(Timestamp::now() + secs(2));
        renewer
    }

    #[track_caller]
    pub fn first_renewal_after(&self, time: Timestamp) -> Timestamp {
        wait_for(&format!("a renewal by {}", self.node.name), secs(60), || {
            self.log.lock().unwrap().renewed.iter().copied().find(|renewed| *renewed > time)
        })
    }

    pub fn requests_between(&self, start: Timestamp, end: Timestamp) -> usize {
        self.log.lock().unwrap().sent.iter().filter(|sent| (start..end).contains(sent)).count()
    }
}
