//! A Debian machine with a real systemd, under software emulation, whose only link is the lab's bridge.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::sync::Mutex;

use serde_json::Value;

use crate::lab::{BUSYBOX, Host, LOAD_BUSYBOX, Lab, Process, Registry, Release, binary, secs, wait_until, words};
use crate::node::machine::BREAK_BINARY;

/// The host name that `build-disk` gives it.
pub const NAME: &str = "vm";
/// The lab's own, in place of the disk's.
const RUNTIME: &str = "containerd containerd-shim-runc-v2 ctr";
const SHELL: &str = "10.77.3.1:2222";

pub struct Guest {
    host: Host,
    /// Holds its disks, which are too large for the lab's own directory.
    dir: tempfile::TempDir,
    qemu: Mutex<Option<Process>>,
    /// Where a failed test saves the guest's logs.
    journal: std::path::PathBuf,
}

impl Guest {
    /// In /lab it has `leasegate`, a `newer` one, a `bad` one, and the `previous` release.
    pub fn start(lab: &Lab) -> Guest {
        let leasegate = binary();
        let host = lab.host("hypervisor");
        let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let programs = ["kubelet", "kubeadm", "kube-controller-manager", "kube-scheduler"];
        let programs = programs.map(|name| Release::under_test().program(name)).join(" ");
        let built = build_dir();
        let ip = host.ip;
        host.sh(&format!(
            "ip link add bridge type bridge; ip tuntap add tap0 mode tap; ip address flush eth0
             for link in eth0 tap0; do ip link set $link master bridge up; done
             ip address add {ip}/16 dev bridge; ip link set bridge up
             cd {}; mkdir lab; cp {programs} {leasegate} lab; cp {built}/previous-release lab/previous
             for program in {RUNTIME}; do cp $(command -v $program) lab; done
             cp lab/leasegate lab/newer; echo >>lab/newer; {BREAK_BINARY} lab/leasegate >lab/bad; chmod +x lab/bad
             mke2fs -q -t ext4 -d lab programs 1G; rm -r lab
             cp --sparse=always {built}/disk root",
            dir.path().display()
        ));
        let guest = Guest { host, dir, qemu: Mutex::default(), journal: lab.dir().join("logs/vm.journal") };
        guest.boot();
        let (hosts_file, hosts) = Registry::hosts_file();
        guest.sh(&format!(
            "for program in {RUNTIME}; do ln -sf /lab/$program /usr/bin; done
             mkdir -p $(dirname {hosts_file}); echo '{hosts}' >{hosts_file}
             echo '[plugins.\"io.containerd.grpc.v1.cri\".registry]' >>/etc/containerd/config.toml
             echo 'config_path = \"/etc/containerd/certs.d\"' >>/etc/containerd/config.toml
             systemctl restart containerd; set -- {BUSYBOX}\n{LOAD_BUSYBOX}"
        ));
        guest
    }

    pub fn boot(&self) {
        let built = build_dir();
        let dir = self.dir.path().display();
        let line = format!(
            "qemu-system-x86_64 -accel tcg -cpu Westmere -m 2G -nodefaults -display none -serial stdio -no-reboot \
             -kernel {built}/kernel -initrd {built}/initrd -device virtio-rng-pci \
             -drive file={dir}/root,if=virtio,format=raw,cache=unsafe -drive file={dir}/programs,if=virtio,format=raw,readonly=on \
             -netdev tap,id=lab,ifname=tap0,script=no,downscript=no -device virtio-net-pci,netdev=lab,romfile= -append"
        );
        let kernel =
            "root=/dev/vda rw console=ttyS0 quiet mitigations=off net.ifnames=0 systemd.journald.forward_to_console=0";
        let qemu = self.host.spawn("qemu", &[&words(&line)[..], &[kernel]].concat());
        wait_until("the machine to boot", secs(300), || {
            assert!(qemu.is_running(), "{}", qemu.log());
            self.succeeds("test -x /lab/kubelet")
        });
        *self.qemu.lock().unwrap() = Some(qemu);
    }

    /// Shuts down through logind, which lets the kubelet delay that.
    pub fn shut_down(&self) {
        self.try_sh("systemctl poweroff");
        self.qemu.lock().unwrap().take().unwrap().wait(secs(300));
    }

    /// Runs a script that must succeed, and returns all that it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let (succeeded, text) = self.try_sh(script).expect("the machine does not answer");
        assert!(succeeded, "`{script}` failed:\n{text}");
        text
    }

    /// False too if the machine does not answer.
    pub fn succeeds(&self, script: &str) -> bool {
        self.try_sh(script).is_some_and(|(succeeded, _)| succeeded)
    }

    fn try_sh(&self, script: &str) -> Option<(bool, String)> {
        let mut shell = self.host.connect(SHELL.parse::<SocketAddr>().unwrap()).ok()?;
        shell.set_read_timeout(Some(secs(600))).ok()?;
        shell.write_all(format!("(set -e\n{script}\n) </dev/null 2>&1; printf '\\n%s' $?\n").as_bytes()).ok()?;
        shell.shutdown(Shutdown::Write).ok()?;
        let mut bytes = Vec::new();
        shell.read_to_end(&mut bytes).ok()?;
        String::from_utf8_lossy(&bytes).rsplit_once('\n').map(|(text, status)| (status == "0", text.into()))
    }

    #[track_caller]
    pub fn json(&self, command: &str) -> Value {
        let text = self.sh(&format!("{command} 2>/dev/null || true"));
        serde_json::from_str(&text).unwrap_or_else(|_| panic!("`{command}` printed: {text}"))
    }

    #[track_caller]
    pub fn wait_for_state(&self, state: &str) {
        // Polled seldom, because each `status` takes the emulated CPU from the kubelet.
        let wait = "until leasegate status --json --exit-code | grep -q '^  \"state\": \"STATE\"'; do sleep 4; done";
        self.sh(&format!("timeout 400 bash <<'END'\n{}\nEND", wait.replace("STATE", state)));
    }

    /// How often systemd has started the kubelet in this boot.
    pub fn kubelet_starts(&self) -> usize {
        self.sh("journalctl -b _PID=1 -o cat").lines().filter(|line| line.starts_with("Started kubelet")).count()
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = "journalctl -b -n 40 -u 'leasegate*'; journalctl -b -n 15 -u kubelet | cut -c-300
                        leasegate status || tail /var/log/pods/*leasegate*/*/*";
            eprintln!("{}", self.try_sh(logs).unwrap_or_default().1);
            let all = "journalctl -o short-precise; tail -n 200 /var/log/pods/*/*/* /var/lib/leasegate/journal/*";
            _ = std::fs::write(&self.journal, self.try_sh(all).unwrap_or_default().1);
        }
        if let Ok(Some(qemu)) = self.qemu.get_mut() {
            qemu.kill();
        }
    }
}

/// The directory that `tests/real/vm/build` has filled.
pub fn build_dir() -> String {
    std::env::var("LAB_VM").expect("start this with `tests/real/run --vm`")
}
