//! Every tunable, with its default.

use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use arc_swap::ArcSwap;
use serde_json::Value;

/// The settings in force, replaced whole when the file changes.
pub type Live = Arc<ArcSwap<Config>>;

macro_rules! tunables {
    ($($(#[doc = $doc:literal])+ $name:ident: $type:ty = $default:expr, $range:expr;)+) => {
        #[derive(Clone, Debug, PartialEq)]
        pub struct Config {
            $($(#[doc = $doc])+ pub $name: $type,)+
        }

        impl Default for Config {
            fn default() -> Self {
                Self { $($name: $default,)+ }
            }
        }

        impl Config {
            /// Returns false for an unknown key.
            fn set(&mut self, key: &str, value: &Value) -> anyhow::Result<bool> {
                match key {
                    $(stringify!($name) => self.$name = within(value, $range)?,)+
                    _ => return Ok(false),
                }
                Ok(true)
            }

            /// These settings as a config file, each with its explanation.
            pub fn to_yaml(&self) -> String {
                [$(format!(concat!($("#", $doc, "\n",)+ "{}: {}\n"), stringify!($name), self.$name.show()),)+].join("\n")
            }
        }
    };
}

tunables! {
    /// The least time that a lease request waits before it is also sent to the next backend.
    hedge_delay_min: Duration = ms(50), TIME;
    /// How long a lease request with no `?timeout=` may take.
    lease_deadline: Duration = secs(10), TIME;
    /// How long any other request with no `?timeout=` may wait for its response headers.
    request_deadline: Duration = secs(60), TIME;
    /// No watch is ended younger than this: client-go relists after one that lasts under a second.
    watch_min_age: Duration = ms(1500), TIME_OR_ZERO;
    /// For TCP and TLS together. Long enough to outlast a blink of the node's own link.
    connect_timeout: Duration = secs(10), TIME;

    /// Between HTTP/2 pings on a connection that is in use.
    ping_interval: Duration = secs(1), TIME;
    /// Between pings on any other connection.
    standby_ping_interval: Duration = secs(15), TIME;
    /// A connection this silent is closed even when no other works. It matches client-go.
    silence_limit: Duration = secs(45), TIME;
    /// How long a backend that is active, recovering or carrying watches goes unprobed. A renewal counts as a probe.
    probe_interval: Duration = secs(15), TIME;
    /// Between probes of the others. An API server closes a connection that is idle for 90 s.
    standby_probe_interval: Duration = secs(60), TIME;
    /// No backend is left for being unanswered for less than this, to which its measured round trip is added.
    check_patience: Duration = secs(1), TIME;
    /// A check that takes longer has failed, and writes are cut after this much silence. `/readyz` can take 4 s.
    check_timeout: Duration = secs(5), TIME;
    /// How long a new or returning backend must stay good before it is preferred. Relapses double it, up to eightfold.
    recovery_time: Duration = secs(20), TIME_OR_ZERO;
    /// Each node adds its own part of this to `recovery_time`, so that a fleet arrives gradually.
    recovery_spread: Duration = secs(40), TIME_OR_ZERO;
    /// For this long after a server starts, watches open on an older one if that works: the new one's cache does not
    /// reach back to a quiet watch's last version until a bookmark has moved that on, and its 410 causes a relist.
    /// When several servers restart in turn, each node keeps to its own order instead.
    watch_warmup: Duration = secs(180), TIME_OR_ZERO;
    /// Whether to check, after a renewal, that the backends carrying watches have seen it.
    canary: bool = true, false..=true;
    /// The least time between canaries.
    canary_interval: Duration = secs(2), TIME;

    /// How much the proxy may add to the servers' work in one burst, in requests. A new connection counts as three.
    load_budget: u64 = 40, 20..=100_000;
    /// While all is calm, that budget gains one request in this time. In trouble it takes ten times as long.
    load_budget_refill: Duration = ms(500), TIME;

    /// Whether to ask the cluster for its API servers and its drains.
    discovery: bool = true, false..=true;
    /// Between reads of the cluster's list of API servers, and between name lookups. A failure or a drain prompts both.
    discovery_interval: Duration = secs(45), TIME;
    /// A departed backend that has not worked for this long is forgotten.
    forget_after: Duration = secs(7 * 86_400), TIME;
    /// How many departed backends are remembered.
    max_departed: u64 = 16, 1..=256;
    /// The watches of a drained backend end at random moments within this time.
    drain_spread: Duration = secs(3), TIME_OR_ZERO;
    /// No drain lasts longer unless it is renewed, so that a forgotten one ends.
    drain_limit: Duration = secs(2 * 3600), TIME;
    /// Between tries to read the cluster's drains while that is denied.
    drain_retry_interval: Duration = secs(60), TIME;

    /// The journal's size on disk: two weeks of one node. An eighth of it is set aside for strangers.
    journal_bytes: u64 = 64 * MIB, 16 * KIB..=1024 * 1024 * MIB;
    /// Between looks at the credentials and this file.
    reload_interval: Duration = secs(2), TIME;
    /// A client that has renewed through the proxy, and then sends no lease request for this long, is reported.
    bypass_after: Duration = secs(60), TIME;
    /// How long running requests may take to finish after SIGTERM.
    shutdown_grace: Duration = secs(10), TIME_OR_ZERO;
    /// A serving process that is unresponsive for this long is replaced. Read at the start only.
    hang_limit: Duration = secs(3), secs(1)..=secs(600);

    /// For a caller's TLS handshake.
    handshake_timeout: Duration = secs(10), TIME;
    /// Connections through `--relay-listen`. One more is closed at once.
    max_relayed: u64 = 256, 1..=100_000;
    /// Connections that have not shown valid credentials. One more closes the oldest.
    max_strangers: u64 = 512, 1..=1_000_000;
    /// Memory for those connections' requests and responses. Past it they get 429. Callers whose token an API server
    /// has accepted have as much again.
    stranger_bytes: u64 = 32 * MIB, 64 * KIB..=1024 * MIB;
    /// Memory for all of the client's streams together: what it has not yet read, and bodies kept to be sent again.
    buffer_bytes: u64 = 128 * MIB, MIB..=64 * 1024 * MIB;
    /// A request's headers: the API server's own limit. A caller with no certificate gets an eighth.
    max_header_bytes: u64 = MIB, 64 * KIB..=64 * MIB;
    /// A lease request's body: the API server's own limit.
    max_lease_body_bytes: u64 = 3 * MIB, KIB..=64 * MIB;
    /// Other bodies up to this size are kept, so that a request that reached no handler can be sent again.
    replay_bytes: u64 = 3 * MIB, 0..=64 * MIB;
    /// How far a server may run ahead of a watch's reader, which bounds its speed to this much each round trip. If it
    /// differs from `stream_window_bytes`, watches have connections of their own.
    watch_window_bytes: u64 = 6 * MIB, 64 * KIB..=16 * MIB;
    /// The same for any other response. Two thirds of it are always open, which matches client-go's 4 MiB.
    stream_window_bytes: u64 = 6 * MIB, 64 * KIB..=16 * MIB;
}

/// Unknown keys past these are only counted, so that no file can flood the log or `status`.
const NAMED_UNKNOWN_KEYS: usize = 8;
const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const TIME: RangeInclusive<Duration> = ms(1)..=secs(365 * 86_400);
const TIME_OR_ZERO: RangeInclusive<Duration> = Duration::ZERO..=*TIME.end();

const fn ms(n: u64) -> Duration {
    Duration::from_millis(n)
}

const fn secs(n: u64) -> Duration {
    Duration::from_secs(n)
}

impl Config {
    pub fn widest_window(&self) -> u64 {
        self.watch_window_bytes.max(self.stream_window_bytes)
    }

    /// Returns the settings, and warnings about unknown keys.
    #[expect(clippy::disallowed_methods, reason = "clippy.toml lists this function")]
    pub fn load(path: &Path) -> anyhow::Result<(Self, Vec<String>)> {
        let document = crate::base::disk::read_yaml(path).and_then(Self::from_document);
        document.with_context(|| format!("cannot use the config file {}", path.display()))
    }

    pub fn parse(text: &str) -> anyhow::Result<(Self, Vec<String>)> {
        Self::from_document(crate::base::disk::parse_yaml(text)?)
    }

    fn from_document(document: Value) -> anyhow::Result<(Self, Vec<String>)> {
        let mut config = Self::default();
        let mut unknown = Vec::new();
        let settings = match document {
            Value::Object(settings) => settings,
            Value::Null => serde_json::Map::new(),
            _ => bail!("it must hold lines like `hedge_delay_min: 50ms`; `leasegate config` prints an example"),
        };
        for (key, value) in settings.iter().filter(|(_, value)| !value.is_null()) {
            if !config.set(&key.replace('-', "_"), value).with_context(|| format!("`{}`", excerpt(key)))? {
                unknown.push(key);
            }
        }
        let warn = |key: &&String| {
            format!("the config key `{}` is unknown and ignored; `leasegate config` lists them", excerpt(key))
        };
        let mut warnings: Vec<_> = unknown.iter().take(NAMED_UNKNOWN_KEYS).map(warn).collect();
        if let more @ 1.. = unknown.len() - warnings.len() {
            warnings.push(format!("{more} more config keys are unknown and ignored"));
        }
        Ok((config, warnings))
    }
}

fn within<T: Setting>(value: &Value, range: RangeInclusive<T>) -> anyhow::Result<T> {
    let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned());
    let value = excerpt(&value.to_string());
    let setting = T::parse(&text).ok_or_else(|| anyhow!("{value} is not {}", T::KIND))?;
    ensure!(range.contains(&setting), "{value} must be between {} and {}", range.start().show(), range.end().show());
    Ok(setting)
}

/// The start of a key or a value, to quote in a message.
fn excerpt(text: &str) -> String {
    let start: String = text.chars().take(64).collect();
    crate::base::terminal::plain(&start) + if start.len() < text.len() { "..." } else { "" }
}

trait Setting: PartialOrd + Sized {
    const KIND: &str;
    fn parse(text: &str) -> Option<Self>;
    fn show(&self) -> String;
}

impl Setting for Duration {
    const KIND: &str = "a duration with a unit, such as `50ms` or `10s`";
    fn parse(text: &str) -> Option<Self> {
        humantime::parse_duration(text).ok()
    }
    fn show(&self) -> String {
        humantime::format_duration(*self).to_string()
    }
}

impl Setting for u64 {
    const KIND: &str = "a whole number with no unit";
    fn parse(text: &str) -> Option<Self> {
        text.parse().ok()
    }
    fn show(&self) -> String {
        self.to_string()
    }
}

impl Setting for bool {
    const KIND: &str = "`true` or `false`";
    fn parse(text: &str) -> Option<Self> {
        text.to_ascii_lowercase().parse().ok()
    }
    fn show(&self) -> String {
        self.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> anyhow::Result<(Config, Vec<String>)> {
        Config::parse(text)
    }

    #[test]
    fn the_printed_defaults_read_back_as_the_defaults() {
        assert_eq!(parse(&Config::default().to_yaml()).unwrap(), (Config::default(), vec![]));
    }

    #[test]
    fn the_manual_shows_the_defaults() {
        assert!(include_str!("../../docs/configuration.md").contains(&Config::default().to_yaml()));
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        for text in [
            "hedge_delay_min: 80ms\ncanary: false\n",
            "\u{feff}---\r\nhedge_delay_min: '80 ms' # why\r\ncanary: \"false\"\r\nmax_departed:\r\n",
            "{\n\t\"hedge-delay-min\": \"0.08s\",\n\t\"canary\": false\n}",
        ] {
            let expected = Config { hedge_delay_min: ms(80), canary: false, ..Config::default() };
            assert_eq!(parse(text).unwrap(), (expected, vec![]), "{text:?}");
        }
        assert_eq!(parse("# nothing yet\n").unwrap().0, Config::default());
        assert_eq!(parse("").unwrap().0, Config::default());
    }

    #[test]
    fn an_unknown_key_is_named_and_ignored() {
        let (config, warnings) = parse("hedge_dealy: 1s").unwrap();
        assert_eq!(config, Config::default());
        assert!(warnings[0].contains("`hedge_dealy`"));
    }

    #[test]
    fn no_file_floods_its_reader() {
        let long = "x".repeat(900);
        let (_, warnings) = parse(&(0..100).map(|n| format!("{long}{n}: 1\n")).collect::<String>()).unwrap();
        assert!(warnings.concat().len() < 2000 && warnings.last().unwrap().contains("92 more"), "{warnings:?}");
        for text in [format!("canary: {long}"), format!("canary: [{long}]"), format!("canary: {}", "[".repeat(9000))] {
            assert!(format!("{:#}", parse(&text).unwrap_err()).len() < 200);
        }
    }

    #[test]
    fn a_damaged_file_is_refused_in_plain_text_or_gives_settings_that_read_back() {
        let yaml = "# why\nhedge_delay_min: 80ms\ncanary: false\nmax_departed: &n 16\nmax_strangers: *n\nlater: [1]\n";
        let json = r#"{"forget-after": "7days", "journal_bytes": 67108864, "discovery": true}"#;
        let mut read = 0;
        let mut refused = 0;
        for bytes in crate::base::fuzz::mutations([yaml.as_bytes(), json.as_bytes()], 600) {
            let said = match parse(&String::from_utf8_lossy(&bytes)) {
                Ok((config, warnings)) => {
                    read += 1;
                    assert_eq!(parse(&config.to_yaml()).unwrap(), (config, vec![]));
                    warnings.concat()
                }
                Err(error) => {
                    refused += 1;
                    format!("{error:#}")
                }
            };
            assert!(!said.contains(char::is_control), "{said:?}");
        }
        assert!(read > 20 && refused > 20, "{read} were read and {refused} refused");
    }

    #[test]
    fn a_bad_value_names_its_key_and_the_fix() {
        let error = |text| format!("{:#}", parse(text).unwrap_err());
        assert_eq!(
            error("ping_interval: 5"),
            "`ping_interval`: 5 is not a duration with a unit, such as `50ms` or `10s`"
        );
        assert_eq!(error("max_departed: 0"), "`max_departed`: 0 must be between 1 and 256");
    }
}
