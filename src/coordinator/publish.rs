//! Editing the cluster's list of drains, for an operator and for the coordinator.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use kube::Client;

use crate::k8s::objects;
use crate::policy::drain::{CONFIG_MAP, Drain, Drains, KEY, NAMESPACE};
use crate::policy::listing::UnknownVersion;

const OPERATOR: &str = "operator";

/// Drains `address` on every node for `lasts`, in place of any earlier drain of it by an operator.
pub async fn drain(client: &Client, address: &str, lasts: Duration) -> anyhow::Result<Drain> {
    edit(client, async |drains, now| {
        let until = now.checked_add(lasts).context("that drain is too long")?;
        drains.retain(|drain| !is_operators(drain, address));
        let drain = Drain { address: address.into(), source: OPERATOR.into(), node: None, since: now, until };
        drains.push(drain.clone());
        Ok(drain)
    })
    .await
}

/// Lifts an operator's drain of `address`, and says what happened.
pub async fn undrain(client: &Client, address: &str) -> anyhow::Result<String> {
    edit(client, async |drains, _| Ok(lift(drains, address))).await
}

/// Applies `change` to the unexpired drains, given the API server's time. After a lost race it is applied again.
pub(super) async fn edit<T>(
    client: &Client,
    change: impl AsyncFn(&mut Vec<Drain>, Timestamp) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    objects::edit_key(client, KEY, objects::MAIN, async |text, now| {
        let before = parse(text)?;
        let mut after = before.clone();
        after.drains.retain(|drain| drain.until > now);
        let result = change(&mut after.drains, now).await?;
        Ok(((after != before).then(|| after.to_json()), result))
    })
    .await
}

fn parse(text: &str) -> anyhow::Result<Drains> {
    Drains::parse(text).map_err(|error| {
        if error.is::<UnknownVersion>() {
            return error.context(format!("will not overwrite {KEY} in the ConfigMap {NAMESPACE}/{CONFIG_MAP}"));
        }
        error.context(format!(
            "{KEY} is damaged; mend it, or start afresh with `kubectl -n {NAMESPACE} delete configmap {CONFIG_MAP}`"
        ))
    })
}

fn lift(drains: &mut Vec<Drain>, address: &str) -> String {
    let lifted = drains.extract_if(.., |drain| is_operators(drain, address)).count() > 0;
    let ip = address.parse::<SocketAddr>().map(|socket| socket.ip()).or_else(|_| address.parse::<IpAddr>()).ok();
    let other = drains.iter().find(|drain| ip.is_some() && drain.address.parse().ok() == ip);
    match other {
        Some(Drain { node: Some(node), .. }) => {
            format!("{address} stays drained while its Node is cordoned; `kubectl uncordon {node}` lifts that.")
        }
        Some(other) => format!("{address} stays drained, as every port of {} is.", other.address),
        None if lifted => format!("{address} is no longer drained for the cluster."),
        None => format!("{address} was not drained for the cluster."),
    }
}

fn is_operators(drain: &Drain, address: &str) -> bool {
    let same_socket = address.parse::<SocketAddr>().is_ok_and(|socket| drain.address.parse() == Ok(socket));
    drain.source == OPERATOR && (same_socket || drain.address.eq_ignore_ascii_case(address))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(address: &str, node: Option<&str>) -> Drain {
        let source = if node.is_some() { "coordinator" } else { OPERATOR }.into();
        Drain {
            address: address.into(),
            source,
            node: node.map(Into::into),
            since: Timestamp::MIN,
            until: Timestamp::MAX,
        }
    }

    #[test]
    fn undrain_lifts_one_address_however_it_is_spelled() {
        let mut drains = vec![entry("[fd00:0::1]:6443", None), entry("API.example:6443", None), entry("a:1", None)];
        assert!(lift(&mut drains, "[fd00::1]:6443").contains("no longer"));
        assert!(lift(&mut drains, "api.example:6443").contains("no longer"));
        assert!(lift(&mut drains, "a:2").contains("was not drained"));
        assert_eq!(drains, [entry("a:1", None)]);
    }

    #[test]
    fn undrain_leaves_a_cordons_drain_and_says_how_to_lift_it() {
        let mut drains = vec![entry("192.0.2.1:6443", None), entry("192.0.2.1", Some("cp-1"))];
        assert!(lift(&mut drains, "192.0.2.1:6443").contains("kubectl uncordon cp-1"));
        assert_eq!(drains, [entry("192.0.2.1", Some("cp-1"))]);
    }

    #[test]
    fn a_document_that_is_not_understood_is_not_overwritten() {
        assert!(parse("{").unwrap_err().to_string().contains("delete configmap"));
        assert!(format!("{:#}", parse(r#"{"version":2}"#).unwrap_err()).contains("newer"));
        assert_eq!(parse("\u{feff}{\"version\":1,\r\n\"note\":0}\r\n").unwrap(), Drains::default());
        assert_eq!(parse("\n").unwrap(), Drains::default());
    }
}
