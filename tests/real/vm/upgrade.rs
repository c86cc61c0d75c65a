//! The upgrade from the previous release, which `tests/real/vm/build` builds.

use super::worker::{RunAs, Worker};
use crate::lab::Lab;

#[test]
#[ignore = "needs the virtual machine"]
fn from_the_previous_release_as_a_pod() {
    upgrade(RunAs::Pod);
}

#[test]
#[ignore = "needs the virtual machine"]
fn from_the_previous_release_as_a_unit() {
    upgrade(RunAs::Unit);
}

/// It must not disturb the kubelet, and must keep the journal, the flags and the remembered servers.
fn upgrade(run_as: RunAs) {
    let lab = Lab::start(1);
    let worker = Worker::join(&lab, run_as);
    let guest = &worker.guest;
    worker.install("previous", &format!("--backend {}", lab.servers()[0].address()));
    let journal = || guest.sh("cat /var/lib/leasegate/journal/client-*");
    let old_journal = journal();

    worker.assert_undisturbed("an upgrade from the previous release", || {
        guest.sh("leasegate install --timeout 3m");
    });
    assert!(journal().starts_with(&old_journal));
    let status = guest.json("leasegate status --json");
    assert!(status["state"] == "protected" && status["build"] == env!("LEASEGATE_BUILD"), "{status:#}");
    let sources = status["backends"][0]["sources"].to_string();
    assert!(sources.contains("configured") && sources.contains("remembered"), "{status:#}");
    worker.assert_units_are_confined();
}
