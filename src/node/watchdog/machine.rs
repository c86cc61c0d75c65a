//! The watchdog's state machine. It does no I/O: each step takes what has been observed, and returns the actions to
//! apply.

use std::fmt;
use std::time::Duration;

use crate::telemetry::route::Route;

/// A proxy that has not answered for this long is killed. Its own supervisor has replaced a hung serving process by
/// then, and the relay still serves within 5 s.
const HANG_TIMEOUT: Duration = Duration::from_millis(4500);
/// How long a faulty proxy may keep the port. A fault is reported only after it has been seen twice, so this is short.
const FAULT_GRACE: Duration = Duration::from_secs(1);
/// A proxy that does not have the port harms nobody, and may be slow to start.
const FAULT_GRACE_WITHOUT_PORT: Duration = Duration::from_secs(30);
/// Between SIGTERM and SIGKILL, for a proxy that still has the port.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
/// The hold-down is how long a proxy must be healthy before it gets the port. The client's watches have resumed on the
/// relay by then, and are old enough to be moved again.
const FIRST_HOLD_DOWN: Duration = Duration::from_secs(5);
const LONGEST_HOLD_DOWN: Duration = Duration::from_secs(320);
/// A proxy that loses the port again within this time has flapped, and its next hold-down is twice as long.
const FLAP_WINDOW: Duration = Duration::from_secs(600);
/// How long the port is left free for the proxy to take.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(2);
/// A client that nothing serves for this long is sent direct. With up to 10 s since the last renewal, and a kubelet
/// restart, this is inside even a 40 s grace period.
const UNSERVED_TIMEOUT: Duration = Duration::from_secs(20);
/// Until the proxy first answers in a boot, the runtime and the kubelet may still be starting.
const UNSERVED_TIMEOUT_AT_BOOT: Duration = Duration::from_secs(90);
/// How long the proxy must serve before a client that started direct is moved to it. `kubeadm join` goes on after the
/// kubelet has its certificate, and must not be disturbed.
const RETURN_DELAY: Duration = Duration::from_secs(30);

