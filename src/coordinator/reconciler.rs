//! Follows the stored cordons, so that the drains end up right whatever the webhook missed.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::anyhow;
use futures_util::StreamExt;
use futures_util::future::join_all;
use k8s_openapi::api::core::v1::Node;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use tokio::sync::Notify;

use super::cordons::{self, ControlPlaneHost};
use super::publish;
use crate::k8s::objects;
use crate::policy::drain::CONTROL_PLANE_LABELS;

pub struct Reconciler {
    client: Client,
    /// One for each label, since a selector cannot ask for either.
    watches: [RefCell<NodeWatch>; 2],
    /// Notified whenever the set of cordoned control-plane Nodes may have changed.
    pub changed: Notify,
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
        Self { client, watches: Default::default(), changed: Notify::new() }
    }

    /// Makes the drains agree with the cordons. The watch only says which Nodes to read: acting on a stale one would
    /// undo the webhook's work, and a list would make etcd send every Node of the cluster, whatever its selector.
    pub async fn reconcile(&self) -> anyhow::Result<()> {
        let api = Api::<Node>::all(self.client.clone());
        publish::edit(&self.client, async |drains, now| {
            let drained = drains.iter().filter_map(|drain| drain.node.clone()).filter(|name| is_node_name(name));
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
            Ok(())
        })
        .await?;
        let error = self.watches.iter().find_map(|watch| watch.borrow().error.clone());
        error.map_or(Ok(()), |why| Err(anyhow!("cannot watch the Nodes: {why}")))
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

/// A person may have edited the drains, and the name goes into a URL.
fn is_node_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
}
