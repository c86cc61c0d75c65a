//! One machine: its own address, host name, packet filter, /etc, /opt, /run, /usr and /var.

use std::fs;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::Arc;

use super::api::{self, Reply};
use super::sandbox::{Process, Sandbox, in_namespace};
use super::wait::{secs, wait_until};

/// A program that hangs ends with status 124, and so fails its test.
const TIME_LIMIT: [&str; 3] = ["timeout", "--kill-after=5", "300"];

#[derive(Clone)]
pub struct Host {
    pub name: String,
    pub ip: Ipv4Addr,
    pub ipv6: Ipv6Addr,
    /// The process that holds its namespaces.
    pid: u32,
    pub(super) sandbox: Arc<Sandbox>,
}

impl Host {
    pub(super) fn new(sandbox: &Arc<Sandbox>, name: &str) -> Host {
        let mut hosts = sandbox.hosts.lock().unwrap();
        let number = u8::try_from(hosts.len() + 10).expect("a lab holds about 240 hosts");
        let mut command = enter(sandbox.init, &["--net", "--mount"]);
        command.args(["unshare", "--net", "--mount", "--uts", "bash", "-c", include_str!("host.sh"), "host", name]);
        command.arg(number.to_string()).arg(sandbox.dir.join("hosts").join(name));
        let holder = sandbox.spawn(name, &mut command);
        wait_until(&format!("host {name}"), secs(60), || holder.log().ends_with("ready\n") || !holder.is_running());
        assert!(holder.is_running(), "host {name} could not be made: {}", holder.log());
        hosts.push(holder.pid);
        Host {
            name: name.to_owned(),
            ip: Ipv4Addr::new(10, 77, 0, number),
            ipv6: format!("fd77::{number}").parse().unwrap(),
            pid: holder.pid,
            sandbox: sandbox.clone(),
        }
    }

    /// Starts a program that logs to `HOST-NAME.log`. For variables, begin `argv` with `env`.
    pub fn spawn(&self, name: &str, argv: &[&str]) -> Process {
        let mut command = enter(self.pid, &["--net", "--mount", "--uts"]);
        self.sandbox.spawn(&format!("{}-{name}", self.name), command.args(argv))
    }

    /// Runs a program that must succeed, and returns its standard output.
    #[track_caller]
    pub fn run(&self, argv: &[&str]) -> String {
        succeed(&mut self.command(argv))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run(&["bash", "-euc", script])
    }

    /// Runs a program that may fail.
    pub fn output(&self, argv: &[&str]) -> Output {
        self.command(argv).output().unwrap()
    }

    /// For pipes and the like. The child is a wrapper, so use [`Host::spawn`] for what is to get signals.
    pub fn command(&self, argv: &[&str]) -> Command {
        command_on(self.pid, argv)
    }

    /// Where the test finds one of the host's files. An absolute symbolic link leads out of the host from there.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        Path::new(&format!("/proc/{}/root", self.pid)).join(path.as_ref().strip_prefix("/").unwrap())
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        self.run(&["cat", path])
    }

    /// Writes a file and its directories. A file that starts with `#!` is made executable.
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, &content).unwrap();
        if content.as_ref().starts_with(b"#!") {
            fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
        }
    }

    /// Runs `work` in the host's network. Sockets that it opens, and threads that it starts, stay there.
    pub fn in_network<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        in_namespace(self.pid, "net", work)
    }

    pub fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        self.in_network(|| TcpStream::connect_timeout(&address, secs(2)))
    }

    /// A plain HTTP GET from this host, as for metrics.
    pub fn http_get(&self, address: SocketAddr, path: &str) -> io::Result<Reply> {
        let stream = self.connect(address)?;
        stream.set_read_timeout(Some(secs(20)))?;
        api::exchange(stream, &format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n"))
    }

    #[track_caller]
    pub fn nft(&self, commands: &str) {
        self.run(&["nft", commands]);
    }

    /// Drops every packet but loopback's, until [`Host::restore_link`].
    pub fn black_out(&self) {
        self.drop_packets("", "");
    }

    pub fn cut_from(&self, peer: Ipv4Addr) {
        self.drop_packets(&format!("ip saddr {peer}"), &format!("ip daddr {peer}"));
    }

    /// Drops the packets that match an nftables expression, one for each direction.
    pub fn drop_packets(&self, incoming: &str, outgoing: &str) {
        self.nft(&format!("add rule inet faults input {incoming} drop; add rule inet faults output {outgoing} drop"));
    }

    /// The local ports of its open connections to API servers, each with the server's address.
    pub fn api_connections(&self) -> Vec<(u16, SocketAddr)> {
        let table = self.run(&["ss", "-Htn", "state", "established", "dport", "=", ":6443"]);
        let address = |field: &str| field.parse::<SocketAddr>().unwrap();
        table.lines().map(super::words).map(|fields| (address(fields[2]).port(), address(fields[3]))).collect()
    }

    pub fn restore_link(&self) {
        self.nft(
            "flush table inet faults; add rule inet faults input iifname lo accept; \
             add rule inet faults output oifname lo accept",
        );
    }
}

/// Runs a program on every host.
pub(super) fn run_everywhere(sandbox: &Sandbox, argv: &[&str]) {
    for pid in sandbox.hosts.lock().unwrap().clone() {
        succeed(&mut command_on(pid, argv));
    }
}

fn command_on(pid: u32, argv: &[&str]) -> Command {
    let mut command = enter(pid, &["--net", "--mount", "--uts", "--pid"]);
    command.args(TIME_LIMIT).args(argv).stdin(Stdio::null());
    command
}

/// Nothing of the user's environment gets in but the search path: no kubeconfig, and no HTTP proxy.
fn enter(pid: u32, namespaces: &[&str]) -> Command {
    let path = format!("/usr/local/sbin:/usr/local/bin:{}", std::env::var("PATH").unwrap());
    let mut command = Command::new("nsenter");
    command.arg(format!("--target={pid}")).args(namespaces).arg("--").env_clear();
    command.envs([("PATH", &*path), ("HOME", "/run"), ("CONTAINERD_SNAPSHOTTER", "native"), ("GOGC", "200")]);
    command
}

#[track_caller]
fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    let argv: Vec<_> = command.get_args().skip_while(|arg| *arg != "--").skip(1 + TIME_LIMIT.len()).collect();
    assert!(output.status.success(), "{argv:?} ended with {}:\n{stdout}{stderr}", output.status);
    stdout.into_owned()
}
