//! Works out from the host whether a client is protected.

use super::client::Client;
use super::files::state;
use super::host::Host;
use super::route;
use super::setup::{REINSTALL, Setup};
use crate::telemetry::control::{self, ControlCommand};
use crate::telemetry::route::{Route, WatchdogView};
use crate::telemetry::standing::{ClientStatus, Protection};
use crate::telemetry::status::Status;

/// Why an installed client does not use the proxy's kubeconfig.
#[derive(Clone, Debug, PartialEq)]
pub enum Bypass {
    /// Its own kubeconfig is gone, as after `kubeadm reset`.
    Reset,
    SentDirect(String),
    /// The kubelet's drop-in is gone, so somebody is taking leasegate off.
    DropInRemoved,
    /// It was started on its own kubeconfig but was not sent direct, so the watchdog will move it back.
    StartedDirect,
}

impl Bypass {
    pub fn find(host: &Host, setup: &Setup) -> Option<Self> {
        let client = setup.client;
        if host.path(&setup.kubeconfig).try_exists().is_ok_and(|exists| !exists) {
            Some(Self::Reset)
        } else if route::is_proxied(host, client) {
            None
        } else if let Some(reason) = route::why_sent_direct(host, client) {
            Some(Self::SentDirect(reason))
        } else {
            Some(if host.has(host.drop_in(client)) { Self::StartedDirect } else { Self::DropInRemoved })
        }
    }

    pub fn reason(&self, setup: &Setup) -> String {
        match self {
            Self::Reset => format!("the node has been reset, and {} is gone", setup.kubeconfig.display()),
            Self::SentDirect(why) => format!("it was sent direct as a last resort, because {why}"),
            Self::DropInRemoved => "leasegate's drop-in for the kubelet's unit is gone".into(),
            Self::StartedDirect => "it was started on its own kubeconfig, as after a join or `kubeadm upgrade`".into(),
        }
    }

    fn fix(&self, client: Client) -> String {
        match self {
            Self::Reset => "join it again, and it is protected by itself; or run `leasegate uninstall`".into(),
            Self::SentDirect(_) | Self::DropInRemoved => format!("run {}", install_command(client)),
            Self::StartedDirect => {
                format!("wait for the watchdog to move it back, or run {} now", install_command(client))
            }
        }
    }
}

/// `None` if no watchdog answers.
pub async fn ask_watchdog(client: Client) -> Option<WatchdogView> {
    control::ask(&client.watchdog_dir(), &ControlCommand::Status).await.ok()
}

pub async fn for_install(host: &Host, setup: &Setup, proxy_answers: bool) -> ClientStatus {
    let client = setup.client;
    if !setup.guarded {
        let reason = "the installed release has no relay, and this one can neither ask it nor upgrade it";
        return ClientStatus::unknown(&format!("an earlier release installed the {client}'s proxy"))
            .because(Some(reason.into()), REINSTALL);
    }
    if let Some(bypass) = Bypass::find(host, setup) {
        return bypassed(setup, &bypass);
    }
    if host.starts_by_unit(client) && host.is_stopped(host.kubelet_unit()).await {
        return ClientStatus::unknown(&format!("the {client} is stopped"))
            .because(None, &format!("run `systemctl start {}`", host.kubelet_unit()));
    }
    from_watchdog(setup, ask_watchdog(client).await, proxy_answers, wiped(host, setup))
}

/// What is missing from the state directory, if anything is.
pub fn wiped(host: &Host, setup: &Setup) -> Option<String> {
    state::require(host, setup).err().map(|error| format!("the state directory has been wiped ({error:#})"))
}

/// For a reader that cannot see the host, as in the proxy's pod.
pub fn from_proxy(status: &Status) -> Option<ClientStatus> {
    let without_watchdog = || match status.waiting_for_port {
        true => ClientStatus::unknown("the proxy waits for its port, and the host's watchdog has not said why"),
        false => for_uninstalled(Some(status), || true).because(
            Some("the watchdog is stopped, so there is no relay".into()),
            "run `leasegate status` on the host",
        ),
    };
    Some(status.installed.as_ref()?.standing.clone().unwrap_or_else(without_watchdog))
}

