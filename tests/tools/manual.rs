//! The version, shell completions and manual pages.

use crate::*;

#[tokio::test]
async fn the_version_the_status_and_the_metric_name_the_build() {
    let mut rig = Rig::new(1, &[]).await;
    rig.serve_metrics();
    rig.start_and_settle().await;
    let version = leasegate(&["--version"]).await.stdout;
    let status = rig.ask(&["status"]).await.stdout;
    let command = leasegate(&["version", "-o", "json"]).await.stdout;
    for text in [version, command, status, rig.scrape("GET", "/metrics").await] {
        assert!(text.contains(env!("LEASEGATE_BUILD")), "{text}");
    }
}

#[tokio::test]
async fn completions_and_manual_pages_cover_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = leasegate(&["completions", shell]).await.stdout;
        assert!(script.contains("compare") && script.contains("state-dir"), "{shell}");
    }
    assert!(leasegate(&["man"]).await.stdout.contains(".TH leasegate 1"));

    let dir = tempfile::tempdir().unwrap();
    assert!(leasegate(&["man", "--output", dir.path().join("man1").to_str().unwrap()]).await.success);
    let help = leasegate(&["--help"]).await.stdout;
    let commands = help.split("Commands:\n").nth(1).unwrap().lines().take_while(|line| !line.is_empty());
    for line in commands.filter(|line| !line.starts_with("   ") && !line.starts_with("  help")) {
        let command = line.split_whitespace().next().unwrap();
        assert!(dir.path().join(format!("man1/leasegate-{command}.1")).exists(), "{line}");
    }
    assert!(fs::read_to_string(dir.path().join("man1/leasegate-compare.1")).unwrap().contains(r"\-\-gate"));
}
