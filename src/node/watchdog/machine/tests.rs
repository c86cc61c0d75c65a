use super::*;

const TICK: Duration = Duration::from_millis(100);

/// A host on which every order works.
struct World {
    judge: Judge,
    now: Duration,
    seen: Seen,
    orders: Orders,
    pids: i32,
    frozen: bool,
    can_relay: bool,
    /// Another program has the port.
    squatted: bool,
    evictions: Vec<Eviction>,
    chores: Vec<Chore>,
}

impl World {
    fn booted() -> Self {
        Self {
            judge: Judge::new(false),
            now: Duration::ZERO,
            seen: Seen { proxy: Proxy::Absent, port: Port::Free, relayed: 0, client: Client::Dependent },
            orders: Orders { wants_ports: true, ..Orders::default() },
            pids: 0,
            frozen: false,
            can_relay: true,
            squatted: false,
            evictions: Vec::new(),
            chores: Vec::new(),
        }
    }

    /// For longer than a relapse is remembered.
    fn protected() -> Self {
        let mut world = Self::booted();
        world.start(Health::Sound);
        world.until(Route::Protected);
        world.wait(RECOVERY.as_secs());
        world
    }

    fn start(&mut self, health: Health) {
        self.pids += 1;
        self.seen.proxy = Proxy::Running(Running { pid: self.pids, answers: 0, has_port: Some(false), health });
    }

    fn running(&mut self) -> Option<&mut Running> {
        if let Proxy::Running(running) = &mut self.seen.proxy { Some(running) } else { None }
    }

    fn tick(&mut self) {
        self.now += TICK;
        let is_free = !self.orders.wants_ports || !self.can_relay;
        let frozen = self.frozen;
        let squatted = self.squatted;
        if let Some(running) = self.running().filter(|_| !frozen) {
            running.answers += 1;
            running.has_port = running.has_port.map(|has| has || (is_free && !squatted));
        }
        self.seen.port =
            match self.running().is_some_and(|it| it.has_port == Some(true)) || squatted || !self.orders.wants_ports {
                true => Port::Taken,
                false if is_free => Port::Free,
                false => Port::Ours,
            };
        self.seen.relayed =
            usize::from(self.seen.port == Port::Ours || (self.seen.relayed > 0 && !self.orders.dismiss));
        self.orders = self.judge.step(self.now, &self.seen);
        self.chores.extend(self.orders.chore.take());
        if let Some(eviction) = self.orders.evict.take() {
            if eviction.at_once || !self.frozen {
                (self.seen.proxy, self.frozen) = (Proxy::Absent, false);
            }
            self.evictions.push(eviction);
        }
    }

    fn wait(&mut self, seconds: u64) {
        (0..seconds * 10).for_each(|_| self.tick());
    }

    /// Returns how many seconds it took.
    #[track_caller]
    fn until(&mut self, route: Route) -> f64 {
        self.until_that(|world| world.orders.route == Some(route))
    }

    #[track_caller]
    fn until_that(&mut self, holds: impl Fn(&Self) -> bool) -> f64 {
        let ticks = (1..10_000).find(|_| {
            self.tick();
            holds(self)
        });
        f64::from(ticks.expect("it never happened")) / 10.0
    }
}

#[test]
fn the_relay_serves_from_the_boot_for_as_long_as_it_takes() {
    let mut world = World::booted();
    assert_eq!(world.until(Route::Relayed), 0.1);
    world.wait(3600);
    assert_eq!((world.orders.route, &*world.orders.reason), (Some(Route::Relayed), "the proxy is not running"));
    assert_eq!(world.chores, []);
}

#[test]
fn the_relay_serves_at_once_after_a_death_and_within_five_seconds_of_a_hang() {
    let mut world = World::protected();
    world.seen.proxy = Proxy::Absent;
    assert_eq!(world.until(Route::Relayed), 0.1);

    let mut world = World::protected();
    world.frozen = true;
    assert_eq!(world.until(Route::Relayed), 4.6);
    assert_eq!(world.evictions, [Eviction { pid: 1, at_once: true, fault: Fault::Silent }]);
    assert_eq!(world.orders.reason, "the proxy was stopped because it did not answer");
}

