//! The shipped alerts and dashboard, and the metrics that they name.

use std::collections::BTreeSet;

use crate::*;

const SHIPPED: [(&str, &str); 4] = [
    ("alerts.yaml", include_str!("../../deploy/monitoring/alerts.yaml")),
    ("alerts.test.yaml", include_str!("../../deploy/monitoring/alerts.test.yaml")),
    ("dashboard.json", include_str!("../../deploy/monitoring/dashboard.json")),
    ("metrics.md", include_str!("../../docs/metrics.md")),
];

fn metric_names(text: &str) -> BTreeSet<&str> {
    // Those have a test of their own.
    let is_the_coordinators = |word: &str| word.starts_with("leasegate_coordinator_");
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("leasegate_") && !word.ends_with('_') && !is_the_coordinators(word)).collect()
}

#[tokio::test]
async fn rules_panels_and_the_manual_name_only_real_metrics_and_the_manual_names_them_all() {
    let mut rig = Rig::new(2, &[]).await;
    rig.serve_metrics();
    rig.start_and_settle().await.renew("kube-node-lease", "worker-1", &mut String::new()).await.unwrap();
    let scraped = rig.scrape("GET", "/metrics").await;

    let served = metric_names(&scraped);
    for (file, text) in SHIPPED {
        let named = metric_names(text);
        assert!(named.len() > 5, "{file}");
        assert_eq!(named.difference(&served).collect::<Vec<_>>(), [""; 0].each_ref(), "{file} names unknown metrics");
    }
    let families = scraped.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    let documented = metric_names(SHIPPED[3].1);
    assert_eq!(families.filter(|name| !documented.contains(name)).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn every_alert_is_tested_and_fires_once_for_a_cluster_and_only_one_pages() {
    let document: Value = serde_saphyr::from_str(SHIPPED[0].1).unwrap();
    let rules = document["groups"][0]["rules"].as_array().unwrap();
    for rule in rules {
        let name = rule["alert"].as_str().unwrap();
        let expression = rule["expr"].as_str().unwrap();
        let outermost = expression.split_once(" by (").unwrap().1.split(')').next().unwrap();
        assert!(["cluster", "cluster, le", "cluster, server", "cluster, what"].contains(&outermost), "{name}");
        assert!(SHIPPED[1].1.contains(&format!("- alertname: {name}\n")), "{name} is never seen to fire");
        assert_eq!(rule["annotations"]["runbook_url"], format!("docs/runbook.md#{}", name.to_lowercase()));
        assert!(include_str!("../../docs/runbook.md").contains(&format!("\n### {name}\n")), "{name} has no section");
    }
    assert_eq!(rules.iter().filter(|rule| rule["labels"]["severity"] == "critical").count(), 1);
}
