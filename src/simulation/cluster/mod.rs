//! The control plane: API servers that speak real TLS and HTTP/2, over a model of etcd.

mod api;
mod connection;
mod etcd;
mod exchange;
pub mod lookout;
mod process;
mod watch;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;

pub use self::api::{LEASE, PODS, STATUS, filler};
use self::process::Process;
pub use self::watch::EXPIRED;
use super::pki::Pki;
use super::world::World;

pub struct SimCluster {
    world: Arc<World>,
    tls: TlsAcceptor,
    processes: Mutex<Vec<Arc<Process>>>,
}

impl SimCluster {
    pub fn start(world: &Arc<World>, pki: &Pki) -> Arc<Self> {
        let this =
            Self { world: world.clone(), tls: pki.server(world.tls_time(false)).into(), processes: Mutex::default() };
        if let Some(server) = world.scenario.older_server {
            world.with(|state| state.servers[server].is_older = true);
        }
        *this.processes.lock() = (0..world.scenario.round_trips.len()).map(|server| this.launch(server)).collect();
        tokio::spawn(change_the_watched_object(world.clone()));
        if world.scenario.lookout {
            tokio::spawn(lookout::run(world.clone()));
        }
        Arc::new(this)
    }

    pub fn process(&self, server: usize) -> Arc<Process> {
        self.processes.lock()[server].clone()
    }

    pub fn restart(&self, server: usize) {
        self.world.cpus[server].restart();
        self.processes.lock()[server] = self.launch(server);
    }

    pub fn go_away(&self) {
        for process in self.processes.lock().iter() {
            process.go_away.notify_waiters();
        }
    }

    fn launch(&self, server: usize) -> Arc<Process> {
        let process = Process::new(self.world.clone(), server);
        process.spawn(connection::accept(process.clone(), self.world.net.listen(server), self.tls.clone()));
        process
    }
}

async fn change_the_watched_object(world: Arc<World>) {
    loop {
        sleep(world.scenario.pace.event).await;
        world.until(|state| state.leaderless == 0).await;
        world.history.lock().events.push(world.clock.now());
        world.change(|state| state.stored.events += 1);
    }
}
