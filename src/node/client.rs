//! The programs that `install` can put behind a proxy, and where each one's files go.
//!
//! No two clients share a file, so each is installed, upgraded and removed alone.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

/// Emptied by a reboot, which ends a client's time on the direct connection.
pub const RUN_DIR: &str = "/run/leasegate";
/// Where the units' binaries go, best first. On some node images /usr is read-only, and on others /opt.
pub const PROGRAM_DIRS: [&str; 3] = ["/opt/leasegate", "/usr/local/libexec/leasegate", "/var/lib/leasegate-programs"];
/// Where the chart links the binary, best first.
pub const COMMAND_LINKS: [&str; 2] = ["/usr/local/bin/leasegate", "/opt/bin/leasegate"];
pub const UNIT_DIR: &str = "/etc/systemd/system";
/// Where systemd looks for units, in order of precedence.
pub const UNIT_PATH: [&str; 7] = [
    "/etc/systemd/system.control",
    UNIT_DIR,
    "/etc/systemd/system.attached",
    "/run/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
];
pub const KUBELET_UNIT: &str = "kubelet.service";
pub const KUBELITE_UNIT: &str = "snap.microk8s.daemon-kubelite.service";
/// A link, which each refresh of the snap points at a new copy.
pub const MICROK8S_DATA: &str = "/var/snap/microk8s/current";
/// The watchdog's exit status when it cannot read its setup, and has sent the client direct.
pub const EXIT_NO_SETUP: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Client {
    Kubelet,
    ControllerManager,
    Scheduler,
}

impl Client {
    /// The name of the proxy's pod, unit and state directory.
    pub fn proxy_name(self) -> String {
        match self {
            Self::Kubelet => "leasegate".into(),
            _ => format!("leasegate-{self}"),
        }
    }

    pub fn default_state_dir(self) -> PathBuf {
        format!("/var/lib/{}", self.proxy_name()).into()
    }

    /// The proxy's address, and that of its metrics.
    pub fn default_addresses(self) -> (SocketAddr, SocketAddr) {
        let port = match self {
            Self::Kubelet => 7443,
            Self::ControllerManager => 7445,
            Self::Scheduler => 7447,
        };
        ((Ipv4Addr::LOCALHOST, port).into(), (Ipv4Addr::LOCALHOST, port + 1).into())
    }

    pub fn setup_file(self) -> PathBuf {
        format!("/etc/leasegate/{self}.json").into()
    }

    /// `dir` is one of [`PROGRAM_DIRS`].
    pub fn binary_in(self, dir: &Path) -> PathBuf {
        dir.join(format!("{self}/leasegate"))
    }

    pub fn manifest_name(self) -> String {
        format!("{}.yaml", self.proxy_name())
    }

    pub fn proxy_unit(self) -> String {
        format!("{}.service", self.proxy_name())
    }

    pub fn watchdog_unit(self) -> String {
        format!("{}-watchdog.service", self.proxy_name())
    }

    /// Exists while a client that a unit starts was last started on the proxy.
    pub fn environment_file(self) -> PathBuf {
        format!("{RUN_DIR}/{self}.env").into()
    }

    /// Exists once the client has been sent direct, and holds the reason.
    pub fn fallback_file(self) -> PathBuf {
        format!("{RUN_DIR}/{self}.fallback").into()
    }

    /// Exists while the running kubelet trusts other certificates than its kubeconfig on disk does.
    pub fn stale_file(self) -> PathBuf {
        format!("{RUN_DIR}/{self}.stale").into()
    }

    /// Holds the watchdog's control socket.
    pub fn watchdog_dir(self) -> PathBuf {
        format!("{RUN_DIR}/{self}").into()
    }

    /// Exists once the proxy has answered in this boot.
    pub fn seen_file(self) -> PathBuf {
        format!("{RUN_DIR}/{self}.seen").into()
    }
}

impl std::fmt::Display for Client {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Kubelet => "kubelet",
            Self::ControllerManager => "controller-manager",
            Self::Scheduler => "scheduler",
        })
    }
}

pub fn unit_file(name: &str) -> PathBuf {
    PathBuf::from(UNIT_DIR).join(name)
}
