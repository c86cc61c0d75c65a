//! Hosts as each installer leaves them.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use leasegate::mock::{Authority, KubeconfigBuilder};
use serde_json::{Value, json};

pub const LEASEGATE: &str = env!("CARGO_BIN_EXE_leasegate");
pub const KUBELET_CONF: &str = "/etc/kubernetes/kubelet.conf";
pub const FIRST_PEM: &str = "/var/lib/kubelet/pki/kubelet-client-2026-01-01-00-00-00.pem";
pub const CURRENT_PEM: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
pub const MANIFEST: &str = "/etc/kubernetes/manifests/leasegate.yaml";
pub const DROP_IN: &str = "/etc/systemd/system/kubelet.service.d/zz-leasegate.conf";
pub const SETUP: &str = "/etc/leasegate/kubelet.json";
pub const KUBEADM_DROP_IN: &str = "/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf";

pub struct Root {
    dir: tempfile::TempDir,
    pub ca: Authority,
}

/// Runs `command`, and kills it if it does not end.
pub fn output_of(command: &mut Command) -> std::process::Output {
    use std::process::Stdio;
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let pid = rustix::process::Pid::from_child(&child);
    let (done, ended) = std::sync::mpsc::channel();
    std::thread::spawn(move || done.send(child.wait_with_output().unwrap()));
    ended.recv_timeout(std::time::Duration::from_secs(120)).unwrap_or_else(|_| {
        _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL);
        panic!("{command:?} never ended")
    })
}

/// What a command printed, on both outputs.
pub struct CommandResult {
    pub succeeded: bool,
    pub text: String,
}

impl CommandResult {
    pub fn of(command: &mut Command) -> CommandResult {
        let output = output_of(command);
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        CommandResult { succeeded: output.status.success(), text }
    }

    #[track_caller]
    pub fn succeeds(self, words: &[&str]) -> String {
        self.ends(true, words)
    }

    #[track_caller]
    pub fn fails(self, words: &[&str]) -> String {
        self.ends(false, words)
    }

    #[track_caller]
    fn ends(self, success: bool, words: &[&str]) -> String {
        assert!(
            self.succeeded == success && words.iter().all(|word| self.text.contains(word)),
            "{words:?}:\n{}",
            self.text
        );
        self.text
    }
}

impl Root {
    /// A joined node's credentials, and no unit.
    pub fn bare() -> Root {
        let root = Root { dir: tempfile::tempdir().unwrap(), ca: Authority::new("kubernetes").unwrap() };
        root.write(FIRST_PEM, &root.ca.client("system:node:worker").unwrap().combined());
        root.link(CURRENT_PEM, FIRST_PEM);
        root.write_kubeconfig(KUBELET_CONF, json!({"client-certificate": CURRENT_PEM, "client-key": CURRENT_PEM}));
        root.write("/var/lib/kubelet/pods/1/secret", "");
        root
    }

    /// From the Debian packages, where /lib is a link.
    pub fn kubeadm() -> Root {
        let root = Root::bare();
        root.link("/lib", "usr/lib");
        root.write("/usr/lib/systemd/system/kubelet.service", "[Service]\nExecStart=/usr/bin/kubelet\n");
        root.write(KUBEADM_DROP_IN, include_str!("kubeadm.conf"));
        root.write("/var/lib/kubelet/kubeadm-flags.env", "KUBELET_KUBEADM_ARGS=\"--node-ip=192.0.2.7\"\n");
        root.write("/var/lib/kubelet/config.yaml", "staticPodPath: /etc/kubernetes/manifests\n");
        root.write("/etc/default/kubelet", "KUBELET_EXTRA_ARGS=\n");
        root
    }

    pub fn write_kubeconfig(&self, path: &str, user: Value) {
        self.write(path, &self.kubeconfig().user(user).to_string());
    }

    /// A kubeconfig whose server no test dials.
    pub fn kubeconfig(&self) -> KubeconfigBuilder {
        KubeconfigBuilder::new("127.0.0.1:1".parse().unwrap(), &self.ca)
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(LEASEGATE);
        // With no PATH, running systemctl or ctr would fail the test.
        command.args(args).arg("--root").arg(self.dir.path()).env_clear().env("PATH", "/nonexistent");
        command
    }

    pub fn run(&self, args: &[&str]) -> CommandResult {
        CommandResult::of(&mut self.command(args))
    }

    #[track_caller]
    pub fn install(&self, flags: &[&str]) -> String {
        self.run(&[&["install"], flags].concat()).succeeds(&[])
    }

    /// Expects an `install` that fails, prints `words` and changes nothing.
    #[track_caller]
    pub fn refuses(&self, flags: &[&str], words: &[&str]) {
        let before = self.files();
        self.run(&[&["install"], flags].concat()).fails(words);
        assert_eq!(self.files(), before);
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.dir.path().join(path.trim_start_matches('/'))
    }

    pub fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), text).unwrap();
    }

    pub fn link(&self, path: &str, target: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        symlink(target, self.path(path)).unwrap();
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    #[track_caller]
    pub fn yaml(&self, path: &str) -> Value {
        serde_saphyr::from_str(&self.read(path)).unwrap()
    }

    /// The paths that the pod of `manifest` mounts, with `rw` or `ro`.
    pub fn mounts(&self, manifest: &str) -> Vec<String> {
        let pod = self.yaml(manifest);
        let mounts = pod["spec"]["containers"][0]["volumeMounts"].as_array().unwrap().iter();
        let show = |m: &Value| {
            format!("{} {}", if m["readOnly"] == true { "ro" } else { "rw" }, m["mountPath"].as_str().unwrap())
        };
        mounts.map(show).collect()
    }

    pub fn arguments(&self, manifest: &str) -> Vec<String> {
        serde_json::from_value(self.yaml(manifest)["spec"]["containers"][0]["args"].take()).unwrap()
    }

    /// Every file, with what changes whenever it is written.
    pub fn files(&self) -> BTreeMap<PathBuf, (u64, i64, i64)> {
        let mut files = BTreeMap::new();
        let mut dirs = vec![self.dir.path().to_owned()];
        while let Some(dir) = dirs.pop() {
            for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
                let found = entry.metadata().unwrap();
                if found.is_dir() {
                    dirs.push(entry.path());
                } else {
                    let name = Path::new("/").join(entry.path().strip_prefix(self.dir.path()).unwrap());
                    files.insert(name, (found.ino(), found.ctime(), found.ctime_nsec()));
                }
            }
        }
        files
    }
}
