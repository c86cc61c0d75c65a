//! The Prometheus metrics. Counters and histograms live here; gauges are read from the proxy at each scrape.

use prometheus::core::Collector;
use prometheus::{CounterVec, GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, Opts, Registry, TextEncoder};

use super::record::{BudgetState, LeaseRequest, Outcome};
use super::route::{Route, WatchdogCounters};
use super::status::Status;
use crate::k8s::budget::Usage;
use crate::policy::skew::PassedOver;

pub const BUCKETS: [f64; 15] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 60.0];
const METHODS: [&str; 5] = ["GET", "PUT", "POST", "PATCH", "DELETE"];

pub struct Metrics {
    requests: HistogramVec,
    attempts: HistogramVec,
    pub hedges: IntCounterVec,
    pub retries: IntCounterVec,
    pub refused: IntCounterVec,
    pub relay_closed: IntCounterVec,
}

/// What a scrape needs besides the [`Status`].
pub struct Readings {
    pub credential_errors: u64,
    pub config_errors: u64,
    pub own_requests: u64,
    /// Empty if there is no watchdog.
    pub tally: WatchdogCounters,
    pub tasks: usize,
    pub shares: [Usage; 3],
    pub started: jiff::Timestamp,
    /// Each backend, and whether it is passed over for its version.
    pub passed_over: Vec<(std::net::SocketAddr, Option<PassedOver>)>,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let histogram = |name, help, labels| {
            HistogramVec::new(HistogramOpts::from(opts(name, help)).buckets(BUCKETS.into()), labels)
        };
        let this = Self {
            requests: histogram(
                "lease_request_duration_seconds",
                "The client's lease requests.",
                &["method", "result"],
            )?,
            attempts: histogram("lease_attempt_duration_seconds", "The attempts of those requests.", &["outcome"])?,
            hedges: IntCounterVec::new(opts("hedges_total", "Lease attempts after the first."), &["reason", "result"])?,
            retries: IntCounterVec::new(
                opts("retries_total", "Other requests that moved."),
                &["class", "reason", "result"],
            )?,
            refused: IntCounterVec::new(opts("refused_total", "Callers that the proxy turned away."), &["reason"])?,
            relay_closed: IntCounterVec::new(
                opts("relay_closed_total", "Relayed connections that the proxy closed."),
                &["reason"],
            )?,
        };
        for reason in ["failed", "drained", "limit", "no_backend"] {
            this.relay_closed.with_label_values(&[reason]);
        }
        // A series that appears only with its first event hides that event from `rate`.
        for result in ["ok", "conflict", "error", "cancelled"] {
            this.requests.with_label_values(&["PUT", result]);
        }
        this.attempts.with_label_values(&["won"]);
        for labels in [["slow", "won"], ["slow", "lost"], ["error", "won"], ["error", "lost"]] {
            this.hedges.with_label_values(&labels);
        }
        for class in ["watch", "read", "write", "stream"] {
            for reason in ["error", "status", "demoted"] {
                for result in ["ok", "failed"] {
                    this.retries.with_label_values(&[class, reason, result]);
                }
            }
        }
        for reason in ["handshake", "connections", "requests", "headers", "body"] {
            this.refused.with_label_values(&[reason]);
        }
        Ok(this)
    }

    pub fn observe(&self, lease: &LeaseRequest) {
        let method = METHODS.into_iter().find(|method| *method == lease.method).unwrap_or("other");
        let result = match lease.status {
            Some(200..300) => "ok",
            Some(409) => "conflict",
            Some(_) => "error",
            None => "cancelled",
        };
        self.requests.with_label_values(&[method, result]).observe(lease.latency_ms / 1e3);
        for attempt in &lease.attempts {
            let outcome = match attempt.outcome {
                Outcome::Won => "won",
                Outcome::Answered => "answered",
                Outcome::Failed => "failed",
                Outcome::Cancelled => "cancelled",
                Outcome::TimedOut => "timed_out",
            };
            self.attempts.with_label_values(&[outcome]).observe(attempt.latency_ms / 1e3);
        }
    }

    /// Builds a new registry for each scrape, so that a forgotten backend's series disappear.
    pub fn render(&self, status: &Status, readings: &Readings) -> prometheus::Result<String> {
        let registry = Registry::new();
        let kept: [Box<dyn Collector>; 6] = [
            Box::new(self.requests.clone()),
            Box::new(self.attempts.clone()),
            Box::new(self.hedges.clone()),
            Box::new(self.retries.clone()),
            Box::new(self.refused.clone()),
            Box::new(self.relay_closed.clone()),
        ];
        for collector in kept {
            registry.register(collector)?;
        }
        let gauges = |name, help, labels: &[&str]| {
            let gauges = GaugeVec::new(opts(name, help), labels)?;
            registry.register(Box::new(gauges.clone())).map(|()| gauges)
        };
        let counters = |name, help, labels: &[&str]| {
            let counters = IntCounterVec::new(opts(name, help), labels)?;
            registry.register(Box::new(counters.clone())).map(|()| counters)
        };
        let unix = |time: Option<jiff::Timestamp>| time.map_or(0.0, |time| time.as_duration().as_secs_f64());
        let renewed = unix(status.last_renewal.as_ref().map(|renewal| renewal.time));
        let watches = status.backends.iter().map(|backend| backend.watches).sum::<usize>() as f64;
        let discovery_age = status.discovery_age_seconds.unwrap_or(status.uptime_seconds);
        for (name, help, value) in [
            ("last_renewal_timestamp_seconds", "When the client last renewed a Lease; 0 before the first.", renewed),
            ("open_watches", "Callers' open watches.", watches),
            (
                "discovery_age_seconds",
                "Since the list of API servers was last read, or since the start.",
                discovery_age,
            ),
            (
                "client_certificate_expiry_timestamp_seconds",
                "When it expires; 0 with none.",
                unix(status.certificate_expires),
            ),
            ("start_time_seconds", "When the serving process started.", unix(Some(readings.started))),
            ("tasks", "Tasks in the serving process. Steady growth is a leak.", readings.tasks as f64),
            ("client_bypassing", "1 if the client has stopped using the proxy.", f64::from(status.bypassed)),
            ("drill", "1 while a drill stages a fault.", f64::from(status.drill.as_ref().is_some_and(|it| it.running))),
        ] {
            gauges(name, help, &[])?.with_label_values::<&str>(&[]).set(value);
        }
        for (name, help, value) in [
            ("journal_dropped_records_total", "Records that could not be written.", status.dropped_records),
            ("log_dropped_lines_total", "Lines that standard error did not take.", status.dropped_log_lines),
            ("restarts_total", "Restarts of the serving process, or of the whole proxy.", status.restarts),
            ("own_requests_total", "Probes, canaries and discovery.", readings.own_requests),
        ] {
            counters(name, help, &[])?.with_label_values::<&str>(&[]).inc_by(value);
        }
        let errors = counters("reload_errors_total", "Changes on disk that could not be applied.", &["what"])?;
        errors.with_label_values(&["credentials"]).inc_by(readings.credential_errors);
        errors.with_label_values(&["config"]).inc_by(readings.config_errors);
        let buffered = gauges("buffered_bytes", "Memory that counts against callers' budget.", &["caller"])?;
        let let_go = counters("responses_let_go_total", "Unread responses cut to stay within it.", &["caller"])?;
        for share in &readings.shares {
            buffered.with_label_values(&[share.name]).set(share.bytes as f64);
            let_go.with_label_values(&[share.name]).inc_by(share.let_go);
        }
        if let Some(budget) = status.load_budget {
            let left = gauges("load_budget_requests", "What is left of the load budget.", &[])?;
            left.with_label_values::<&str>(&[]).set(budget.left as f64);
            let states = gauges("load_budget_state", "1 for the load budget's current state.", &["state"])?;
            for state in BudgetState::ALL {
                states.with_label_values(&[state.name()]).set(f64::from(state == budget.state));
            }
        }
        register_build(&registry)?;
        register_routes(&registry, &readings.tally)?;
        let states = gauges("backend_state", "1 for each backend's current state.", &["backend", "state"])?;
        let active = gauges("backend_active", "1 for the backend that takes new requests.", &["backend"])?;
        let relayed = gauges("relay_connections", "Open connections through the relay's port.", &["backend"])?;
        let bytes = counters("relay_bytes_total", "What has passed through that port.", &["to"])?;
        let relay = status.relay.as_ref();
        bytes.with_label_values(&["servers"]).inc_by(relay.map_or(0, |relay| relay.bytes_to_servers));
        bytes.with_label_values(&["callers"]).inc_by(relay.map_or(0, |relay| relay.bytes_to_callers));
        for backend in &status.backends {
            let open = relay.and_then(|relay| relay.connections.get(&backend.address));
            relayed.with_label_values(&[&backend.address]).set(open.map_or(0.0, |open| *open as f64));
            states.with_label_values(&[backend.address.as_str(), backend.state.name()]).set(1.0);
            active.with_label_values(&[&backend.address]).set(f64::from(backend.active));
        }
        let help = "1 for a backend that is passed over for its version.";
        let passed_over = gauges("backend_passed_over", help, &["backend", "reason"])?;
        for (backend, why) in &readings.passed_over {
            for reason in PassedOver::NAMES {
                let holds = why.is_some_and(|why| why.name() == reason);
                passed_over.with_label_values(&[&backend.to_string(), reason]).set(f64::from(holds));
            }
        }
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}

