//! Whether the caller on a relayed connection may be waiting for an answer, judged by when bytes pass and how many.
//!
//! A watch's event looks like an answer. So where there may be a watch, only an answer that comes far too soon to be
//! chance counts, and any other request is taken to run for as long as an API server allows.

use std::time::Duration;

use tokio::time::Instant;

/// An API server ends a write after 34 s.
const LONGEST_WRITE: Duration = Duration::from_secs(35);
/// HTTP/2's pings, window updates and resets are no larger, TLS included.
const CONTROL_BYTES: u64 = 64;
/// A TLS record with one window update, and with two. client-go sends one for each stream as it reads.
const WINDOW_UPDATES: [u64; 2] = [35, 48];
/// So few sizes can be made of this many that a request seldom has one of them.
const MOST_WINDOW_UPDATES: u64 = 6;
/// Reads that are this close together are parts of one message.
const SAME_MESSAGE: Duration = Duration::from_millis(1);
const PROMPT: Duration = Duration::from_millis(100);
/// A prompt answer counts if no event had come for this many times its delay, and at least for a second.
const UNLIKELY: u32 = 50;
/// After a slow answer, the time for those to requests that were sent together with it.
const SETTLE: Duration = Duration::from_millis(1300);
/// The handshakes of TLS and HTTP/2 hide whether a request that was sent in this time has been answered.
const OPENING: Duration = Duration::from_millis(300);
/// How long such a request is taken to run: as long as a webhook may take, or half that if the server has spoken since.
const FIRST_REQUEST: Duration = Duration::from_secs(10);

pub struct CallerWait {
    opened: Instant,
    from_caller: Burst,
    from_server: Burst,
    /// Requests, less the server's messages that followed them.
    unanswered: u32,
    last_request: Instant,
    /// The first request since the server's last message.
    ignored_since: Option<Instant>,
    last_message: Instant,
    /// The last request that was not seen to be answered promptly.
    last_slow_request: Option<Instant>,
    last_slow_answer: Option<Instant>,
    /// The last message that no request had asked for.
    last_event: Option<Instant>,
}

struct Burst {
    last: Instant,
    bytes: u64,
}

impl Burst {
    /// Returns whether these bytes make it more than a control frame.
    fn grows_into_message(&mut self, bytes: u64, now: Instant) -> bool {
        let before = if now - self.last > SAME_MESSAGE { 0 } else { self.bytes };
        *self = Self { last: now, bytes: before + bytes };
        before <= CONTROL_BYTES && self.bytes > CONTROL_BYTES
    }
}

impl CallerWait {
    pub fn new(now: Instant) -> Self {
        Self {
            opened: now,
            from_caller: Burst { last: now, bytes: 0 },
            from_server: Burst { last: now, bytes: 0 },
            unanswered: 0,
            last_request: now,
            ignored_since: None,
            last_message: now,
            last_slow_request: None,
            last_slow_answer: None,
            last_event: None,
        }
    }

    pub fn caller_sent(&mut self, bytes: u64, now: Instant) {
        if now < self.last_message + PROMPT && are_window_updates(bytes) {
            return self.from_caller.last = now;
        }
        if !self.from_caller.grows_into_message(bytes, now) {
            return;
        }
        // What the server sends next is no longer part of its last message.
        self.from_server.bytes = 0;
        self.ignored_since.get_or_insert(now);
        if now < self.opened + OPENING {
            return;
        }
        if now > self.last_request + LONGEST_WRITE {
            self.unanswered = 0;
        }
        if self.unanswered > 0 {
            self.last_slow_request = Some(now);
        }
        self.unanswered = self.unanswered.saturating_add(1);
        self.last_request = now;
    }

    pub fn server_sent(&mut self, bytes: u64, now: Instant) {
        let is_new = self.from_server.grows_into_message(bytes, now);
        if self.from_server.bytes > CONTROL_BYTES {
            self.last_message = now;
            self.ignored_since = None;
            self.from_caller.bytes = 0;
        }
        if !is_new || now < self.opened + OPENING {
            return;
        }
        let Some(left) = self.unanswered.checked_sub(1) else { return self.last_event = Some(now) };
        self.unanswered = left;
        let delay = (now - self.last_request).max(PROMPT / 5);
        if delay > PROMPT || self.last_event.is_some_and(|event| self.last_request - event < delay * UNLIKELY) {
            self.last_slow_request = Some(self.last_request);
            self.last_slow_answer = Some(now);
        }
    }

    /// Until when the caller may be waiting, unless more bytes pass.
    pub fn ends(&self) -> Instant {
        let has_spoken = self.last_message >= self.opened + OPENING;
        let first = self.opened + if has_spoken { FIRST_REQUEST / 2 } else { FIRST_REQUEST };
        let unanswered = (self.unanswered > 0).then_some(self.last_request);
        let request = unanswered.max(self.last_event.and(self.last_slow_request));
        [request.map(|at| at + LONGEST_WRITE), self.last_slow_answer.map(|at| at + SETTLE)]
            .into_iter()
            .flatten()
            .fold(first, Instant::max)
    }

    /// Whether the caller is surely waiting: nothing has come since its last request.
    pub fn is_certain(&self) -> bool {
        self.ignored_since.is_some()
    }

    /// Since when the server has owed the caller something, at most.
    pub fn silent_since(&self) -> Instant {
        self.ignored_since.unwrap_or(self.last_message)
    }

    pub fn last_caller_byte(&self) -> Instant {
        self.from_caller.last
    }
}

fn are_window_updates(bytes: u64) -> bool {
    let [one, two] = WINDOW_UPDATES;
    (1..=MOST_WINDOW_UPDATES).any(|records| (0..=records).any(|twos| bytes == twos * two + (records - twos) * one))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_updates_of_busy_watches_are_no_request_and_a_write_among_them_is_one() {
        let mut now = Instant::now();
        let mut wait = CallerWait::new(now);
        for reads in [&[48, 35, 35][..], &[118], &[70, 48]].repeat(100) {
            now += PROMPT;
            wait.server_sent(12_000, now);
            for bytes in reads {
                wait.caller_sent(*bytes, now);
            }
        }
        assert!(wait.ends() < now && !wait.is_certain());
        wait.caller_sent(48, now);
        wait.caller_sent(300, now);
        wait.server_sent(12_000, now + PROMPT / 10);
        assert_eq!(wait.ends(), now + LONGEST_WRITE);
    }
}
