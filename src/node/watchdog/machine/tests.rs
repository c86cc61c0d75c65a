use super::*;

const TICK: Duration = Duration::from_millis(100);

/// A host on which every action succeeds.
struct FakeHost {
    machine: WatchdogMachine,
    now: Duration,
    input: WatchdogInput,
    actions: WatchdogActions,
    pids: i32,
    frozen: bool,
    can_relay: bool,
    /// Another program has the port.
    port_stolen: bool,
    terminations: Vec<ProxyTermination>,
    route_changes: Vec<RouteChange>,
}

impl FakeHost {
    fn booted() -> Self {
        Self {
            machine: WatchdogMachine::new(false),
            now: Duration::ZERO,
            input: WatchdogInput {
                proxy: ObservedProxy::Absent,
                port: PortState::Free,
                relayed: 0,
                relay_fails: false,
                client: ClientState::UsesPort,
            },
            actions: WatchdogActions { wants_ports: true, ..WatchdogActions::default() },
            pids: 0,
            frozen: false,
            can_relay: true,
            port_stolen: false,
            terminations: Vec::new(),
            route_changes: Vec::new(),
        }
    }

    /// A host whose proxy has served for so long that no flap is remembered.
    fn protected() -> Self {
        let mut host = Self::booted();
        host.start(ProxyHealth::Healthy);
        host.until(Route::Protected);
        host.wait(FLAP_WINDOW.as_secs());
        host
    }

    fn start(&mut self, health: ProxyHealth) {
        self.pids += 1;
        self.input.proxy =
            ObservedProxy::Running(ProxyProcess { pid: self.pids, answers: 0, has_port: Some(false), health });
    }

    fn running(&mut self) -> Option<&mut ProxyProcess> {
        if let ObservedProxy::Running(running) = &mut self.input.proxy { Some(running) } else { None }
    }

    fn tick(&mut self) {
        self.now += TICK;
        let is_free = !self.actions.wants_ports || !self.can_relay;
        let frozen = self.frozen;
        let port_stolen = self.port_stolen;
        if let Some(running) = self.running().filter(|_| !frozen) {
            running.answers += 1;
            running.has_port = running.has_port.map(|has| has || (is_free && !port_stolen));
        }
        self.input.port = match self.running().is_some_and(|process| process.has_port == Some(true))
            || port_stolen
            || !self.actions.wants_ports
        {
            true => PortState::Taken,
            false if is_free => PortState::Free,
            false => PortState::Ours,
        };
        self.input.relayed =
            usize::from(self.input.port == PortState::Ours || (self.input.relayed > 0 && !self.actions.close_relayed));
        self.actions = self.machine.step(self.now, &self.input);
        self.route_changes.extend(self.actions.route_change.take());
        if let Some(termination) = self.actions.terminate.take() {
            if termination.force || !self.frozen {
                self.input.proxy = ObservedProxy::Absent;
                self.frozen = false;
            }
            self.terminations.push(termination);
        }
    }

    fn wait(&mut self, seconds: u64) {
        for _ in 0..seconds * 10 {
            self.tick();
        }
    }

    /// Returns how many seconds it took.
    #[track_caller]
    fn until(&mut self, route: Route) -> f64 {
        self.until_true(|host| host.actions.route == Some(route))
    }

    #[track_caller]
    fn until_true(&mut self, holds: impl Fn(&Self) -> bool) -> f64 {
        let ticks = (1..10_000).find(|_| {
            self.tick();
            holds(self)
        });
        f64::from(ticks.expect("it never happened")) / 10.0
    }
}

#[test]
fn the_relay_serves_from_the_boot_for_as_long_as_it_takes() {
    let mut host = FakeHost::booted();
    assert_eq!(host.until(Route::Relayed), 0.1);
    host.wait(3600);
    assert_eq!((host.actions.route, &*host.actions.reason), (Some(Route::Relayed), "the proxy is not running"));
    assert_eq!(host.route_changes, []);
}

#[test]
fn the_relay_serves_at_once_after_a_death_and_within_five_seconds_of_a_hang() {
    let mut host = FakeHost::protected();
    host.input.proxy = ObservedProxy::Absent;
    assert_eq!(host.until(Route::Relayed), 0.1);

    let mut host = FakeHost::protected();
    host.frozen = true;
    assert_eq!(host.until(Route::Relayed), 4.6);
    assert_eq!(host.terminations, [ProxyTermination { pid: 1, force: true, fault: ProxyFault::Silent }]);
    assert_eq!(host.actions.reason, "the proxy was stopped because it did not answer");
}

#[test]
fn a_hang_that_the_supervisor_ends_is_left_to_it() {
    let mut host = FakeHost::protected();
    host.frozen = true;
    host.wait(4);
    assert_eq!(host.actions.route, Some(Route::Protected));
    host.frozen = false;
    host.wait(60);
    assert_eq!(host.terminations, []);
}

