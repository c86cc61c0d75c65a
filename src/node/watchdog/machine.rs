//! Every decision of the guard. It does no I/O: it is shown how things stand, and gives orders.

use std::fmt;
use std::time::Duration;

use crate::telemetry::route::Route;

/// From a proxy's last answer. Its own supervisor has replaced a hung serving process by then, and the relay still
/// serves within 5 s.
const SILENCE: Duration = Duration::from_millis(4500);
/// A fault is reported only after it has been seen twice, so little more is needed.
const FAULT: Duration = Duration::from_secs(1);
/// A proxy that does not have the port harms nobody, and may be slow to start.
const FAULT_WITHOUT_PORT: Duration = Duration::from_secs(30);
/// For a proxy that was asked to stop, and has the port still.
const STOPPING: Duration = Duration::from_secs(2);
/// How long a proxy must be sound before it gets the port. The client's watches have resumed on the relay by then, and
/// are old enough to be moved again.
const FIRST_PROBATION: Duration = Duration::from_secs(5);
const LONGEST_PROBATION: Duration = Duration::from_secs(320);
/// A proxy that loses the port again within this time has relapsed, and its next probation is twice as long.
const RECOVERY: Duration = Duration::from_secs(600);
/// How long the port is left free for the proxy to take.
const HANDOVER: Duration = Duration::from_secs(2);
/// With up to 10 s since the last renewal, and a kubelet restart, this is inside even a 40 s grace period.
const UNSERVED: Duration = Duration::from_secs(20);
/// Until the proxy first answers in a boot, the runtime and the kubelet may still be starting.
const UNSERVED_AT_BOOT: Duration = Duration::from_secs(90);
/// `kubeadm join` goes on after the kubelet has its certificate, and must not be disturbed.
const JOIN: Duration = Duration::from_secs(30);

