//! Follows the stored cordons, so that the drains end up right whatever the webhook missed.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::anyhow;
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use tokio::sync::Notify;

use super::cordons::{self, ControlPlaneHost};
use super::publish;
use crate::k8s::objects;
use crate::policy::drain::CONTROL_PLANE;

pub struct Reconciler {
    client: Client,
    /// Each control-plane Node that the watch has shown, and whether it is cordoned.
    hosts: RefCell<BTreeMap<String, bool>>,
    /// Why the watch is failing, if it is.
    watch_error: RefCell<Option<String>>,
    /// Notified whenever the set of cordoned control-plane Nodes may have changed.
    pub changed: Notify,
}

impl Reconciler {
    pub fn new(client: Client) -> Self {
        Self { client, hosts: RefCell::default(), watch_error: RefCell::default(), changed: Notify::new() }
    }

    /// Makes the drains agree with the cordons. The watch only says which Nodes to read: acting on a stale one would
    /// undo the webhook's work, and a list would make etcd send every Node of the cluster, whatever its selector.
    pub async fn reconcile(&self) -> anyhow::Result<()> {
        let api = Api::<Node>::all(self.client.clone());
        publish::edit(&self.client, async |drains, now| {
            let drained = drains.iter().filter_map(|drain| drain.node.clone()).filter(|name| is_node_name(name));
            let names: BTreeSet<_> = self.hosts.borrow().keys().cloned().chain(drained).collect();
            let mut hosts = Vec::new();
            for name in names {
                hosts.extend(
                    api.get_opt(&name).await.map_err(objects::explain)?.as_ref().and_then(ControlPlaneHost::of),
                );
            }
            cordons::reconcile(drains, &hosts, now);
            Ok(())
        })
        .await?;
        self.watch_error.borrow().as_ref().map_or(Ok(()), |why| Err(anyhow!("cannot watch the Nodes: {why}")))
    }

    /// Watches the control-plane Nodes, from the servers' caches. Never returns.
    pub async fn watch(&self) {
        // With a page size, kube leaves out the resourceVersion that sends the list to the cache.
        let config = watcher::Config { page_size: None, ..Default::default() }.labels(CONTROL_PLANE).any_semantic();
        let mut events =
            std::pin::pin!(watcher::watcher(Api::<Node>::all(self.client.clone()), config).default_backoff());
        while let Some(event) = events.next().await {
            self.watch_error.replace(event.as_ref().err().map(ToString::to_string));
            let mut hosts = self.hosts.borrow_mut();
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

/// A person may have edited the drains, and the name goes into a URL.
fn is_node_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
}
