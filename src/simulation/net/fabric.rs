//! Every connection, and the packets that are on their way.

use std::collections::BTreeMap;
use std::task::Waker;
use std::time::Duration;

use tokio::time::Instant;

use super::endpoint::{NodeKind, Side};
use super::flow::{Ack, Flow, Transmission};
use super::link::{Link, LinkConditions};

const CLIENT_GO_PING_LIMIT: Duration = Duration::from_secs(45);
/// A little under a jumbo frame.
const LARGEST_PACKET: usize = 8950;

pub struct Fabric {
    pub conditions: LinkConditions,
    pub hosts: Vec<NetHost>,
    /// The host that has the floating address, for each kind of node.
    pub floating: [usize; 2],
    /// If there are any, that address is a balancer's, which picks one of these hosts for each connection.
    pub balanced: Vec<usize>,
    pub connections: BTreeMap<u64, TcpConnection>,
    pub packets: u64,
    /// When the proxy closed a connection that had been silent for so long that client-go would have too.
    pub given_up: Vec<Instant>,
    links: [Link; 2],
    events: BTreeMap<(Instant, u64), (u64, NetEvent)>,
    scheduled: u64,
    /// Woken when an event becomes the earliest.
    pub pump: Option<Waker>,
}

pub struct NetHost {
    pub round_trip: Duration,
    pub powered: bool,
    /// Its path drops every packet of more than [`LARGEST_PACKET`] bytes.
    pub drops_large: bool,
}

pub struct TcpConnection {
    pub node: NodeKind,
    pub host: usize,
    through_floating: bool,
    /// Indexed by the side that sends.
    pub flows: [Flow; 2],
    pub ends: [End; 2],
    /// A firewall on the way drops all its packets.
    pub forgotten: bool,
    /// When the node last had new bytes from it.
    pub last_read: Instant,
    /// Timers run only after a loss. Without one they would change nothing, and double the cost of a run.
    has_loss: bool,
}

#[derive(Clone, Copy, Default)]
pub struct End {
    /// Its program has let go of the socket.
    pub dropped: bool,
    /// Its kernel knows the connection no more.
    pub reset: bool,
    timer: Option<Instant>,
}

enum NetEvent {
    Packet { to: Side, sending: Option<Transmission>, ack: Ack },
    Reset { to: Side },
    Timer { of: Side },
}

impl TcpConnection {
    pub fn new(node: NodeKind, host: usize, through_floating: bool, round_trip: Duration) -> Self {
        let now = Instant::now();
        let flows = [Flow::new(round_trip, now), Flow::new(round_trip, now)];
        Self {
            node,
            host,
            through_floating,
            flows,
            ends: Default::default(),
            forgotten: false,
            last_read: now,
            has_loss: false,
        }
    }

    pub fn reset(&mut self, side: Side) {
        self.ends[side as usize].reset = true;
        let waiting = [self.flows[side as usize].writer.take(), self.flows[side.other() as usize].reader.take()];
        for waker in waiting.into_iter().flatten() {
            waker.wake();
        }
    }
}

impl Fabric {
    pub fn new(round_trips: &[Duration], rng: &mut fastrand::Rng) -> Self {
        Self {
            conditions: LinkConditions::default(),
            hosts: round_trips
                .iter()
                .map(|&round_trip| NetHost { round_trip, powered: true, drops_large: false })
                .collect(),
            floating: [0; 2],
            balanced: Vec::new(),
            connections: BTreeMap::new(),
            packets: 0,
            given_up: Vec::new(),
            links: [Link::new(rng.fork()), Link::new(rng.fork())],
            events: BTreeMap::new(),
            scheduled: 0,
            pump: None,
        }
    }

    pub fn add(&mut self, connection: TcpConnection) -> u64 {
        self.scheduled += 1;
        self.connections.insert(self.scheduled, connection);
        self.scheduled
    }

    pub fn release(&mut self, id: u64, side: Side) {
        let connection = self.connections.get_mut(&id).unwrap();
        connection.ends[side as usize].dropped = true;
        if (side, connection.node) == (Side::Node, NodeKind::Proxied)
            && connection.last_read.elapsed() >= CLIENT_GO_PING_LIMIT
        {
            self.given_up.push(Instant::now());
        }
        if connection.ends.iter().all(|end| end.dropped) {
            self.connections.remove(&id);
        }
    }

