//! The sidecar's requests and limits, which must leave the pod admissible and in its QoS class.

use serde_json::{Value, json};

use super::json::{containers, each};
use super::obstacle::Obstacle;
use crate::policy::quantity::{held_by, thousandths};

/// Amounts are in thousandths.
const MIB: u64 = 1000 << 20;

struct Appetite {
    resource: &'static str,
    request: u64,
    limit: u64,
    /// It cannot work under a lower limit.
    least_limit: u64,
}

const APPETITES: [Appetite; 3] = [
    Appetite { resource: "cpu", request: 25, limit: 100, least_limit: 50 },
    Appetite { resource: "memory", request: 32 * MIB, limit: 128 * MIB, least_limit: 96 * MIB },
    // The journal and the log.
    Appetite { resource: "ephemeral-storage", request: 80 * MIB, limit: 80 * MIB, least_limit: 80 * MIB },
];

/// A namespace's LimitRanges and ResourceQuotas, each as the API's list.
#[derive(Default)]
pub struct NamespaceRules {
    pub limit_ranges: Value,
    pub quotas: Value,
}

/// A quota can demand only what every container has, so the sidecar states what they all state.
pub fn choose(pod: &Value, rules: &NamespaceRules) -> Result<Value, Obstacle> {
    let mut chosen = json!({});
    let is_guaranteed = is_guaranteed(pod);
    for appetite in &APPETITES {
        let resource = appetite.resource;
        // It shares what the pod as a whole has.
        if resource != "ephemeral-storage" && pod["spec"]["resources"].as_object().is_some_and(|all| !all.is_empty()) {
            continue;
        }
        let has_limit = match resource {
            // Any such limit makes one for the whole pod, which the journal must not use up.
            "ephemeral-storage" => containers(pod).any(|it| stated(it, "limits", resource).is_some()),
            _ => containers(pod).all(|it| stated(it, "limits", resource).is_some()),
        };
        // A request of zero meets a quota's demand, and leaves a pod BestEffort.
        let has_request = containers(pod).any(|it| request_of(it, resource) > Some(0));
        if has_limit || has_request {
            let (request, limit) = fit(appetite, has_limit, is_guaranteed, rules)?;
            for (kind, amount) in [("requests", Some(request)), ("limits", limit)] {
                let Some(amount) = amount else { continue };
                check_room(pod, kind, resource, amount, rules)?;
                chosen[kind][resource] = quantity(resource, amount).into();
            }
        } else if containers(pod).all(|it| request_of(it, resource).is_some()) {
            chosen["requests"][resource] = "0".into();
        }
    }
    Ok(chosen)
}

fn stated(container: &Value, kind: &str, resource: &str) -> Option<u64> {
    thousandths(&container["resources"][kind][resource])
}

fn request_of(container: &Value, resource: &str) -> Option<u64> {
    stated(container, "requests", resource).or(stated(container, "limits", resource))
}

fn is_guaranteed(pod: &Value) -> bool {
    let is_fixed = |container, resource| {
        stated(container, "limits", resource).is_some_and(|limit| request_of(container, resource) == Some(limit))
    };
    containers(pod).all(|container| is_fixed(container, "cpu") && is_fixed(container, "memory"))
}

/// The request and the limit, within what the LimitRanges allow one container.
fn fit(
    appetite: &Appetite,
    has_limit: bool,
    is_guaranteed: bool,
    rules: &NamespaceRules,
) -> Result<(u64, Option<u64>), Obstacle> {
    let bounds = |key| ranges(rules, "Container").filter_map(move |range| thousandths(&range[key][appetite.resource]));
    let (least, most) = (bounds("min").max().unwrap_or(0), bounds("max").min().unwrap_or(u64::MAX));
    let request = appetite.request.max(least);
    if !has_limit {
        return Ok((request, None));
    }
    if most < appetite.least_limit {
        return Err(Obstacle::NoRoom("namespace's LimitRange".into(), appetite.resource.into()));
    }
    let limit = appetite.limit.max(least).min(most);
    // A request that equals the limit meets any bound on their ratio, for the container and for the pod.
    let all_ranges = ranges(rules, "Container").chain(ranges(rules, "Pod"));
    let has_ratio = { all_ranges }.any(|range| !range["maxLimitRequestRatio"][appetite.resource].is_null());
    Ok((if is_guaranteed || has_ratio { limit } else { request.min(limit) }, Some(limit)))
}

/// A pod that does not fit even alone is no matter for the sidecar: the rule has another scope, or refuses it anyway.
fn check_room(pod: &Value, kind: &str, resource: &str, amount: u64, rules: &NamespaceRules) -> Result<(), Obstacle> {
    let alone = if kind == "requests" { held_by(pod, resource) } else { held_by(&without_requests(pod), resource) };
    let is_too_tight = |room: u64| (alone..alone.saturating_add(amount)).contains(&room);
    let no_room = |rule: String| Err(Obstacle::NoRoom(rule, format!("{} of {resource}", quantity(resource, amount))));
    if ranges(rules, "Pod").filter_map(|range| thousandths(&range["max"][resource])).any(is_too_tight) {
        return no_room("namespace's LimitRange".into());
    }
    let qualified = format!("{kind}.{resource}");
    for quota in each(&rules.quotas["items"]) {
        let names = [qualified.as_str()].into_iter().chain((kind == "requests").then_some(resource));
        let used = |name: &str| thousandths(&quota["status"]["used"][name]).unwrap_or(0);
        let mut rooms = names.filter_map(|name| thousandths(&quota["status"]["hard"][name])?.checked_sub(used(name)));
        if rooms.any(is_too_tight) {
            return no_room(format!("ResourceQuota {}", quota["metadata"]["name"].as_str().unwrap_or_default()));
        }
    }
    Ok(())
}

/// [`held_by`] adds up the limits of such a pod.
fn without_requests(pod: &Value) -> Value {
    let strip = |list: &str| {
        let limits = |it: &Value| json!({"restartPolicy": it["restartPolicy"], "resources": {"limits": it["resources"]["limits"]}});
        each(&pod["spec"][list]).map(limits).collect::<Vec<_>>()
    };
    let overhead = &pod["spec"]["overhead"];
    json!({"spec": {"initContainers": strip("initContainers"), "containers": strip("containers"), "overhead": overhead}})
}

fn ranges<'a>(rules: &'a NamespaceRules, kind: &'a str) -> impl Iterator<Item = &'a Value> {
    let all = each(&rules.limit_ranges["items"]).flat_map(|object| each(&object["spec"]["limits"]));
    all.filter(move |range| range["type"] == kind)
}

fn quantity(resource: &str, amount: u64) -> String {
    match resource {
        "cpu" => format!("{amount}m"),
        _ if amount.is_multiple_of(MIB) => format!("{}Mi", amount / MIB),
        _ => amount.div_ceil(1000).to_string(),
    }
}
