//! Every duration that the core uses, with its reason. Where a method takes a round trip, it is the measured one to the
//! backend in question, so that a far server is given the time that it needs.

use std::sync::Arc;
use std::time::Duration;

use crate::base::config::Config;
use crate::policy::load::Urgency;

/// Shorter than the API server's 90 s, so that no write races its closing of an idle connection.
pub const IDLE_LIMIT: Duration = Duration::from_secs(80);
/// A floating address that is not needed keeps no connection: its server has one from us already.
pub const SPARE_IDLE_LIMIT: Duration = Duration::from_secs(5);
/// A server must stay out of the list for this long before its watches leave. It outlasts one turn of servers that
/// overwrite each other's entries.
pub const DEPARTURE: Duration = Duration::from_secs(15);
/// It must also be missing from this many further reads. With few, each might fall in the same turn.
pub const CONFIRMING_READS: u32 = 6;
/// For this long after the list has gained an address, absence from it ends no watch: it may be naming the servers in
/// turn.
pub const UNSTEADY_LIST: Duration = Duration::from_secs(600);
/// The longest pause between requests to a server that will not tell its version, and to a floating address.
pub const VERSION_RETRY_LIMIT: Duration = Duration::from_secs(600);
/// How stale the remembered time of a backend's last handshake may be. Each refresh is a disk write.
const VERIFIED_PRECISION: Duration = Duration::from_secs(3600);
/// The wait for a renewal's next last resort, after one has been refused too. A client that is throttled tries once a
/// second, so this adds less than a tenth.
pub const LAST_RESORT_GAP: Duration = Duration::from_secs(13);
/// A backend is left for being slow only when it is this many times slower than a witness.
const SLOWER: u32 = 4;

#[derive(Clone)]
pub struct Timing(pub Arc<Config>);

impl Timing {
    fn patience(&self) -> Duration {
        self.0.check_patience
    }

    /// The pause between pings. The core also looks at its connections at least this often.
    pub fn ping_interval(&self, in_use: bool) -> Duration {
        if in_use { self.0.ping_interval } else { self.0.standby_ping_interval }
    }

    /// A ping that takes longer prompts a check, which costs little.
    pub fn ping_is_late(&self, round_trip: Duration) -> Duration {
        self.patience() / 4 + 2 * round_trip
    }

    /// A ping that takes longer may have been sent twice. Linux waits for at least 200 ms before it does that.
    pub fn ping_was_resent(&self, round_trip: Duration) -> Duration {
        self.patience() * 3 / 20 + 2 * round_trip
    }

    /// After this much silence, new requests prefer another connection.
    pub fn connection_is_avoided(&self, round_trip: Duration) -> Duration {
        self.patience() + 4 * round_trip
    }

    /// When no server is prompt, connections are replaced only after this much silence.
    pub fn general_silence(&self) -> Duration {
        3 * self.patience()
    }

    /// How long a connection may stay silent while its server is heard on others, before its watches are ended. After a
    /// `blip`, a brief outage of the whole link, its next retransmission may be as far off as the outage was long.
    pub fn connection_is_abandoned(&self, blip: Duration, round_trip: Duration) -> Duration {
        (2 * self.patience() + 4 * round_trip).max(blip * 3 / 2)
    }

    /// A server that was unheard for longer than this had more than a brief outage. Its connections' retransmissions
    /// are now so far apart that ending their watches costs less than waiting for one.
    pub fn longest_blip(&self, round_trip: Duration) -> Duration {
        self.check_timeout(round_trip) + self.patience()
    }

    /// A connection is blocked if its ping stays unanswered for this long while all others to its server are prompt.
    pub fn connection_is_blocked(&self, round_trip: Duration) -> Duration {
        3 * self.patience() + 4 * round_trip
    }

    /// A transfer that has stopped for this long, while the rest of its server's traffic flows, will not go on.
    pub fn transfer_has_stalled(&self) -> Duration {
        self.0.check_timeout + 2 * self.patience()
    }

    /// A request that has waited this long for its response prompts a check, and a ping of its connection.
    pub fn request_is_late(&self) -> Duration {
        2 * self.patience()
    }

    /// A server that is pinged, and unheard for longer than this, is not being heard steadily.
    pub fn contact_gap(&self, round_trip: Duration) -> Duration {
        self.0.ping_interval + self.patience() / 2 + 2 * round_trip
    }

    /// A connection this silent is closed even when no other works, as client-go's is.
    pub fn connection_is_dead(&self) -> Duration {
        self.0.silence_limit
    }

    /// A check that is unanswered for this long is followed by a ping, and by a check of the next backend.
    pub fn check_is_late(&self, round_trip: Duration) -> Duration {
        self.patience() / 10 + round_trip * 5 / 4
    }

    /// After this long a check is also tried on a new connection, if the fault may lie with the old one.
    pub fn connection_is_suspect(&self, round_trip: Duration) -> Duration {
        self.patience() / 4 + 3 * round_trip
    }