/// The page that the watchdog serves while it holds the metrics port.
pub fn watchdog_page(tally: &WatchdogCounters) -> prometheus::Result<String> {
    let registry = Registry::new();
    register_build(&registry)?;
    register_routes(&registry, tally)?;
    TextEncoder::new().encode_to_string(&registry.gather())
}

pub fn register_build(registry: &Registry) -> prometheus::Result<()> {
    let build = GaugeVec::new(opts("build_info", "The running version."), &["version", "build"])?;
    build.with_label_values(&[crate::base::version::RELEASE, crate::base::version::BUILD]).set(1.0);
    registry.register(Box::new(build))
}

fn register_routes(registry: &Registry, watchdog: &WatchdogCounters) -> prometheus::Result<()> {
    let current = GaugeVec::new(opts("route", "1 for the way that the client takes to the API."), &["route"])?;
    let spent = CounterVec::new(opts("route_seconds_total", "Time that it has spent on each."), &["route"])?;
    for route in Route::ALL {
        let seconds = watchdog.seconds.get(&route).map_or(0.0, |seconds| seconds.max(0.0));
        current.with_label_values(&[route.name()]).set(f64::from(watchdog.route == Some(route)));
        spent.with_label_values(&[route.name()]).inc_by(seconds);
    }
    registry.register(Box::new(current))?;
    registry.register(Box::new(spent))
}

pub fn opts(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("leasegate")
}