pub struct Seen {
    pub proxy: Proxy,
    pub port: Port,
    /// Open connections through the relay.
    pub relayed: usize,
    pub client: Client,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Proxy {
    #[default]
    NotYetSeen,
    Absent,
    Running(Running),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Running {
    pub pid: i32,
    /// Grows with each answer.
    pub answers: u64,
    /// `None` before its first.
    pub has_port: Option<bool>,
    pub health: Health,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Health {
    Sound,
    /// No request has been tried through it yet.
    Unproven,
    Faulty(Fault),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    Silent,
    Untrusted,
    RefusesClient,
    /// With the error of a request that works directly.
    WorseThanDirect(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Port {
    /// The relay has it.
    Ours,
    Taken,
    /// Nobody has it, and the client could not use the relay.
    Free,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Client {
    /// It is pointed at the port.
    Dependent,
    /// It is, but trusts neither the proxy nor the relay.
    Stranded,
    /// It is about to be started, or restarted by `install`.
    Changing,
    Direct {
        reason: String,
        may_return: bool,
    },
}

#[derive(Debug, Default, PartialEq)]
pub struct Orders {
    /// Take the ports whenever they are free. Otherwise let go of them.
    pub wants_ports: bool,
    /// Close the relayed connections, so that the client moves to the proxy.
    pub dismiss: bool,
    pub evict: Option<Eviction>,
    pub chore: Option<Chore>,
    /// `None` while that cannot be told.
    pub route: Option<Route>,
    pub reason: String,
}

#[derive(Debug, PartialEq)]
pub struct Eviction {
    pub pid: i32,
    pub at_once: bool,
    pub fault: Fault,
}

#[derive(Debug, PartialEq)]
pub enum Chore {
    /// The last resort, with its reason.
    SendDirect(String),
    BringBack,
}

#[derive(Default)]
pub struct Judge {
    /// A proxy has had the port in this boot.
    has_served: bool,
    answered: Since<(i32, u64)>,
    faulty: Since<i32>,
    waiting: Since<i32>,
    unserved: Since<()>,
    returnable: Since<()>,
    evicted: Option<(i32, Duration, Fault)>,
    had_port: bool,
    /// When the port was last left free, and whether the proxy has taken it since.
    offered: Option<Duration>,
    accepted: bool,
    relapses: u32,
}

impl Judge {
    pub fn new(has_served: bool) -> Self {
        Self { has_served, ..Self::default() }
    }

    /// `now` counts only time in which the guard itself ran, so that a paused host convicts nobody.
    pub fn step(&mut self, now: Duration, seen: &Seen) -> Orders {
        let running = if let Proxy::Running(running) = &seen.proxy { Some(running) } else { None };
        let holder = running.filter(|it| seen.port == Port::Taken && it.has_port != Some(false));
        let silence = self.answered.update(now, running.map(|it| (it.pid, it.answers)));
        let fault = match running.map(|it| &it.health) {
            _ if silence >= Some(SILENCE) => Some(Fault::Silent),
            Some(Health::Faulty(fault)) => Some(fault.clone()),
            _ => None,
        };
        let is_sound = |it: &&Running| fault.is_none() && it.health == Health::Sound;
        let serves = holder.filter(is_sound).is_some_and(|it| it.has_port == Some(true));
        self.has_served |= serves;
        if serves {
            (self.evicted, self.accepted) = (None, true);
        }

        let evict = self.eviction(now, running.map(|it| it.pid).zip(fault.clone()), holder.is_some());
        let candidate = running.filter(is_sound).filter(|it| it.has_port == Some(false)).map(|it| it.pid);
        let is_offered = self.offer(now, seen, candidate) && !self.accepted;
        let route = match &seen.client {
            Client::Direct { .. } => Some(Route::Direct),
            Client::Changing => None,
            Client::Stranded => Some(Route::Unserved),
            Client::Dependent if seen.port == Port::Ours || seen.relayed > 0 => Some(Route::Relayed),
            Client::Dependent if serves => Some(Route::Protected),
            // The first look, or a handover, is under way.
            Client::Dependent if seen.proxy == Proxy::NotYetSeen || is_offered => None,
            Client::Dependent if holder.is_some() && fault.is_none() => None,
            Client::Dependent => Some(Route::Unserved),
        };
        let reason = if route == Some(Route::Protected) { String::new() } else { self.reason(seen, fault, serves) };
        let chore = self.chore(now, seen, route, serves, &reason);
        Orders { wants_ports: !is_offered, dismiss: serves, evict, chore, route, reason }
    }

    fn eviction(&mut self, now: Duration, culprit: Option<(i32, Fault)>, has_port: bool) -> Option<Eviction> {
        let lasted = self.faulty.update(now, culprit.as_ref().map(|(pid, _)| *pid))?;
        let (pid, fault) = culprit?;
        let (patience, pause) = match fault {
            _ if !has_port => (FAULT_WITHOUT_PORT, FAULT_WITHOUT_PORT),
            Fault::Silent => (Duration::ZERO, STOPPING),
            _ => (FAULT, STOPPING),
        };
        let earlier = self.evicted.as_ref().filter(|(earlier, ..)| *earlier == pid).map(|(_, at, _)| *at);
        if lasted < patience || earlier.is_some_and(|at| now - at < pause) {
            return None;
        }
        self.evicted = Some((pid, now, fault.clone()));
        Some(Eviction { pid, at_once: fault == Fault::Silent || earlier.is_some(), fault })
    }

    /// Whether the port is being left free for `candidate`, a sound proxy that waits for it.
    fn offer(&mut self, now: Duration, seen: &Seen, candidate: Option<i32>) -> bool {
        let has_port = seen.port == Port::Ours;
        if has_port && !self.had_port {
            let has_relapsed = self.offered.take().is_some_and(|at| now - at < RECOVERY);
            self.relapses = if has_relapsed { self.relapses + 1 } else { 0 };
        }
        self.had_port = has_port;
        let waited = self.waiting.update(now, candidate.filter(|_| seen.port != Port::Taken));
        // With nobody on the relay, there is nothing to lose by trying.
        let probation = if has_port && seen.client == Client::Dependent { self.probation() } else { Duration::ZERO };
        let is_open = |offered: Option<Duration>| offered.is_some_and(|at| now - at < HANDOVER);
        if waited >= Some(probation) && !is_open(self.offered) {
            (self.offered, self.accepted) = (Some(now), false);
            self.waiting = Since::default();
        }
        is_open(self.offered)
    }

    fn probation(&self) -> Duration {
        FIRST_PROBATION.saturating_mul(2u32.saturating_pow(self.relapses)).min(LONGEST_PROBATION)
    }

    fn reason(&self, seen: &Seen, fault: Option<Fault>, serves: bool) -> String {
        let proxy = match (&seen.proxy, fault, &self.evicted) {
            _ if serves => "the proxy has the port again, and the last relayed connections are being closed".into(),
            (_, Some(fault), _) => format!("the proxy {fault}"),
            // Its last answer is older than its end.
            (Proxy::Running(Running { has_port: Some(true), .. }), ..) if seen.port != Port::Taken => {
                "the proxy has stopped".into()
            }
            (Proxy::Running(Running { health: Health::Sound, .. }), ..) => {
                format!("the proxy is back, and gets the port once it has worked for {} s", self.probation().as_secs())
            }
            (Proxy::Running(_), ..) => "the proxy is starting".into(),
            (.., Some((.., fault))) => format!("the proxy was stopped because it {fault}"),
            _ => "the proxy is not running".into(),
        };
        let is_held_by_proxy = matches!(&seen.proxy, Proxy::Running(it) if it.has_port != Some(false));
        match (&seen.client, seen.port) {
            (Client::Direct { reason, .. }, _) => reason.clone(),
            (Client::Stranded, _) => "an install ended before it had restarted the client".into(),
            (_, Port::Taken) if !is_held_by_proxy && seen.relayed == 0 => {
                format!("{proxy}, and another program has its port")
            }
            (_, Port::Free) => format!("{proxy}, and the client's kubeconfig cannot use the relay"),
            _ => proxy,
        }
    }

    /// Each is ordered again for as long as its cause lasts.
    fn chore(&mut self, now: Duration, seen: &Seen, route: Option<Route>, serves: bool, why: &str) -> Option<Chore> {
        let patience = if self.has_served { UNSERVED } else { UNSERVED_AT_BOOT };
        // A proxy that keeps starting and dying has moments that cannot be told, and they do not count as service.
        let is_unserved = route == Some(Route::Unserved) || (route.is_none() && self.unserved.0.is_some());
        let is_unserved = is_unserved && seen.client != Client::Changing;
        if self.unserved.update(now, is_unserved.then_some(())) >= Some(patience) {
            self.unserved = Since::default();
            return Some(Chore::SendDirect(format!("nothing served it for {} s: {why}", patience.as_secs())));
        }
        let may_return = serves && matches!(seen.client, Client::Direct { may_return: true, .. });
        if self.returnable.update(now, may_return.then_some(())) >= Some(JOIN) {
            self.returnable = Since::default();
            return Some(Chore::BringBack);
        }
        None
    }
}

/// How long something has been as it is.
#[derive(Default)]
struct Since<T>(Option<(T, Duration)>);

impl<T: PartialEq> Since<T> {
    fn update(&mut self, now: Duration, value: Option<T>) -> Option<Duration> {
        if self.0.as_ref().map(|(known, _)| known) != value.as_ref() {
            self.0 = value.map(|value| (value, now));
        }
        self.0.as_ref().map(|(_, since)| now - *since)
    }
}

impl fmt::Display for Fault {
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