    /// When a packet that leaves now arrives, unless it is dropped.
    pub fn carry(&mut self, node: NodeKind, host: usize, to: Side, bytes: usize, now: Instant) -> Option<Instant> {
        self.packets += 1;
        if self.hosts[host].drops_large && bytes > LARGEST_PACKET {
            return None;
        }
        let crossed = self.links[node as usize].carry(&self.conditions, to, bytes, now)?;
        Some(crossed + self.hosts[host].round_trip / 2)
    }

    /// Handles all that is due, and returns when there will be more.
    pub fn advance(&mut self, now: Instant) -> Option<Instant> {
        loop {
            let earliest = self.events.first_entry()?;
            let at = earliest.key().0;
            if at > now {
                return Some(at);
            }
            let (id, event) = earliest.remove();
            self.handle(id, event, at, now);
        }
    }

    /// Sends what `from` may send, and sets its timer.
    pub fn transmit(&mut self, id: u64, from: Side, now: Instant) {
        let segment_size = self.conditions.segment_size();
        while let Some(connection) = self.connections.get_mut(&id).filter(|open| !open.ends[from as usize].reset) {
            let Some(sending) = connection.flows[from as usize].send(segment_size, now) else { break };
            let ack = connection.flows[from.other() as usize].ack;
            self.post(id, from.other(), NetEvent::Packet { to: from.other(), sending: Some(sending), ack }, now);
        }
        self.set_timers(id);
    }

    fn handle(&mut self, id: u64, event: NetEvent, at: Instant, now: Instant) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        match event {
            NetEvent::Reset { to } => connection.reset(to),
            NetEvent::Timer { of } => {
                if connection.ends[of as usize].timer.take_if(|timer| *timer == at).is_none() {
                    return;
                }
                let flow = &mut connection.flows[of as usize];
                if flow.deadline().is_some_and(|deadline| deadline <= now) {
                    flow.expire(now);
                }
                self.transmit(id, of, now);
            }
            NetEvent::Packet { to, sending, ack } => {
                let from = to.other();
                let taken_over =
                    connection.through_floating && self.floating[connection.node as usize] != connection.host;
                if to == Side::Server && !self.hosts[connection.host].powered && !taken_over {
                    connection.has_loss = true;
                    self.set_timers(id);
                    return;
                }
                let end = connection.ends[to as usize];
                if end.reset || (end.dropped && sending.is_some_and(|sending| sending.bytes > 0)) {
                    connection.reset(to);
                    self.post(id, from, NetEvent::Reset { to: from }, now);
                    return;
                }
                connection.flows[to as usize].acknowledge(ack, now);
                if let Some(sending) = sending {
                    if connection.flows[from as usize].arrive(sending) && to == Side::Node {
                        connection.last_read = now;
                    }
                    let ack = connection.flows[from as usize].ack;
                    self.post(id, from, NetEvent::Packet { to: from, sending: None, ack }, now);
                }
                self.transmit(id, to, now);
            }
        }
    }

    fn post(&mut self, id: u64, to: Side, event: NetEvent, now: Instant) {
        let TcpConnection { node, host, forgotten, .. } = self.connections[&id];
        let bytes = if let NetEvent::Packet { sending: Some(sending), .. } = &event { sending.bytes } else { 0 };
        match self.carry(node, host, to, bytes, now).filter(|_| !forgotten) {
            Some(arrival) => self.schedule(arrival, id, event),
            None => {
                if let Some(connection) = self.connections.get_mut(&id) {
                    connection.has_loss = true;
                }
                self.set_timers(id);
            }
        }
    }

    fn set_timers(&mut self, id: u64) {
        for side in [Side::Node, Side::Server] {
            let Some(connection) = self.connections.get_mut(&id).filter(|open| open.has_loss) else { return };
            connection.has_loss = !connection.flows.iter().all(Flow::is_settled);
            let end = &mut connection.ends[side as usize];
            if let Some(deadline) = connection.flows[side as usize].deadline()
                && !end.reset
                && end.timer.is_none_or(|timer| deadline < timer)
            {
                end.timer = Some(deadline);
                self.schedule(deadline, id, NetEvent::Timer { of: side });
            }
        }
    }

    fn schedule(&mut self, at: Instant, id: u64, event: NetEvent) {
        if self.events.first_key_value().is_none_or(|((earliest, _), _)| at < *earliest)
            && let Some(pump) = self.pump.take()
        {
            pump.wake();
        }
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), (id, event));
    }
}
