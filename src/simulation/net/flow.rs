//! One direction of a TCP connection, at both of its ends: buffers, the congestion window and retransmission.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tokio::time::Instant;

use super::link::SEGMENT;
use crate::simulation::clock::{ms, secs};

// Linux's defaults.
const FIRST_WINDOW: usize = 10 * SEGMENT;
const LEAST_BUFFER: usize = 64 << 10;
const MOST_BUFFER: usize = 4 << 20;
const LEAST_TIMEOUT: Duration = ms(200);
const MOST_TIMEOUT: Duration = secs(120);

/// One transmission of a segment.
#[derive(Clone, Copy)]
pub struct Transmission {
    sequence: u64,
    /// Counts the flow's transmissions, repeats too.
    serial: u64,
    pub bytes: usize,
}

/// What the receiver has received. Every packet in the other direction carries it.
#[derive(Clone, Copy, Default)]
pub struct Ack {
    /// All segments before this one.
    next: u64,
    latest_serial: u64,
}

struct Segment {
    /// Empty for the FIN.
    data: Bytes,
    state: SegmentState,
    arrived: bool,
}

/// What the sender knows of a segment.
#[derive(Clone, Copy, PartialEq)]
enum SegmentState {
    Due,
    InFlight { serial: u64, since: Instant },
    Acknowledged,
}

pub struct Flow {
    unsent: BytesMut,
    /// `TCP_NOTSENT_LOWAT`.
    pub unsent_limit: Option<usize>,
    closing: bool,
    segments: VecDeque<Segment>,
    first_sequence: u64,
    serial: u64,
    window: usize,
    threshold: usize,
    /// Losses among the transmissions up to this one have already shrunk the window.
    shrunk_at: u64,
    /// How long the window has been full since the last loss.
    growing_for: Duration,
    round_trip: Duration,
    scatter: Duration,
    timeouts: u32,
    probed: bool,
    waiting_since: Instant,
    pub writer: Option<Waker>,

    pub ack: Ack,
    pub readable: VecDeque<Bytes>,
    pub reader: Option<Waker>,
}

impl Flow {
    pub fn new(round_trip: Duration, now: Instant) -> Self {
        Self {
            unsent: BytesMut::new(),
            unsent_limit: None,
            closing: false,
            segments: VecDeque::new(),
            first_sequence: 0,
            serial: 0,
            window: FIRST_WINDOW,
            threshold: MOST_BUFFER,
            shrunk_at: 0,
            growing_for: Duration::ZERO,
            round_trip,
            scatter: round_trip / 2,
            timeouts: 0,
            probed: false,
            waiting_since: now,
            writer: None,
            ack: Ack::default(),
            readable: VecDeque::new(),
            reader: None,
        }
    }

    /// Takes as much as the send buffer has room for.
    pub fn write(&mut self, data: &[u8]) -> usize {
        let held = self.unsent.len() + self.segments.iter().map(|segment| segment.data.len()).sum::<usize>();
        let room = (2 * self.window).clamp(LEAST_BUFFER, MOST_BUFFER).saturating_sub(held);
        let is_held_back = self.unsent_limit.is_some_and(|limit| self.unsent.len() >= limit);
        let taken = if is_held_back { 0 } else { data.len().min(room) };
        self.unsent.extend_from_slice(&data[..taken]);
        taken
    }

    pub fn close(&mut self) {
        self.closing = true;
    }

    /// The next segment that the window allows.
    pub fn send(&mut self, segment_size: usize, now: Instant) -> Option<Transmission> {
        if self.segments.is_empty() && (self.closing || !self.unsent.is_empty()) {
            if now > self.waiting_since + self.timeout() {
                self.window = self.window.min(FIRST_WINDOW);
            }
            self.waiting_since = now;
        }
        let room = self.window.saturating_sub(self.in_flight().map(|segment| segment.data.len().max(SEGMENT)).sum());
        if room < SEGMENT {
            return None;
        }
        let index = self.segments.iter().position(|segment| segment.state == SegmentState::Due).or_else(|| {
            let data = self.unsent.split_to(self.unsent.len().min(segment_size).min(room)).freeze();
            (!data.is_empty() || std::mem::take(&mut self.closing)).then(|| {
                self.segments.push_back(Segment { data, state: SegmentState::Due, arrived: false });
                self.segments.len() - 1
            })
        })?;
        self.serial += 1;
        let segment = &mut self.segments[index];
        segment.state = SegmentState::InFlight { serial: self.serial, since: now };
        Some(Transmission {
            sequence: self.first_sequence + index as u64,
            serial: self.serial,
            bytes: segment.data.len(),
        })
    }