#[test]
fn a_hang_that_the_supervisor_mends_is_left_to_it() {
    let mut world = World::protected();
    world.frozen = true;
    world.wait(4);
    assert_eq!(world.orders.route, Some(Route::Protected));
    world.frozen = false;
    world.wait(60);
    assert_eq!(world.evictions, []);
}

#[test]
fn probation_doubles_with_each_relapse_up_to_a_limit_and_is_forgotten_after_a_recovery() {
    let mut world = World::protected();
    let relapse = |world: &mut World| {
        world.seen.proxy = Proxy::Absent;
        world.until(Route::Relayed);
        world.start(Health::Sound);
        world.until(Route::Protected) as u64
    };
    assert_eq!([(); 8].map(|()| relapse(&mut world)), [5, 10, 20, 40, 80, 160, 320, 320]);
    world.wait(RECOVERY.as_secs());
    assert_eq!(relapse(&mut world), 5);
    assert_eq!(world.chores, []);
}

#[test]
fn a_proxy_that_keeps_crashing_or_never_proves_itself_never_gets_the_port() {
    let mut world = World::booted();
    for health in vec![Health::Sound; 20].into_iter().chain([Health::Unproven, Health::Faulty(Fault::RefusesClient)]) {
        let seconds = if health == Health::Sound { 4 } else { 25 };
        world.start(health);
        for _ in 0..seconds * 10 {
            world.tick();
            assert!(world.orders.wants_ports && !world.orders.dismiss);
        }
    }
    world.wait(10);
    assert_eq!(world.evictions, [Eviction { pid: 22, at_once: false, fault: Fault::RefusesClient }]);
}

#[test]
fn a_proxy_that_the_client_cannot_use_is_asked_to_stop_and_then_killed() {
    for fault in [Fault::RefusesClient, Fault::Untrusted, Fault::WorseThanDirect("502".into())] {
        for (obeys, seconds, expected) in [(true, 1.2, &[false][..]), (false, 3.2, &[false, true])] {
            let mut world = World::protected();
            world.running().unwrap().health = Health::Faulty(fault.clone());
            world.frozen = !obeys;
            assert_eq!(world.until(Route::Relayed), seconds);
            assert_eq!(world.evictions.iter().map(|it| it.at_once).collect::<Vec<_>>(), expected);
        }
    }
}

#[test]
fn relayed_connections_stay_until_the_proxy_has_taken_the_port_which_returns_if_it_does_not() {
    let mut world = World::booted();
    world.start(Health::Sound);
    world.until_that(|world| !world.orders.wants_ports);
    world.frozen = true;
    assert_eq!(world.until_that(|world| world.seen.port == Port::Ours || world.orders.dismiss), 2.1);
    assert_eq!((world.seen.relayed, world.judge.relapses), (1, 1));
}

#[test]
fn the_client_is_sent_direct_only_when_the_relay_cannot_serve_either() {
    type Cause = fn(&mut World);
    let causes: [(Cause, &str); 3] = [
        (|world| world.squatted = true, "another program has its port"),
        (|world| world.can_relay = false, "cannot use the relay"),
        (|world| world.seen.client = Client::Stranded, "an install ended"),
    ];
    for (cause, words) in causes {
        for (mut world, seconds) in [(World::protected(), 20.1), (World::booted(), 90.1)] {
            world.seen.proxy = Proxy::Absent;
            cause(&mut world);
            assert_eq!(world.until_that(|world| !world.chores.is_empty()), seconds);
            assert!(matches!(&world.chores[0], Chore::SendDirect(why) if why.contains(words)), "{:?}", world.chores);
        }
    }
    let mut world = World::protected();
    (world.seen.proxy, world.squatted, world.seen.client) = (Proxy::Absent, true, Client::Changing);
    world.wait(600);
    assert_eq!(world.chores, []);
}

#[test]
fn a_client_that_has_joined_is_brought_back_once_the_proxy_has_served_for_a_while() {
    let mut world = World::booted();
    world.seen.client = Client::Direct { reason: "it has joined".into(), may_return: true };
    world.wait(600);
    world.start(Health::Sound);
    assert_eq!(world.until_that(|world| !world.chores.is_empty()), 30.2);
    assert_eq!((&world.chores[..], world.orders.route), (&[Chore::BringBack][..], Some(Route::Direct)));

    world.seen.client = Client::Direct { reason: "it was sent".into(), may_return: false };
    world.wait(600);
    assert_eq!(world.chores.len(), 1);
}
