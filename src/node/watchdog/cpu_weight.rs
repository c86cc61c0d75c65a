//! Gives the proxy's pod the CPU weight that a unit would have.
//!
//! A pod's weight follows from its request, and a larger request would take room from workloads. The proxy needs little
//! CPU, but needs it at once, also while other pods use all that they have asked for.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::machine::ObservedProxy;
use super::state::WatchdogState;
use crate::base::disk::offload;

/// systemd puts the weight back whenever it reloads.
const INTERVAL: Duration = Duration::from_secs(2);

pub async fn keep_raised(shared: Arc<WatchdogState>) {
    loop {
        let proxy = shared.probes.lock().proxy.clone();
        if let ObservedProxy::Running(proxy) = proxy {
            offload(move || raise(proxy.pid)).await;
        }
        sleep(INTERVAL).await;
    }
}

fn raise(pid: i32) -> Option<()> {
    let (file, wanted) = setting(&std::fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?)?;
    let weight: u32 = std::fs::read_to_string(&file).ok()?.trim().parse().ok()?;
    (weight < wanted).then(|| std::fs::write(file, wanted.to_string()).ok())?
}

/// The file that holds the weight of a process's pod, and the kernel's default for it. `None` if it is in no pod.
fn setting(cgroups: &str) -> Option<(PathBuf, u32)> {
    let group = |controller: &str| {
        let mut lines = cgroups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        lines.find(|(controllers, _)| controllers.split(',').any(|it| it == controller)).map(|(_, path)| path)
    };
    let (path, mount, file, weight) = match group("cpu") {
        Some(path) => (path, "/sys/fs/cgroup/cpu", "cpu.shares", 1024),
        None => (group("")?, "/sys/fs/cgroup", "cpu.weight", 100),
    };
    let pod = Path::new(path.strip_prefix('/')?).parent()?;
    let name = pod.file_name()?.to_str()?;
    let is_pod = path.contains("kubepods") && (name.starts_with("pod") || name.contains("-pod"));
    is_pod.then(|| (Path::new(mount).join(pod).join(file), weight))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pods_own_group_is_changed() {
        let slice = "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1a.slice";
        for (cgroups, expected) in [
            (format!("0::/{slice}/cri-containerd-2b.scope\n"), Some((format!("{slice}/cpu.weight"), 100))),
            (
                "5:cpuset:/\n4:cpu,cpuacct:/kubepods/burstable/pod1a/2b\n0::/\n".into(),
                Some(("cpu/kubepods/burstable/pod1a/cpu.shares".into(), 1024)),
            ),
            (format!("0::/{slice}\n"), None),
            ("0::/system.slice/leasegate.service\n".into(), None),
            ("0::/\n".into(), None),
        ] {
            let expected = expected.map(|(file, weight)| (Path::new("/sys/fs/cgroup").join(file), weight));
            assert_eq!(setting(&cgroups), expected, "{cgroups}");
        }
    }
}
