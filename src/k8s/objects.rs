//! Reading and writing the few named objects that the coordinator keeps.
//!
//! Writes are server-side applies: RBAC can limit those to one name even when they create, which it cannot do for
//! a POST.

use std::fmt::Debug;

use anyhow::{Context, bail};
use http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, Resource};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::client::{ApiClient, ApiError, success_body};
use crate::policy::drain::{CONFIG_MAP, NAMESPACE};
use crate::policy::reply;

// Field managers. An apply removes whatever its manager wrote before and now leaves out, so writers that share an
// object have one each.
pub const MAIN: &str = "leasegate";
pub const LOOKOUT: &str = "leasegate-lookout";
pub const LOOKOUT_REPORT: &str = "leasegate-lookout-report";
const CREATOR: &str = "leasegate-create";
/// Each lost race is another writer's success, so this many can race and all succeed.
const MAX_ATTEMPTS: usize = 20;

/// Whether text from outside can stand as an object's name in a URL, a selector or a shell command.
pub fn is_name(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
}

pub trait NamedObject: Resource<DynamicType = ()> + Clone + Debug + Default + Serialize + DeserializeOwned {}
impl<K: Resource<DynamicType = ()> + Clone + Debug + Default + Serialize + DeserializeOwned> NamedObject for K {}

/// The object, if it exists, and the API server's time, which is the clock that all readers and writers share.
pub async fn read<K: NamedObject>(api: &Api<K>, name: &str) -> anyhow::Result<(Option<K>, Timestamp)> {
    let failed = || format!("cannot read the {} {name}", K::kind(&()));
    let client = ApiClient::from(api.clone().into_client());
    let response = client.get(&format!("{}/{name}", api.resource_url())).await.with_context(failed)?;
    let now = server_time(Timestamp::now(), reply::date(response.headers()));
    if response.status() == StatusCode::NOT_FOUND {
        return Ok((None, now));
    }
    let body = success_body(response).with_context(failed)?;
    Ok((Some(serde_json::from_slice(&body).with_context(failed)?), now))
}

/// Replaces one key of the drains ConfigMap with what `change` makes of it, given the API server's time. After a lost
/// race `change` is applied again. Each write is sent to every node, so `change` must return `None` for the text
/// when it has changed nothing.
pub async fn edit_key<T>(
    client: &Client,
    key: &str,
    manager: &str,
    change: impl AsyncFn(&str, Timestamp) -> anyhow::Result<(Option<String>, T)>,
) -> anyhow::Result<T> {
    let api = Api::<ConfigMap>::namespaced(client.clone(), NAMESPACE);
    for _ in 0..MAX_ATTEMPTS {
        let (old, now) = read(&api, CONFIG_MAP).await?;
        let text = old.as_ref().and_then(|map| map.data.as_ref()?.get(key)).map_or("", String::as_str);
        let (changed, result) = change(text, now).await?;
        let Some(changed) = changed else { return Ok(result) };
        let new = ConfigMap { data: Some([(key.to_owned(), changed)].into()), ..ConfigMap::default() };
        if swap_as(&api, CONFIG_MAP, manager, old.as_ref(), new).await? {
            return Ok(result);
        }
    }
    bail!("the ConfigMap {NAMESPACE}/{CONFIG_MAP} keeps changing; try again")
}

/// Writes `object` over `old`, and says whether it did: `false` means that the caller must read again.
pub async fn swap<K: NamedObject>(api: &Api<K>, name: &str, old: Option<&K>, object: K) -> anyhow::Result<bool> {
    swap_as(api, name, MAIN, old, object).await
}

async fn swap_as<K: NamedObject>(
    api: &Api<K>,
    name: &str,
    manager: &str,
    old: Option<&K>,
    mut object: K,
) -> anyhow::Result<bool> {
    let Some(old) = old else {
        // An apply cannot demand that the object be absent, so all that racing writers may create is an empty one.
        apply(api, name, CREATOR, K::default()).await?;
        return Ok(false);
    };
    object.meta_mut().resource_version.clone_from(&old.meta().resource_version);
    Ok(apply(api, name, manager, object).await?.is_some())
}

/// Returns the object as it was stored, or `None` after a conflict.
pub async fn apply<K: NamedObject>(
    api: &Api<K>,
    name: &str,
    manager: &str,
    mut object: K,
) -> anyhow::Result<Option<K>> {
    object.meta_mut().name = Some(name.into());
    match api.patch(name, &PatchParams::apply(manager).force(), &Patch::Apply(object)).await {
        Ok(stored) => Ok(Some(stored)),
        Err(kube::Error::Api(status)) if status.code == StatusCode::CONFLICT => Ok(None),
        Err(error) => Err(explain(error).context(format!("cannot write the {} {name}", K::kind(&())))),
    }
}

/// Words the failure of one of kube's typed calls by the API server's own sentence, without kube's dump of the whole
/// `Status`.
pub fn explain(error: kube::Error) -> anyhow::Error {
    let kube::Error::Api(refusal) = error else { return ApiError::unwrapped(error.into()).into() };
    let status = StatusCode::from_u16(refusal.code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let message = if refusal.message.is_empty() { "the server gives no reason".into() } else { refusal.message };
    ApiError::Refused { status, message, retry_after: None }.into()
}

/// Whether the cause is a 403, which a grant of rights would mend.
pub fn is_forbidden(error: &anyhow::Error) -> bool {
    error.downcast_ref().and_then(ApiError::status) == Some(StatusCode::FORBIDDEN)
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
