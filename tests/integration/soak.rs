//! Random faults, drains, rotations and membership changes, with the invariants checked throughout.
//!
//! `LEASEGATE_SOAK=1h` sets the length, and `LEASEGATE_SEED=7` the order of events.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;

use crate::harness::*;

/// A kubelet's own timeout: no renewal may take this long while any server works.
const LONGEST_GAP: Duration = ms(10_000);
/// The connections that may stay open once they have been used: one for watches and one for writes to each server, and two callers'.
const IDLE_CONNECTIONS: usize = 12;
const FAULTS: [MockFault; 8] = [
    MockFault::Terminated,
    MockFault::Silent,
    MockFault::Hung,
    MockFault::StorageLoss,
    MockFault::Slow(ms(300)),
    MockFault::StalledCache,
    MockFault::Forbidding,
    MockFault::ShuttingDown,
];

struct Soak {
    rig: Rig,
    client: RefCell<MockCaller>,
    done: CancellationToken,
    /// The resourceVersion of the last event that the watch received.
    last_version: Cell<u64>,
    renewals: Cell<u64>,
    slowest_renewal: Cell<Duration>,
}

#[tokio::test]
async fn the_invariants_hold_through_random_faults() {
    let length = std::env::var("LEASEGATE_SOAK").map_or(ms(15_000), |text| humantime::parse_duration(&text).unwrap());
    let seed = std::env::var("LEASEGATE_SEED").map_or(1, |text| text.parse().unwrap());
    let mut rig = Rig::new(5, &[HEDGING]).await;
    rig.follow_rotation();
    rig.serve_metrics();
    rig.rotate_to(&rig.identity);
    let client = RefCell::new(rig.start_and_settle().await);
    let soak = Soak {
        rig,
        client,
        done: CancellationToken::new(),
        last_version: Cell::default(),
        renewals: Cell::default(),
        slowest_renewal: Cell::default(),
    };
    let rig = &soak.rig;
    let open = descriptors(rig.serving());
    let tasks = rig.metric("tasks").await;

    let run = async {
        let mut random = fastrand::Rng::with_seed(seed);
        let events = soak.inject_events(&mut random, length / 3).await;
        let warm = memory(rig.serving());
        let events = events + soak.inject_events(&mut random, length * 2 / 3).await;
        soak.done.cancel();
        (warm, events)
    };
    let ((warm, events), ..) =
        tokio::join!(run, soak.renew(), soak.write(), soak.done.run_until_cancelled(soak.watch()));

    until("descriptors are given back", async || descriptors(rig.serving()) <= open + IDLE_CONNECTIONS).await;
    until("tasks end", async || rig.metric("tasks").await <= tasks + 2.0 * IDLE_CONNECTIONS as f64).await;
    let used = memory(rig.serving());
    assert!(used < warm + 4096, "memory grew from {warm} to {used} KiB");
    let status = rig.status().await;
    assert_eq!((&status["restarts"], &status["dropped_records"]), (&json!(0), &json!(0)));
    assert_eq!(status["renewals"], soak.renewals.get());
    println!("{events} events; {} renewals, the slowest {:.2?}", status["renewals"], soak.slowest_renewal.get());
    println!("memory from {warm} to {used} KiB; tasks from {tasks} to {}", rig.metric("tasks").await);
    println!("descriptors from {open} to {}", descriptors(rig.serving()));
}

impl Soak {
    fn client(&self) -> MockCaller {
        self.client.borrow().clone()
    }

    /// Ends with every server healthy, and returns the number of events.
    async fn inject_events(&self, random: &mut fastrand::Rng, length: Duration) -> u64 {
        let rig = &self.rig;
        let start = Instant::now();
        let mut events = 0;
        let cluster = &rig.cluster;
        while start.elapsed() < length {
            // Mostly pick the server in use. At most two of the five are faulty at a time.
            let ranked: [MockServer; 5] = rig.ranked().await;
            let target = &ranked[random.usize(..3) / 2];
            let other = &ranked[random.usize(2..5)];
            let address = target.address().to_string();
            match random.u8(..10) {
                0 => drop(rig.ask(&["drain", &address, "--for", "2s"]).await),
                1 => self.rotate().await,
                2 => cluster.advertise(&cluster.addresses().into_iter().filter(|_| random.bool()).collect::<Vec<_>>()),
                3 if random.bool() => target.go_away(),
                3 => target.reset_connections(),
                4 => cluster.script(Script::new("POST", EVENTS, Action::CommitAndLoseReply)),
                roll => {
                    rig.heal_all();
                    target.fail(FAULTS[random.usize(..FAULTS.len())]);
                    if roll > 7 {
                        other.fail(FAULTS[random.usize(..FAULTS.len())]);
                    }
                }
            }
            // Some events follow at once. The others stay until the client has been served in spite of them.
            if random.bool() {
                self.until_served().await;
            }
            sleep(ms(random.u64(..600))).await;
            events += 1;
        }
        rig.heal_all();
        cluster.advertise(&cluster.addresses());
        rig.settle().await;
        self.until_served().await;
        events
    }