    /// No backend is left for not answering in less than this. A probe or a canary is suspect after as long.
    pub fn least_wait(&self, round_trip: Duration) -> Duration {
        self.patience() + round_trip
    }

    /// How long a server with watches may leave a check unanswered, unless those watches have just stopped short. Any
    /// server pauses for a second now and then, and a quiet watch loses nothing by waiting.
    pub fn least_wait_with_watches(&self, is_silent: bool, round_trip: Duration) -> Duration {
        self.patience().mul_f64(if is_silent { 1.4 } else { 2.0 }) + round_trip
    }

    /// The same for a silent server whose pings were already late. It outlasts four retransmissions on each connection.
    pub fn least_wait_when_late(&self, round_trip: Duration) -> Duration {
        4 * self.patience() + 4 * round_trip
    }

    /// A connection that has needed no ping for this long carries a steady stream.
    pub fn steady_stream(&self) -> Duration {
        2 * self.0.ping_interval
    }

    /// A stream that stopped up to this long before a check began may have stopped for the fault that it finds.
    pub fn stream_stop_counts(&self) -> Duration {
        self.0.canary_interval + self.patience()
    }

    /// The chance that a suspect gets after a witness has passed. It covers a new connection's first answer, and
    /// keeps the last server to recover from a shared fault from being taken for a failed one.
    pub fn second_chance(&self, round_trip: Duration) -> Duration {
        self.patience() / 2 + 3 * round_trip
    }

    /// How long a suspect must have left unanswered a probe that a witness answered in `witness_took`.
    pub fn stuck_after(&self, witness_took: Duration) -> Duration {
        (self.patience() * 2 / 5).max(witness_took * SLOWER)
    }

    /// A slow etcd fails checks at random, so only a witness that is quicker than this is free of the fault.
    pub fn prompt_witness(&self) -> Duration {
        self.patience()
    }

    /// Answers that took longer have waited out an outage, and say nothing of storage's pace.
    pub fn slowest_usual_storage(&self) -> Duration {
        3 * self.patience()
    }

    /// While storage is slow for all, a check is late after this. `usual` is how long a sound server takes.
    pub fn slow_check_is_late(&self, usual: Duration) -> Duration {
        usual * 5 / 4
    }

    /// While storage is slow for all, a server that leaves a check unanswered for this long has none.
    pub fn slow_check_is_stuck(&self, usual: Duration) -> Duration {
        usual * 3
    }

    /// While storage is slow for all, how long a backend with watches goes unprobed. The canary needs a renewal, and
    /// would come too late.
    pub fn slow_probe_interval(&self) -> Duration {
        self.0.probe_interval / 4
    }

    /// A backend that has failed for this long, and renewed nothing, is left even for a slow witness.
    pub fn suspicion_lasts(&self) -> Duration {
        2 * self.0.check_timeout
    }

    /// How long a check that has failed waits for a witness.
    pub fn witness_wait(&self, round_trip: Duration) -> Duration {
        self.patience() + 2 * round_trip
    }

    /// A check that takes longer has failed. A new connection takes four round trips, and the answer a fifth.
    pub fn check_timeout(&self, round_trip: Duration) -> Duration {
        self.0.check_timeout + 5 * round_trip
    }

    /// Writes and responses are cut when their server has been unheard for the first of these, and a witness has been
    /// answering for the second. A floating address takes about as long to move, which cuts a direct connection.
    pub fn cut_after(&self, is_lossy: bool) -> (Duration, Duration) {
        (self.0.check_timeout * if is_lossy { 4 } else { 1 }, 3 * self.patience())
    }

    /// A relayed connection is cut once its backend has failed for this long, even if that still answers. Its watches
    /// are deaf, and cannot be ended alone.
    pub fn relay_is_cut(&self) -> Duration {
        3 * self.0.check_timeout
    }

    /// The least time between full checks. It is longer for evidence that could be faked, such as a failed request.
    pub fn check_gap(&self, urgency: Urgency) -> Duration {
        if urgency == Urgency::Routine { 2 * self.patience() } else { self.patience() / 4 }
    }

    pub fn canary_gap(&self) -> Duration {
        self.0.canary_interval
    }

    /// How long a backend may go with no sign of health before it is probed.
    pub fn probe_interval(&self, matters: bool) -> Duration {
        if matters { self.0.probe_interval } else { self.0.standby_probe_interval }
    }

    /// The pause after a failed check, doubled for each failure after the first.
    pub fn retry(&self, failures: u32, limit: Duration) -> Duration {
        self.patience().saturating_mul(1 << failures.saturating_sub(1).min(16)).min(limit)
    }

    /// The longest pause after a failed check, for a backend that still has our requests because no other works.
    pub fn retry_limit_in_use(&self) -> Duration {
        self.0.probe_interval.min(self.0.check_timeout)
    }

    pub fn verified_precision(&self) -> Duration {
        VERIFIED_PRECISION.min(self.0.forget_after / 4)
    }
}
