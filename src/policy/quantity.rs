//! What a pod holds of a node's resources, as the kubelet adds it up when it admits another.

use serde_json::Value;

const SUFFIXES: [(&str, f64); 15] = [
    ("Ki", (1u64 << 10) as f64),
    ("Mi", (1u64 << 20) as f64),
    ("Gi", (1u64 << 30) as f64),
    ("Ti", (1u64 << 40) as f64),
    ("Pi", (1u64 << 50) as f64),
    ("Ei", (1u64 << 60) as f64),
    ("n", 1e-9),
    ("u", 1e-6),
    ("m", 1e-3),
    ("k", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
    ("P", 1e15),
    ("E", 1e18),
];

/// Parses a Kubernetes quantity into thousandths, rounded up, so that sums are exact.
pub fn thousandths(quantity: &Value) -> Option<u64> {
    let value = quantity.as_f64().or_else(|| {
        let text = quantity.as_str()?.trim();
        let scaled = SUFFIXES.iter().find_map(|(suffix, factor)| Some((text.strip_suffix(suffix)?, *factor)));
        let (digits, factor) = scaled.unwrap_or((text, 1.0));
        Some(digits.parse::<f64>().ok()? * factor)
    })?;
    // The offset is less than the finest unit, and is there so that a binary fraction's noise is not rounded up.
    Some((value * 1e3 - 1e-7).ceil() as u64)
}

/// How much `pod` holds of one `resource`, such as `cpu`, in thousandths.
pub fn held_by(pod: &Value, resource: &str) -> u64 {
    let items = |list: &'_ Value| list.as_array().cloned().unwrap_or_default();
    // A manifest on disk has not had its limits copied to its requests.
    let requested = |container: &Value| {
        ["requests", "limits"].iter().find_map(|kind| thousandths(&container["resources"][kind][resource]))
    };
    let statuses =
        [items(&pod["status"]["containerStatuses"]), items(&pod["status"]["initContainerStatuses"])].concat();
    // A container that is being shrunk in place still holds what it had.
    let of_container = |container: &Value| {
        let status = statuses.iter().find(|status| status["name"] == container["name"]);
        let allocated = status.and_then(|status| thousandths(&status["allocatedResources"][resource]));
        requested(container).max(allocated).unwrap_or(0)
    };
    let mut sidecars = 0u64;
    let mut at_start = 0;
    for container in items(&pod["spec"]["initContainers"]) {
        let with_sidecars = sidecars.saturating_add(of_container(&container));
        at_start = at_start.max(with_sidecars);
        if container["restartPolicy"] == "Always" {
            sidecars = with_sidecars;
        }
    }
    let running = items(&pod["spec"]["containers"]).iter().map(of_container).fold(sidecars, u64::saturating_add);
    let whole = thousandths(&pod["spec"]["resources"]["requests"][resource]).unwrap_or(0);
    running.max(at_start).max(whole).saturating_add(thousandths(&pod["spec"]["overhead"][resource]).unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_quantity_is_read_in_every_form() {
        for (text, expected) in [
            ("25m", 25),
            ("0.1", 100),
            ("1.975", 1975),
            ("2", 2000),
            ("100u", 1),
            ("1e3", 1_000_000),
            ("1k", 1_000_000),
            ("1.5Gi", 1_610_612_736_000),
            ("-1", 0),
            ("9Ei", u64::MAX),
        ] {
            assert_eq!(thousandths(&text.into()), Some(expected), "{text}");
        }
        assert_eq!(
            [json!(0.5), json!("lots"), json!(null)].map(|quantity| thousandths(&quantity)),
            [Some(500), None, None]
        );
    }

    #[test]
    fn init_containers_sidecars_overhead_and_resizing_all_count() {
        let cpu = |amount: &str| json!({"name": amount, "resources": {"requests": {"cpu": amount}}});
        let mut sidecar = cpu("50m");
        sidecar["restartPolicy"] = "Always".into();
        for (spec, expected) in [
            (json!({"containers": [cpu("100m"), cpu("200m"), {}]}), 300),
            (json!({"containers": [{"resources": {"limits": {"cpu": 1}}}]}), 1000),
            (json!({"containers": [cpu("100m")], "initContainers": [cpu("400m"), sidecar]}), 400),
            (json!({"containers": [cpu("100m")], "initContainers": [sidecar, cpu("400m")]}), 450),
            (json!({"containers": [cpu("100m")], "initContainers": [sidecar], "overhead": {"cpu": "5m"}}), 155),
            (json!({"containers": [cpu("100m")], "resources": {"requests": {"cpu": "1"}}}), 1000),
            (json!({"containers": [cpu("10m")]}), 700),
        ] {
            let status = json!({"containerStatuses": [{"name": "10m", "allocatedResources": {"cpu": "700m"}}]});
            assert_eq!(held_by(&json!({"spec": spec, "status": status}), "cpu"), expected, "{spec}");
        }
    }
}
