//! Starting a proxy, and waiting until it serves.

use leasegate::mock::MockCaller;

use super::rig::Rig;
use super::wait::until;

impl Rig {
    /// A proxy that has found `servers` servers from its kubeconfig alone, and a client connected to it.
    pub async fn running(servers: usize, settings: &[(&str, &str)]) -> (Self, MockCaller) {
        let mut rig = Self::new(servers, settings).await;
        let client = rig.start_and_settle().await;
        (rig, client)
    }

    pub async fn start_and_settle(&mut self) -> MockCaller {
        self.start().await;
        self.settle().await;
        self.client().await
    }

    pub async fn start(&mut self) {
        self.spawn();
        until("the proxy serves", async || {
            assert!(!self.proxy.as_mut().unwrap().has_exited(), "the proxy exited");
            self.path("state/control.sock").exists() && self.try_status().await.is_some()
        })
        .await;
    }
}