#[test]
fn the_hold_down_doubles_with_each_flap_up_to_a_limit_and_resets_after_the_flap_window() {
    let mut host = FakeHost::protected();
    let flap = |host: &mut FakeHost| {
        host.input.proxy = ObservedProxy::Absent;
        host.until(Route::Relayed);
        host.start(ProxyHealth::Healthy);
        host.until(Route::Protected) as u64
    };
    assert_eq!([(); 8].map(|()| flap(&mut host)), [5, 10, 20, 40, 80, 160, 320, 320]);
    host.wait(FLAP_WINDOW.as_secs());
    assert_eq!(flap(&mut host), 5);
    assert_eq!(host.route_changes, []);
}

#[test]
fn a_proxy_that_keeps_crashing_or_never_passes_a_test_request_never_gets_the_port() {
    let mut host = FakeHost::booted();
    for health in vec![ProxyHealth::Healthy; 20]
        .into_iter()
        .chain([ProxyHealth::Untested, ProxyHealth::Faulty(ProxyFault::RefusesClient)])
    {
        let seconds = if health == ProxyHealth::Healthy { 4 } else { 25 };
        host.start(health);
        for _ in 0..seconds * 10 {
            host.tick();
            assert!(host.actions.wants_ports && !host.actions.close_relayed);
        }
    }
    host.wait(10);
    assert_eq!(host.terminations, [ProxyTermination { pid: 22, force: false, fault: ProxyFault::RefusesClient }]);
}

#[test]
fn a_proxy_that_the_client_cannot_use_is_asked_to_stop_and_then_killed() {
    for fault in [ProxyFault::RefusesClient, ProxyFault::Untrusted, ProxyFault::WorseThanDirect("502".into())] {
        for (stops_on_sigterm, seconds, expected) in [(true, 1.2, &[false][..]), (false, 3.2, &[false, true])] {
            let mut host = FakeHost::protected();
            host.running().unwrap().health = ProxyHealth::Faulty(fault.clone());
            host.frozen = !stops_on_sigterm;
            assert_eq!(host.until(Route::Relayed), seconds);
            assert_eq!(host.terminations.iter().map(|termination| termination.force).collect::<Vec<_>>(), expected);
        }
    }
}

#[test]
fn relayed_connections_stay_until_the_proxy_has_taken_the_port_which_returns_if_it_does_not() {
    let mut host = FakeHost::booted();
    host.start(ProxyHealth::Healthy);
    host.until_true(|host| !host.actions.wants_ports);
    host.frozen = true;
    assert_eq!(host.until_true(|host| host.input.port == PortState::Ours || host.actions.close_relayed), 2.1);
    assert_eq!((host.input.relayed, host.machine.flaps), (1, 1));
}

#[test]
fn the_client_is_sent_direct_only_when_the_relay_cannot_serve_either() {
    type Cause = fn(&mut FakeHost);
    let causes: [(Cause, &str); 3] = [
        (|host| host.port_stolen = true, "another program has its port"),
        (|host| host.can_relay = false, "cannot use the relay"),
        (|host| host.input.client = ClientState::NeedsRestart, "an install ended"),
    ];
    for (cause, words) in causes {
        for (mut host, seconds) in [(FakeHost::protected(), 20.1), (FakeHost::booted(), 90.1)] {
            host.input.proxy = ObservedProxy::Absent;
            cause(&mut host);
            assert_eq!(host.until_true(|host| !host.route_changes.is_empty()), seconds);
            assert!(
                matches!(&host.route_changes[0], RouteChange::SendDirect(why) if why.contains(words)),
                "{:?}",
                host.route_changes
            );
        }
    }
    let mut host = FakeHost::protected();
    host.input.proxy = ObservedProxy::Absent;
    host.port_stolen = true;
    host.input.client = ClientState::Changing;
    host.wait(600);
    assert_eq!(host.route_changes, []);
}

#[test]
fn a_client_that_has_joined_is_brought_back_once_the_proxy_has_served_for_a_while() {
    let mut host = FakeHost::booted();
    host.input.client = ClientState::Direct { reason: "it has joined".into(), may_return: true };
    host.wait(600);
    host.start(ProxyHealth::Healthy);
    assert_eq!(host.until_true(|host| !host.route_changes.is_empty()), 30.2);
    assert_eq!((&host.route_changes[..], host.actions.route), (&[RouteChange::ReturnToProxy][..], Some(Route::Direct)));

    host.input.client = ClientState::Direct { reason: "it was sent".into(), may_return: false };
    host.wait(600);
    assert_eq!(host.route_changes.len(), 1);
}

#[test]
fn a_proxy_that_has_died_often_gets_the_port_at_once_when_the_relay_fails() {
    let mut host = FakeHost::protected();
    for _ in 0..5 {
        host.input.proxy = ObservedProxy::Absent;
        host.until(Route::Relayed);
        host.start(ProxyHealth::Healthy);
        host.until(Route::Protected);
    }
    host.input.proxy = ObservedProxy::Absent;
    host.until(Route::Relayed);
    host.start(ProxyHealth::Healthy);
    host.wait(60);
    assert_eq!(host.actions.route, Some(Route::Relayed));
    host.input.relay_fails = true;
    assert!(host.until(Route::Protected) < 1.0);
}
