//! Turns the names that an operator gave into backends, off every request's path.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::join_all;

use crate::base::backoff::{backoff, jittered, rest};
use crate::base::config::Live;
use crate::health::HealthEvent;
use crate::health::member::ResolvedName;
use crate::k8s::credentials::Reloader;
use crate::k8s::resolve::{HostPort, lookup_with};
use crate::upstream::monitor::Monitor;

pub struct NameResolver {
    pub reloader: Arc<Reloader>,
    /// Each `--backend`.
    pub configured: Vec<HostPort>,
    pub host_files: Option<PathBuf>,
}

impl NameResolver {
    /// Every name, with its address only if that needs no lookup.
    pub fn unresolved(&self) -> Vec<ResolvedName> {
        let named = self.all().map(|(name, entry)| {
            let addresses = name.host.parse().ok().map(|ip| vec![SocketAddr::new(ip, name.port)]);
            ResolvedName { name: name.to_string(), entry, addresses }
        });
        named.collect()
    }

    pub async fn follow(self, monitor: Arc<Monitor>, config: Live) {
        let mut failures = 0;
        let copies = self.host_files.as_ref();
        loop {
            let lookups = self.all().map(|(name, entry)| async move {
                let found = Box::pin(lookup_with(copies.cloned(), &name.host, name.port)).await;
                if let Err(error) = &found
                    && failures == 0
                {
                    tracing::warn!("{error:#}");
                }
                ResolvedName { name: name.to_string(), entry, addresses: found.ok() }
            });
            let named = join_all(lookups).await;
            failures = if named.iter().all(|name| name.addresses.is_some()) { 0 } else { failures + 1 };
            monitor.send(HealthEvent::Resolved(named));
            let config = config.load_full();
            let pause = match failures {
                0 => jittered(config.discovery_interval),
                _ => backoff(config.check_patience, failures, config.discovery_interval.min(config.probe_interval)),
            };
            // While no backend works, a name that has moved is the only way out.
            let none_works = !monitor.snapshot.ranking().iter().any(|backend| backend.assessment().works);
            let pause = if none_works { pause.min(config.check_timeout) } else { pause };
            rest(pause, config.check_patience, &monitor.refresh_names).await;
        }
    }

    /// Each name, and whether it is the kubeconfig's.
    fn all(&self) -> impl Iterator<Item = (HostPort, bool)> {
        let entry = HostPort::from(&self.reloader.current().server);
        std::iter::once((entry, true)).chain(self.configured.iter().map(|name| (name.clone(), false)))
    }
}