pub fn bypassed(setup: &Setup, bypass: &Bypass) -> ClientStatus {
    let summary = format!("the {} does not use the proxy", setup.client);
    ClientStatus::new(Protection::Direct, summary).because(Some(bypass.reason(setup)), &bypass.fix(setup.client))
}

pub fn from_watchdog(
    setup: &Setup,
    view: Option<WatchdogView>,
    proxy_answers: bool,
    wiped: Option<String>,
) -> ClientStatus {
    let client = setup.client;
    let unit = setup.client.watchdog_unit();
    let protected = ClientStatus::new(Protection::Protected, format!("the {client} goes through the proxy"));
    let unserved = ClientStatus::unknown(&format!("nothing is known to serve the {client} on {}", setup.listen));
    let read_log = format!("if this lasts, read {}, then run {}", setup.log_hint(), install_command(client));
    let start = format!("run `systemctl start {unit}`");
    let status = match view.map(|view| (view.tally.route, view.reason)) {
        Some((Some(Route::Protected), _)) => protected,
        Some((Some(Route::Relayed), reason)) => {
            let summary = format!("the {client} reaches the API through the host's relay, unprotected");
            ClientStatus::new(Protection::Relayed, summary).because(Some(reason), &read_log)
        }
        Some((_, reason)) => unserved.because(Some(reason), &read_log),
        None if !proxy_answers => unserved.because(Some(format!("the proxy and {unit} are stopped")), &start),
        None => protected.because(Some(format!("{unit} is stopped, so there is no relay")), &start),
    };
    if wiped.is_some() { status.because(wiped, &format!("run {}", install_command(client))) } else { status }
}

/// The status for a state directory that no install uses, such as that of a proxy which was started by hand.
pub fn for_uninstalled(status: Option<&Status>, has_journal: impl FnOnce() -> bool) -> ClientStatus {
    let absent = ClientStatus::new(Protection::Absent, "no proxy is installed for this state directory".into());
    let Some(status) = status else {
        return match has_journal() {
            true => absent.because(
                Some("a proxy ran here, and has been stopped or uninstalled".into()),
                "start `leasegate run` again, or run `leasegate install`",
            ),
            false => absent.because(
                Some("no proxy has ever run here".into()),
                "run `leasegate install`, or name the right --state-dir",
            ),
        };
    };
    let client = &status.client;
    let fix = "start it with the kubeconfig in the state directory";
    match status {
        Status { bypassed: true, kubeconfig: None, .. } => ClientStatus::new(
            Protection::Direct,
            format!("{client} does not use the sidecar"),
        )
        .because(Some("it has stopped, or dials the API by an address of its own".into()), "see the warning below"),
        Status { bypassed: true, .. } => {
            ClientStatus::new(Protection::Direct, format!("{client} does not use the proxy"))
                .because(Some("it has stopped, or runs with another kubeconfig".into()), fix)
        }
        Status { renewals: 0, .. } => {
            ClientStatus::unknown(&format!("the proxy runs, and {client} has not renewed a Lease through it yet"))
        }
        _ => ClientStatus::new(Protection::Protected, format!("{client} goes through the proxy")),
    }
}

fn install_command(client: Client) -> String {
    match client {
        Client::Kubelet => "`leasegate install`".into(),
        _ => format!("`leasegate install --for {client}`"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_install_from_before_the_relay_is_unknown_and_its_fix_is_to_reinstall() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::new(Some(root.path())).unwrap();
        let stored = include_bytes!("../../tests/node/version-1/kubelet.json");
        host.write(&Client::Kubelet.setup_file(), stored, 0o644).unwrap();
        let setup = Setup::load(&host, Client::Kubelet).unwrap().unwrap();
        host.write(&setup.kubeconfig, b"", 0o600).unwrap();
        host.write(&Client::Kubelet.environment_file(), b"", 0o600).unwrap();
        for proxy_answers in [true, false] {
            let status = for_install(&host, &setup, proxy_answers).await;
            assert_eq!(status.state, Protection::Unknown);
            assert_eq!(status.summary, "an earlier release installed the kubelet's proxy");
            assert_eq!(status.fix.unwrap(), "run `leasegate uninstall`, then `leasegate install`");
        }
    }
}
