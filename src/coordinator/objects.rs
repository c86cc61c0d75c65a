//! Reading and writing the few named objects that the coordinator keeps.
//!
//! Writes are server-side applies: RBAC can limit those to one name even when they create, which it cannot do for
//! a POST.

use std::fmt::Debug;

use anyhow::{Context, bail};
use http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use kube::api::{Patch, PatchParams};
use kube::core::Status;
use kube::{Api, Resource};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::policy::reply;

pub trait Object: Resource<DynamicType = ()> + Clone + Debug + Default + Serialize + DeserializeOwned {}
impl<K: Resource<DynamicType = ()> + Clone + Debug + Default + Serialize + DeserializeOwned> Object for K {}

/// The object, if it exists, and the API server's time, which is the clock that all readers and writers share.
pub async fn read<K: Object>(api: &Api<K>, name: &str) -> anyhow::Result<(Option<K>, Timestamp)> {
    let failed = || format!("cannot read the {} {name}", K::kind(&()));
    let request = http::Request::get(format!("{}/{name}", api.resource_url())).body(kube::client::Body::empty())?;
    let (head, body) = api.clone().into_client().send(request).await.with_context(failed)?.into_parts();
    let body = body.collect_bytes().await.with_context(failed)?;
    let now = server_time(Timestamp::now(), reply::date(&head.headers));
    match head.status {
        StatusCode::OK => Ok((Some(serde_json::from_slice(&body).with_context(failed)?), now)),
        StatusCode::NOT_FOUND => Ok((None, now)),
        code => {
            let status = serde_json::from_slice::<Status>(&body);
            bail!("{}: {}", failed(), status.map_or(code.to_string(), |status| status.message))
        }
    }
}

/// Writes `object` over `old`, and says whether it did: `false` means that the caller must read again.
pub async fn swap<K: Object>(api: &Api<K>, name: &str, old: Option<&K>, mut object: K) -> anyhow::Result<bool> {
    let Some(old) = old else {
        // An apply cannot demand that the object be absent, so all that racing writers may create is an empty one.
        // It has its own manager, since a manager's apply removes whatever that manager wrote before.
        apply(api, name, "leasegate-create", K::default()).await?;
        return Ok(false);
    };
    object.meta_mut().resource_version.clone_from(&old.meta().resource_version);
    apply(api, name, "leasegate", object).await
}

async fn apply<K: Object>(api: &Api<K>, name: &str, manager: &str, mut object: K) -> anyhow::Result<bool> {
    object.meta_mut().name = Some(name.into());
    match api.patch(name, &PatchParams::apply(manager).force(), &Patch::Apply(object)).await {
        Ok(_) => Ok(true),
        Err(kube::Error::Api(status)) if status.code == StatusCode::CONFLICT => Ok(false),
        Err(error) => Err(explain(error).context(format!("cannot write the {} {name}", K::kind(&())))),
    }
}

/// The API server's own sentence, without kube's dump of the whole `Status`.
pub fn explain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow::anyhow!(status.message),
        other => other.into(),
    }
}

/// `Date` has whole seconds. The local clock supplies the rest, as far as the two agree.
fn server_time(local: Timestamp, date: Option<Timestamp>) -> Timestamp {
    let Some(date) = date else { return local };
    local.clamp(date, date.checked_add(SignedDuration::from_secs(1)).unwrap_or(date))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_local_clock_yields_to_the_servers() {
        let at = |ms| Timestamp::from_millisecond(ms).unwrap();
        let date = Some(at(5_000_000));
        assert_eq!(server_time(at(5_000_400), date), at(5_000_400));
        assert_eq!(server_time(at(1_000), date), at(5_000_000));
        assert_eq!(server_time(at(9_000_000), date), at(5_001_000));
        assert_eq!(server_time(at(7), None), at(7));
    }
}
