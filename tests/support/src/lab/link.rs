//! A bad link between one host and the switch: delay, loss and a rate, which can change while it carries traffic.
//!
//! Not every kernel has netem, so the frames pass through two TAP devices and this process.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use tun_tap::{Iface, Mode};

use super::host::run_everywhere;
use super::sandbox::in_namespace;
use super::wait::secs;
use super::{Host, words};

/// In frames. A TAP device drops what does not fit, and a whole TCP window can arrive at once.
const DEVICE_QUEUE: usize = 20_000;
const LARGEST_FRAME: usize = 2048;

/// What a link does to packets.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// Half of it passes in each direction.
    pub round_trip: Duration,
    /// The share of packets that is lost in each direction.
    pub loss: f64,
    /// In bits a second, from the host. Packets to all peers wait in one queue.
    pub uplink: Option<u32>,
    /// The same, to the host.
    pub downlink: Option<u32>,
    /// Under a rate, a packet that would wait longer for its turn is dropped.
    pub queue: Duration,
}

impl Shape {
    pub const CLEAN: Shape =
        Shape { round_trip: Duration::ZERO, loss: 0.0, uplink: None, downlink: None, queue: secs(1) };
    /// Unlike [`Host::black_out`], it does not tell the sender, whose TCP therefore backs off.
    pub const DOWN: Shape = Shape::lossy(1.0);

    pub const fn far(round_trip: Duration) -> Shape {
        Shape { round_trip, ..Shape::CLEAN }
    }

    pub const fn lossy(loss: f64) -> Shape {
        Shape { loss, ..Shape::CLEAN }
    }
}

/// Dropping it unplugs the host.
pub struct Link {
    host: Host,
    shapes: Arc<Mutex<Shapes>>,
}

struct Shapes {
    usual: Shape,
    by_peer: HashMap<Ipv4Addr, Shape>,
}

#[derive(Clone, Copy)]
enum Direction {
    Up,
    Down,
}

impl Link {
    /// Reroutes a host that has no such link yet. Its new connections use cubic, in both directions.
    pub fn insert(host: &Host, shape: Shape) -> Link {
        let number = host.ip.octets()[3];
        let open = |end: &str| Arc::new(Iface::without_packet_info(&format!("{end}{number}"), Mode::Tap).unwrap());
        let [near, far] = in_namespace(host.sandbox.init, "net", || ["near", "far"].map(open));

        let shapes = Arc::new(Mutex::new(Shapes { usual: shape, by_peer: HashMap::new() }));
        carry(near.clone(), far.clone(), Direction::Up, shapes.clone());
        carry(far, near, Direction::Down, shapes.clone());

        let rewire = format!(
            "ip link add wire{number} up type bridge
             ip link set near{number} txqueuelen {DEVICE_QUEUE} master wire{number} up
             ip link set far{number} txqueuelen {DEVICE_QUEUE} master switch up
             ip link set port{number} master wire{number}"
        );
        host.run(&["nsenter", "--target=1", "--net", "sh", "-ec", &rewire]);
        use_cubic(host);
        Link { host: host.clone(), shapes }
    }

    /// For every peer that has no shape of its own.
    pub fn set(&self, shape: Shape) {
        self.shapes.lock().unwrap().usual = shape;
    }

    /// For the IPv4 packets to and from one peer.
    pub fn set_towards(&self, peer: Ipv4Addr, shape: Shape) {
        self.shapes.lock().unwrap().by_peer.insert(peer, shape);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // Its threads end when their devices go.
        let unplug = format!("ip link delete near{0}; ip link delete far{0}", self.host.ip.octets()[3]);
        self.host.output(&["nsenter", "--target=1", "--net", "sh", "-c", &unplug]);
    }
}

/// Most nodes run cubic. The machine's default may be BBR, which shrugs off loss.
fn use_cubic(host: &Host) {
    run_everywhere(&host.sandbox, &words(&format!("ip route replace {} dev eth0 congctl cubic", host.ip)));
    host.run(&words("ip route replace 10.77.0.0/16 dev eth0 congctl cubic"));
}

impl Shapes {
    fn of(&self, frame: &[u8], direction: Direction) -> Shape {
        const IPV4: [u8; 2] = [0x08, 0x00];
        const ARP: [u8; 2] = [0x08, 0x06];
        let peer_offset = match direction {
            Direction::Up => 30,
            Direction::Down => 26,
        };
        match field(frame, 12) {
            // A real node asks only its own router, which is on this side of the trouble.
            Some(ARP) => Shape::CLEAN,
            Some(IPV4) => {
                let own = field::<4>(frame, peer_offset).and_then(|peer| self.by_peer.get(&Ipv4Addr::from(peer)));
                own.copied().unwrap_or(self.usual)
            }
            _ => self.usual,
        }
    }
}

fn field<const LENGTH: usize>(frame: &[u8], offset: usize) -> Option<[u8; LENGTH]> {
    frame.get(offset..)?.first_chunk().copied()
}

/// Carries one direction: one thread takes frames in, and another delivers each when it is due.
fn carry(from: Arc<Iface>, to: Arc<Iface>, direction: Direction, shapes: Arc<Mutex<Shapes>>) {
    let (inlet, frames) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = [0; LARGEST_FRAME];
        while let Ok(length) = from.recv(&mut buffer) {
            let _ = inlet.send(buffer[..length].to_vec());
        }
    });
    thread::spawn(move || {
        let mut wire = Wire { in_flight: BTreeMap::new(), accepted: 0, busy_until: Instant::now() };
        loop {
            match frames.recv_timeout(wire.until_next_arrival()) {
                Ok(frame) => {
                    let shape = shapes.lock().unwrap().of(&frame, direction);
                    wire.accept(frame, shape, direction);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            while let Some(frame) = wire.take_arrived() {
                // The other device may not be up yet.
                let _ = to.send(&frame);
            }
        }
    });
}

/// The frames on their way in one direction.
struct Wire {
    /// By time of arrival, and then in the order of sending.
    in_flight: BTreeMap<(Instant, u64), Vec<u8>>,
    accepted: u64,
    /// When the last frame in the queue will have been sent.
    busy_until: Instant,
}

impl Wire {
    fn accept(&mut self, frame: Vec<u8>, shape: Shape, direction: Direction) {
        let mut sent = Instant::now();
        let rate = match direction {
            Direction::Up => shape.uplink,
            Direction::Down => shape.downlink,
        };
        if let Some(rate) = rate {
            if self.busy_until > sent + shape.queue {
                return;
            }
            sent = sent.max(self.busy_until) + secs(frame.len() as u64 * 8) / rate;
            self.busy_until = sent;
        }
        if fastrand::f64() >= shape.loss {
            self.accepted += 1;
            self.in_flight.insert((sent + shape.round_trip / 2, self.accepted), frame);
        }
    }

    fn until_next_arrival(&self) -> Duration {
        let first = self.in_flight.keys().next();
        first.map_or(Duration::MAX, |(arrival, _)| arrival.saturating_duration_since(Instant::now()))
    }

    fn take_arrived(&mut self) -> Option<Vec<u8>> {
        let first = self.in_flight.first_entry()?;
        (first.key().0 <= Instant::now()).then(|| first.remove())
    }
}
