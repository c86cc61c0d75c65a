//! Follows the stored cordons, so that the drains end up right whatever the webhook missed.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use anyhow::anyhow;
use futures_util::StreamExt;
use futures_util::future::join_all;
use k8s_openapi::api::core::v1::Node;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use tokio::sync::Notify;

use super::cordons::{self, ControlPlaneHost};
use super::{events, publish};
use crate::k8s::objects;
use crate::policy::drain::{CONTROL_PLANE_LABELS, Drain};

pub struct Reconciler {
    client: Client,
    /// One for each label, since a selector cannot ask for either.
    watches: [RefCell<NodeWatch>; 2],
    /// Notified whenever the set of cordoned control-plane Nodes may have changed.
    pub changed: Notify,
    /// As of the last round.
    pub last: RefCell<(Vec<Drain>, Vec<ControlPlaneHost>)>,
    /// The names of the current drains' Events, once they are posted.
    posted: RefCell<BTreeSet<String>>,
}

#[derive(Default)]
struct NodeWatch {
    /// Each Node that it has shown, and whether that is cordoned.
    hosts: BTreeMap<String, bool>,
    /// Why it is failing, if it is.
    error: Option<String>,
}

impl Reconciler {
    pub fn new(client: Client) -> Self {
        Self {
            client,
            watches: Default::default(),
            changed: Notify::new(),
            last: RefCell::default(),
            posted: RefCell::default(),
        }
    }

    /// Makes the drains agree with the cordons. The watch only says which Nodes to read: acting on a stale one would
    /// undo the webhook's work, and a list would make etcd send every Node of the cluster, whatever its selector.
    pub async fn reconcile(&self) -> anyhow::Result<()> {
        let api = Api::<Node>::all(self.client.clone());
        let (drains, hosts) = publish::edit(&self.client, async |drains, now| {
            // A person may have edited the drains, and the name goes into a URL.
            let drained = drains.iter().filter_map(|drain| drain.node.clone()).filter(|name| objects::is_name(name));
            let mut names: BTreeSet<_> = drained.collect();
            for watch in &self.watches {
                names.extend(watch.borrow().hosts.keys().cloned());
            }
            let mut hosts = Vec::new();
            for name in names {
                hosts.extend(
                    api.get_opt(&name).await.map_err(objects::explain)?.as_ref().and_then(ControlPlaneHost::of),
                );
            }
            cordons::reconcile(drains, &hosts, now);
            Ok((drains.clone(), hosts))
        })
        .await?;
        self.last.replace((drains.clone(), hosts.clone()));
        self.post_events(&drains, &hosts).await;
        let error = self.watches.iter().find_map(|watch| watch.borrow().error.clone());
        error.map_or(Ok(()), |why| Err(anyhow!("cannot watch the Nodes: {why}")))
    }

    /// One try each: a drain works without its Event.
    async fn post_events(&self, drains: &[Drain], hosts: &[ControlPlaneHost]) {
        let mut posted = self.posted.replace(drains.iter().map(events::name).collect());
        for drain in drains.iter().filter(|drain| posted.insert(events::name(drain))) {
            let ip = drain.address.parse().map(|address: SocketAddr| address.ip()).or(drain.address.parse());
            let host = hosts.iter().find(|host| ip.as_ref().is_ok_and(|ip| host.addresses.contains(ip)));
            if let Err(error) = events::post(&self.client, drain, host.map(|host| host.name.as_str())).await {
                tracing::warn!("{}", crate::base::terminal::plain(&format!("{error:#}")));
            }
        }
    }

    /// Watches the control-plane Nodes, from the servers' caches. Never returns.
    pub async fn watch(&self) {
        join_all(CONTROL_PLANE_LABELS.iter().zip(&self.watches).map(|(label, watch)| self.follow(label, watch))).await;
    }

    async fn follow(&self, label: &str, watch: &RefCell<NodeWatch>) {
        // With a page size, kube leaves out the resourceVersion that sends the list to the cache.
        let config = watcher::Config { page_size: None, ..Default::default() }.labels(label).any_semantic();
        let mut events =
            std::pin::pin!(watcher::watcher(Api::<Node>::all(self.client.clone()), config).default_backoff());
        while let Some(event) = events.next().await {
            let NodeWatch { hosts, error } = &mut *watch.borrow_mut();
            *error = event.as_ref().err().map(ToString::to_string);
            let differs = match event {
                Ok(Event::Apply(node) | Event::InitApply(node)) => {
                    let cordoned = ControlPlaneHost::of(&node).is_some_and(|host| host.cordoned);
                    hosts.insert(node.name_any(), cordoned).unwrap_or(false) != cordoned
                }
                Ok(Event::Delete(node)) => hosts.remove(&node.name_any()).unwrap_or(false),
                Ok(Event::Init) => {
                    hosts.clear();
                    false
                }
                Ok(Event::InitDone) => true,
                Err(_) => false,
            };
            if differs {
                self.changed.notify_one();
            }
        }
        std::future::pending().await
    }
}
