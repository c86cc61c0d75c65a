//! The programs of one Kubernetes version.

use std::process::Command;
use std::time::Duration;

use super::wait::secs;

#[derive(Clone)]
pub struct Release {
    dir: String,
}

impl Release {
    /// The one whose programs come first on the search path.
    pub fn under_test() -> Release {
        Release::named_by("LAB_TOOLS")
    }

    /// The one in the directory that an environment variable names.
    pub fn named_by(variable: &str) -> Release {
        let dir = std::env::var(variable);
        Release { dir: dir.unwrap_or_else(|_| panic!("{variable} is not set: start this with tests/real/run")) }
    }

    pub fn program(&self, name: &str) -> String {
        format!("{}/{name}", self.dir)
    }

    /// How long the node controller lets a Lease go without renewal, by default.
    pub fn node_grace(&self) -> Duration {
        if self.minor() < 32 { secs(40) } else { secs(50) }
    }

    /// Whether it can turn on what 1.35 does by default.
    pub fn has_gates_of_1_35(&self) -> bool {
        self.minor() >= 34
    }

    /// The `featureGates` of a kubelet's config.
    pub fn kubelet_gates(&self) -> String {
        let newer = "WatchListClient: true, KubeletEnsureSecretPulledImages: true, ";
        // With it on, a 1.34 kubelet can crash as it starts: the DRA manager reads the node's capacity while it is written.
        format!("{{{}DynamicResourceAllocation: false}}", if self.has_gates_of_1_35() { newer } else { "" })
    }

    /// 34 for Kubernetes 1.34.
    pub fn minor(&self) -> u32 {
        let output = Command::new(self.program("kube-apiserver")).arg("--version").output().unwrap();
        let version = String::from_utf8_lossy(&output.stdout);
        let minor = version.split('.').nth(1).and_then(|minor| minor.parse().ok());
        minor.unwrap_or_else(|| panic!("kube-apiserver in {} gives its version as {version:?}", self.dir))
    }
}