pub struct WatchdogInput {
    pub proxy: ObservedProxy,
    pub port: PortState,
    /// Open connections through the relay.
    pub relayed: usize,
    /// The client's renewals do not pass through the relay.
    pub relay_fails: bool,
    pub client: ClientState,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ObservedProxy {
    #[default]
    NotYetSeen,
    Absent,
    Running(ProxyProcess),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ProxyProcess {
    pub pid: i32,
    /// How many probes it has answered.
    pub answers: u64,
    /// `None` before its first answer.
    pub has_port: Option<bool>,
    pub health: ProxyHealth,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ProxyHealth {
    Healthy,
    /// No test request has been sent through it yet.
    Untested,
    Faulty(ProxyFault),
}

#[derive(Clone, Debug, PartialEq)]
pub enum ProxyFault {
    Silent,
    Untrusted,
    RefusesClient,
    /// A request that works directly failed through the proxy, with this error.
    WorseThanDirect(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PortState {
    /// The relay has it.
    Ours,
    /// The proxy or another program has it, or it is being left free for the proxy.
    Taken,
    /// Nobody has it, and the client could not use the relay.
    Free,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ClientState {
    /// The client connects to the proxy's port.
    UsesPort,
    /// The client connects to the port, but trusts neither the proxy nor the relay until it is restarted.
    NeedsRestart,
    /// The client is about to be started, or restarted by `install`.
    Changing,
    Direct {
        reason: String,
        may_return: bool,
    },
}

#[derive(Debug, Default, PartialEq)]
pub struct WatchdogActions {
    /// Take the ports whenever they are free. Otherwise let go of them.
    pub wants_ports: bool,
    /// Close the relayed connections, so that the client moves to the proxy.
    pub close_relayed: bool,
    pub terminate: Option<ProxyTermination>,
    pub route_change: Option<RouteChange>,
    /// `None` while the route is not known.
    pub route: Option<Route>,
    pub reason: String,
}

#[derive(Debug, PartialEq)]
pub struct ProxyTermination {
    pub pid: i32,
    /// SIGKILL rather than SIGTERM.
    pub force: bool,
    pub fault: ProxyFault,
}

#[derive(Debug, PartialEq)]
pub enum RouteChange {
    /// The last resort, with its reason.
    SendDirect(String),
    ReturnToProxy,
}

#[derive(Default)]
pub struct WatchdogMachine {
    /// A proxy has had the port in this boot.
    has_served: bool,
    answered: Unchanged<(i32, u64)>,
    faulty: Unchanged<i32>,
    waiting: Unchanged<i32>,
    unserved: Unchanged<()>,
    returnable: Unchanged<()>,
    terminated: Option<(i32, Duration, ProxyFault)>,
    had_port: bool,
    /// When the port was last left free, and whether the proxy has taken it since.
    offered: Option<Duration>,
    accepted: bool,
    flaps: u32,
}

impl WatchdogMachine {
    pub fn new(has_served: bool) -> Self {
        Self { has_served, ..Self::default() }
    }

    /// `now` counts only time in which the watchdog itself ran, so that a paused host is not taken for a hung proxy.
    pub fn step(&mut self, now: Duration, input: &WatchdogInput) -> WatchdogActions {
        let running = if let ObservedProxy::Running(running) = &input.proxy { Some(running) } else { None };
        let holder = running.filter(|process| input.port == PortState::Taken && process.has_port != Some(false));
        let silence = self.answered.update(now, running.map(|process| (process.pid, process.answers)));
        let fault = match running.map(|process| &process.health) {
            _ if silence >= Some(HANG_TIMEOUT) => Some(ProxyFault::Silent),
            Some(ProxyHealth::Faulty(fault)) => Some(fault.clone()),
            _ => None,
        };
        let is_healthy = |process: &&ProxyProcess| fault.is_none() && process.health == ProxyHealth::Healthy;
        let serves = holder.filter(is_healthy).is_some_and(|process| process.has_port == Some(true));
        self.has_served |= serves;
        if serves {
            self.terminated = None;
            self.accepted = true;
        }

        let terminate = self.termination(now, running.map(|process| process.pid).zip(fault.clone()), holder.is_some());
        let candidate =
            running.filter(is_healthy).filter(|process| process.has_port == Some(false)).map(|process| process.pid);
        let is_offered = self.offer(now, input, candidate) && !self.accepted;
        let route = match &input.client {
            ClientState::Direct { .. } => Some(Route::Direct),
            ClientState::Changing => None,
            ClientState::NeedsRestart => Some(Route::Unserved),
            ClientState::UsesPort if input.port == PortState::Ours || input.relayed > 0 => Some(Route::Relayed),
            ClientState::UsesPort if serves => Some(Route::Protected),
            // The first probe, or a handover, is under way.
            ClientState::UsesPort if input.proxy == ObservedProxy::NotYetSeen || is_offered => None,
            ClientState::UsesPort if holder.is_some() && fault.is_none() => None,
            ClientState::UsesPort => Some(Route::Unserved),
        };
        let reason = if route == Some(Route::Protected) { String::new() } else { self.reason(input, fault, serves) };
        let route_change = self.route_change(now, input, route, serves, &reason);
        WatchdogActions { wants_ports: !is_offered, close_relayed: serves, terminate, route_change, route, reason }
    }

    fn termination(
        &mut self,
        now: Duration,
        faulty_proxy: Option<(i32, ProxyFault)>,
        has_port: bool,
    ) -> Option<ProxyTermination> {
        let lasted = self.faulty.update(now, faulty_proxy.as_ref().map(|(pid, _)| *pid))?;
        let (pid, fault) = faulty_proxy?;
        let (limit, pause) = match fault {
            _ if !has_port => (FAULT_GRACE_WITHOUT_PORT, FAULT_GRACE_WITHOUT_PORT),
            ProxyFault::Silent => (Duration::ZERO, STOP_TIMEOUT),
            _ => (FAULT_GRACE, STOP_TIMEOUT),
        };
        let earlier = self.terminated.as_ref().filter(|(earlier, ..)| *earlier == pid).map(|(_, at, _)| *at);
        if lasted < limit || earlier.is_some_and(|at| now - at < pause) {
            return None;
        }
        self.terminated = Some((pid, now, fault.clone()));
        Some(ProxyTermination { pid, force: fault == ProxyFault::Silent || earlier.is_some(), fault })
    }

    /// Whether the port is being left free for `candidate`, a healthy proxy that waits for it.
    fn offer(&mut self, now: Duration, input: &WatchdogInput, candidate: Option<i32>) -> bool {
        let has_port = input.port == PortState::Ours;
        if has_port && !self.had_port {
            let has_flapped = self.offered.take().is_some_and(|at| now - at < FLAP_WINDOW);
            self.flaps = if has_flapped { self.flaps + 1 } else { 0 };
        }
        self.had_port = has_port;
        let waited = self.waiting.update(now, candidate.filter(|_| input.port != PortState::Taken));
        // Unless the relay serves somebody well, there is nothing to lose by trying.
        let relay_works = has_port && input.client == ClientState::UsesPort && !input.relay_fails;
        let hold_down = if relay_works { self.hold_down() } else { Duration::ZERO };
        let is_open = |offered: Option<Duration>| offered.is_some_and(|at| now - at < HANDOVER_TIMEOUT);
        if waited >= Some(hold_down) && !is_open(self.offered) {
            self.offered = Some(now);
            self.accepted = false;
            self.waiting = Unchanged::default();
        }
        is_open(self.offered)
    }

    fn hold_down(&self) -> Duration {
        FIRST_HOLD_DOWN.saturating_mul(2u32.saturating_pow(self.flaps)).min(LONGEST_HOLD_DOWN)
    }

    fn reason(&self, input: &WatchdogInput, fault: Option<ProxyFault>, serves: bool) -> String {
        let proxy = match (&input.proxy, fault, &self.terminated) {
            _ if serves => "the proxy has the port again, and the last relayed connections are being closed".into(),
            (_, Some(fault), _) => format!("the proxy {fault}"),
            // Its last answer said that it had the port, but the port has been freed since.
            (ObservedProxy::Running(ProxyProcess { has_port: Some(true), .. }), ..)
                if input.port != PortState::Taken =>
            {
                "the proxy has stopped".into()
            }
            (ObservedProxy::Running(ProxyProcess { health: ProxyHealth::Healthy, .. }), ..) => {
                format!("the proxy is back, and gets the port once it has worked for {} s", self.hold_down().as_secs())
            }
            (ObservedProxy::Running(_), ..) => "the proxy is starting".into(),
            (.., Some((.., fault))) => format!("the proxy was stopped because it {fault}"),
            _ => "the proxy is not running".into(),
        };
        let is_held_by_proxy =
            matches!(&input.proxy, ObservedProxy::Running(process) if process.has_port != Some(false));
        match (&input.client, input.port) {
            (ClientState::Direct { reason, .. }, _) => reason.clone(),
            (ClientState::NeedsRestart, _) => "an install ended before it had restarted the client".into(),
            (_, PortState::Taken) if !is_held_by_proxy && input.relayed == 0 => {
                format!("{proxy}, and another program has its port")
            }
            (_, PortState::Free) => format!("{proxy}, and the client's kubeconfig cannot use the relay"),
            _ => proxy,
        }
    }

    /// A change is requested again, after the same delay, for as long as its cause lasts.
    fn route_change(
        &mut self,
        now: Duration,
        input: &WatchdogInput,
        route: Option<Route>,
        serves: bool,
        why: &str,
    ) -> Option<RouteChange> {
        let limit = if self.has_served { UNSERVED_TIMEOUT } else { UNSERVED_TIMEOUT_AT_BOOT };
        // While a proxy keeps starting and dying the route is at times unknown, and those times do not count as
        // service.
        let is_unserved = route == Some(Route::Unserved) || (route.is_none() && self.unserved.0.is_some());
        let is_unserved = is_unserved && input.client != ClientState::Changing;
        if self.unserved.update(now, is_unserved.then_some(())) >= Some(limit) {
            self.unserved = Unchanged::default();
            return Some(RouteChange::SendDirect(format!("nothing served it for {} s: {why}", limit.as_secs())));
        }
        let may_return = serves && matches!(input.client, ClientState::Direct { may_return: true, .. });
        if self.returnable.update(now, may_return.then_some(())) >= Some(RETURN_DELAY) {
            self.returnable = Unchanged::default();
            return Some(RouteChange::ReturnToProxy);
        }
        None
    }
}

/// Measures how long a value has stayed the same.
#[derive(Default)]
struct Unchanged<T>(Option<(T, Duration)>);

impl<T: PartialEq> Unchanged<T> {
    fn update(&mut self, now: Duration, value: Option<T>) -> Option<Duration> {
        if self.0.as_ref().map(|(known, _)| known) != value.as_ref() {
            self.0 = value.map(|value| (value, now));
        }
        self.0.as_ref().map(|(_, since)| now - *since)
    }
}

impl fmt::Display for ProxyFault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Silent => f.write_str("did not answer"),
            Self::Untrusted => f.write_str("showed a certificate that the client does not trust"),
            Self::RefusesClient => f.write_str("did not know the client's key or token"),
            Self::WorseThanDirect(error) => write!(f, "failed a request that works directly ({error})"),
        }
    }
}

#[cfg(test)]
mod tests;