    async fn until_served(&self) {
        let renewals = self.renewals.get();
        let latest = self.rig.cluster.put(&format!("{SERVICES}/last"), json!({}));
        until("the client renews", async || self.renewals.get() > renewals + 1).await;
        until("the watch has caught up", async || self.last_version.get() >= version(&latest)).await;
    }

    async fn rotate(&self) {
        let identity = self.rig.cluster.client_ca().client(NODE).unwrap();
        self.rig.rotate_to(&identity);
        let login = Login::certificate(&identity);
        until("the new key is taken", async || match self.rig.connect(&login, Protocol::Http2).await {
            Ok(client) if client.get("/leasegate/ping").await.is_ok() => {
                self.client.replace(client);
                true
            }
            _ => false,
        })
        .await;
    }

    async fn renew(&self) {
        let mut version = String::new();
        while !self.done.is_cancelled() {
            let client = self.client();
            let start = Instant::now();
            let renewal = tokio::time::timeout(LONGEST_GAP, client.renew("kube-node-lease", "worker-1", &mut version));
            renewal.await.expect("a gap while servers worked").unwrap();
            self.slowest_renewal.update(|slowest| slowest.max(start.elapsed()));
            self.renewals.update(|count| count + 1);
            self.rig.cluster.put(&format!("{SERVICES}/counter"), json!({"count": self.renewals.get()}));
            sleep(ms(50)).await;
        }
    }

    /// Each write names a new object, so a second copy would be refused with 409 or show up in the servers' log.
    async fn write(&self) {
        let mut sent = HashSet::new();
        for number in 0_u64.. {
            let event = request(
                "POST",
                &format!("{EVENTS}?timeout=2s&number={number}"),
                json!({"metadata": {"name": number.to_string()}}),
            );
            let Some(answer) = self.done.run_until_cancelled(call(&self.client(), event)).await else { break };
            let path = format!("{EVENTS}/{number}");
            assert_ne!(answer.status(), 409, "a write was applied twice");
            assert!(answer.status() != 201 || self.rig.cluster.get(&path).is_some(), "an answer was invented");
            self.rig.cluster.delete(&path);
            for request in self.rig.seen("POST", EVENTS) {
                assert!(sent.insert(request.uri.query().unwrap().to_owned()), "{} reached two handlers", request.uri);
            }
            self.rig.cluster.clear_log();
            sleep(ms(50)).await;
        }
    }

    /// A reflector that may never need a relist, nor miss an event.
    async fn watch(&self) {
        self.last_version.set(self.rig.lease_version().parse().unwrap());
        let mut count = 0;
        loop {
            let mut watch =
                match Watch::try_open(&self.client(), &format!("&resourceVersion={}", self.last_version.get())).await {
                    Ok(watch) => watch,
                    Err(error) => {
                        // A restarted server's 403 is what a direct connection would get.
                        assert!(["429", "403"].iter().any(|code| error.to_string().starts_with(code)), "{error}");
                        sleep(ms(100)).await;
                        continue;
                    }
                };
            loop {
                match watch.next().await {
                    WatchItem::Event(event) => {
                        self.last_version.set(version(&event["object"]));
                        if let Some(received) = event["object"]["count"].as_u64() {
                            count += 1;
                            assert_eq!(received, count, "an event was lost or repeated");
                        }
                    }
                    WatchItem::CleanEnd => {
                        assert!(watch.opened.elapsed() > ms(1000), "a short watch causes a relist");
                        break;
                    }
                    WatchItem::Broken(error) => panic!("the watch broke: {error}"),
                }
            }
        }
    }
}

fn version(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
}