    /// Returns whether the reader has more to read.
    pub fn arrive(&mut self, sending: Transmission) -> bool {
        self.ack.latest_serial = self.ack.latest_serial.max(sending.serial);
        let Some(index) = sending.sequence.checked_sub(self.first_sequence) else { return false };
        self.segments[index as usize].arrived = true;
        let before = self.ack.next;
        let undelivered = self.segments.iter().skip((before - self.first_sequence) as usize);
        for segment in undelivered.take_while(|segment| segment.arrived) {
            self.readable.push_back(segment.data.clone());
            self.ack.next += 1;
        }
        let has_more = self.ack.next > before;
        if has_more && let Some(reader) = self.reader.take() {
            reader.wake();
        }
        has_more
    }

    /// Selective acknowledgement: whatever was sent before the latest arrival, and has not arrived, is lost.
    pub fn acknowledge(&mut self, ack: Ack, now: Instant) {
        let mut gained = 0;
        for (sequence, segment) in (self.first_sequence..).zip(&mut self.segments) {
            match segment.state {
                SegmentState::InFlight { serial, since } if serial <= ack.latest_serial => {
                    if serial == ack.latest_serial {
                        self.scatter = (self.scatter * 3 + self.round_trip.abs_diff(now - since)) / 4;
                        self.round_trip = (self.round_trip * 7 + (now - since)) / 8;
                    }
                    if !segment.arrived {
                        segment.state = SegmentState::Due;
                        if serial > self.shrunk_at {
                            self.threshold = (self.window * 7 / 10).max(2 * SEGMENT);
                            self.window = self.threshold;
                            self.shrunk_at = self.serial;
                            self.growing_for = Duration::ZERO;
                        }
                        continue;
                    }
                }
                SegmentState::InFlight { .. } | SegmentState::Due if sequence < ack.next => {}
                _ => continue,
            }
            segment.state = SegmentState::Acknowledged;
            gained += segment.data.len().max(SEGMENT);
        }
        while self.first_sequence < ack.next {
            self.segments.pop_front();
            self.first_sequence += 1;
            if let Some(writer) = self.writer.take() {
                writer.wake();
            }
        }
        if gained > 0 {
            let waited = now - std::mem::replace(&mut self.waiting_since, now);
            self.timeouts = 0;
            self.probed = false;
            // A window that is not being filled does not grow.
            if !self.unsent.is_empty() || self.window < FIRST_WINDOW {
                self.grow(gained, waited);
            }
        }
    }

    /// When the sender will act if it hears nothing.
    pub fn deadline(&self) -> Option<Instant> {
        let wait = if self.may_probe() { self.timeout().min(2 * self.round_trip + ms(2)) } else { self.timeout() };
        (!self.segments.is_empty()).then(|| self.waiting_since + wait)
    }

    /// First the tail is sent again. After that the window collapses, and each wait is twice the last.
    pub fn expire(&mut self, now: Instant) {
        let in_flight = |segment: &&mut Segment| matches!(segment.state, SegmentState::InFlight { .. });
        self.waiting_since = now;
        if self.may_probe() {
            self.probed = true;
            if let Some(tail) = self.segments.iter_mut().rfind(in_flight) {
                tail.state = SegmentState::Due;
            }
            return;
        }
        if self.timeouts == 0 {
            self.threshold = (self.window * 7 / 10).max(2 * SEGMENT);
        }
        self.timeouts += 1;
        self.window = SEGMENT;
        self.growing_for = Duration::ZERO;
        self.shrunk_at = self.serial;
        for segment in self.segments.iter_mut().filter(in_flight) {
            segment.state = SegmentState::Due;
        }
        if let Some(head) = self.segments.front_mut() {
            head.state = SegmentState::Due;
        }
    }

    pub fn is_settled(&self) -> bool {
        self.segments.is_empty()
    }

    /// Slow start, and then CUBIC, which is never slower than a segment each round trip.
    fn grow(&mut self, gained: usize, waited: Duration) {
        if self.window < self.threshold {
            self.window += gained;
            return;
        }
        self.growing_for += waited;
        let peak = (self.threshold / SEGMENT) as f64 / 0.7;
        let past_peak = (self.growing_for + self.round_trip).as_secs_f64() - (peak * 0.3 / 0.4).cbrt();
        let target = ((peak + 0.4 * past_peak.powi(3)) * SEGMENT as f64) as usize;
        let step = target.saturating_sub(self.window).min(self.window / 2).max(SEGMENT);
        self.window += gained * step / self.window;
    }

    fn may_probe(&self) -> bool {
        self.timeouts == 0 && !self.probed && self.in_flight().nth(1).is_some()
    }

    fn timeout(&self) -> Duration {
        ((self.round_trip + LEAST_TIMEOUT.max(4 * self.scatter)) * (1 << self.timeouts.min(10))).min(MOST_TIMEOUT)
    }

    fn in_flight(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|segment| matches!(segment.state, SegmentState::InFlight { .. }))
    }
}
