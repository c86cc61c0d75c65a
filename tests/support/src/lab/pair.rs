//! A direct client and a proxied one that use the same server, each on a host with a bad link of its own.

use std::thread;
use std::time::{Duration, Instant};

use super::{Client, Lab, Link, Node, Proxy, RepeatedRequest, Server, Shape, Tally};

pub struct Twins {
    pub direct: Twin,
    pub proxied: Twin,
    pub proxy: Proxy,
    /// Where both clients start.
    pub server: Server,
}

pub struct Twin {
    pub client: Client,
    pub node: Node,
    pub link: Link,
}

impl Twins {
    /// The links have `shape` before the first connection, so that TCP learns no other round trip.
    pub fn start(lab: &Lab, name: &str, shape: Shape) -> Twins {
        let node = lab.node(name);
        let link = Link::insert(&node, shape);
        let proxy = node.start_proxy(&[]);
        proxy.wait_for_healthy(lab.servers().len());
        let server = proxy.active(lab);
        let client = Client::start(&node, &node.name, &["--kubeconfig", &proxy.kubeconfig()]);
        let proxied = Twin { client, node, link };

        let node = lab.node(&format!("{name}-direct"));
        let link = Link::insert(&node, shape);
        let kubeconfig = lab.kubeconfig(&node.user(), "system:nodes", server.address());
        let client = Client::start(&node, &node.name, &["--kubeconfig", &kubeconfig]);
        Twins { direct: Twin { client, node, link }, proxied, proxy, server }
    }

    /// The direct one, then the proxied one.
    pub fn both(&self) -> [&Twin; 2] {
        [&self.direct, &self.proxied]
    }

    /// Has each hold a watch and renew its Lease from now on.
    pub fn keep_busy(&mut self, pace: Duration) {
        for twin in [&mut self.direct, &mut self.proxied] {
            twin.client.keep_watching(1);
            twin.client.keep_renewing(pace);
        }
    }

    pub fn set_links(&self, shape: Shape) {
        for twin in self.both() {
            twin.link.set(shape);
        }
    }

    /// Both repeat all the chores, side by side, for as long as `spell`, while `trouble` runs. A try that is under way
    /// at the end counts too. Returns the direct one's tallies, then the proxied one's.
    pub fn work<const N: usize>(
        &self,
        chores: [&RepeatedRequest; N],
        spell: Duration,
        trouble: impl FnOnce(),
    ) -> [[Tally; N]; 2] {
        for twin in self.both() {
            twin.client.reset();
        }
        let end = Instant::now() + spell;
        thread::scope(|scope| {
            let workers =
                self.both().map(|twin| chores.map(|request| scope.spawn(move || request.repeat(&twin.client, end))));
            trouble();
            workers.map(|workers| workers.map(|worker| worker.join().unwrap()))
        })
    }
}

impl Drop for Twins {
    fn drop(&mut self) {
        // Its serving process ends with it.
        self.proxy.process().kill();
    }
}
