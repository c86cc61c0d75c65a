//! Follows the stored cordons, so that the drains end up right whatever the webhook missed.

use std::collections::BTreeSet;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use tokio::sync::Notify;

use super::cordons::{self, ControlPlaneHost};
use super::publish;
use crate::k8s::objects;
use crate::policy::drain::CONTROL_PLANE;

/// Makes the drains agree with the cordons. It lists afresh: acting on a stale watch would undo the webhook's work.
pub async fn reconcile(client: &Client) -> anyhow::Result<()> {
    let api = Api::<Node>::all(client.clone());
    publish::edit(client, async |drains, now| {
        let nodes = api.list(&ListParams::default().labels(CONTROL_PLANE)).await.map_err(objects::explain)?;
        cordons::reconcile(drains, &nodes.iter().filter_map(ControlPlaneHost::of).collect::<Vec<_>>(), now);
        Ok(())
    })
    .await
}

/// Wakes `changed` whenever the set of cordoned control-plane Nodes may have changed. Never returns.
pub async fn watch_cordons(client: &Client, changed: &Notify) {
    let config = watcher::Config::default().labels(CONTROL_PLANE);
    let mut events = std::pin::pin!(watcher::watcher(Api::<Node>::all(client.clone()), config).default_backoff());
    let mut cordoned = BTreeSet::new();
    while let Some(event) = events.next().await {
        let differs = match event {
            Ok(Event::Apply(node) | Event::InitApply(node))
                if ControlPlaneHost::of(&node).is_some_and(|host| host.cordoned) =>
            {
                cordoned.insert(node.name_any())
            }
            Ok(Event::Apply(node) | Event::InitApply(node) | Event::Delete(node)) => cordoned.remove(&node.name_any()),
            Ok(Event::Init) => {
                cordoned.clear();
                false
            }
            Ok(Event::InitDone) => true,
            // The periodic round fails in the same way, and reports it.
            Err(_) => false,
        };
        if differs {
            changed.notify_one();
        }
    }
    std::future::pending().await
}
