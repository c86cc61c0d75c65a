//! Which API servers are too old for the client. An older one answers 404 for an API that it lacks, and a garbage
//! collector takes that for "the owner is gone".

use std::fmt;
use std::str::FromStr;

use serde_json::Value;

/// Programs whose `User-Agent` holds a version of Kubernetes. Any other's may hold a version of its own.
const COMPONENTS: [&str; 5] = ["kubelet", "kube-controller-manager", "kube-scheduler", "kube-proxy", "kubelite"];
/// Programs that do harm on an older server, so that losing their leadership is better than using one.
const STRICT: [&str; 2] = ["kube-controller-manager", "kube-scheduler"];
const TEXT_LIMIT: usize = 64;

/// A minor version, such as 1.34.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Minor {
    major: u16,
    minor: u16,
}

impl FromStr for Minor {
    type Err = &'static str;

    /// Takes `1.34`, `v1.34.3-eks-1` and `1.34+` alike.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (major, rest) = text.trim().trim_start_matches(['v', 'V']).split_once('.')?;
            let minor = rest.split(|c: char| !c.is_ascii_digit()).next()?;
            Some(Self { major: major.parse().ok().filter(|major| *major > 0)?, minor: minor.parse().ok()? })
        };
        parse().ok_or("write it as a version of Kubernetes, such as 1.34")
    }
}

impl fmt::Display for Minor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// What a server says at `/version`.
#[derive(Clone, Debug, PartialEq)]
pub struct ServerVersion {
    /// The version of its binary.
    pub text: String,
    /// The version of the API that it serves, which is lower while it emulates an earlier release.
    pub minor: Minor,
}

impl ServerVersion {
    pub fn parse(body: &[u8]) -> Option<Self> {
        let answer: Value = serde_json::from_slice(body).ok()?;
        let text = answer["gitVersion"].as_str().unwrap_or("unknown");
        let pair =
            |major: &str, minor: &str| format!("{}.{}", answer[major].as_str()?, answer[minor].as_str()?).parse().ok();
        let all = [text.parse().ok(), pair("major", "minor"), pair("emulationMajor", "emulationMinor")];
        Some(Self { text: text.chars().take(TEXT_LIMIT).collect(), minor: all.into_iter().flatten().min()? })
    }
}

/// What the client needs of a server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    pub version: Option<Minor>,
    /// It must never use an older server.
    pub strict: bool,
}

/// Why a backend ranks after the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PassedOver {
    Older {
        server: Minor,
        client: Minor,
        barred: bool,
    },
    /// Its version is not known yet, which bars it to a strict client.
    Unknown,
}

impl Needs {
    /// What a client needs, as far as the user name in its credentials tells.
    pub fn of_user(user: &str, version: Option<Minor>) -> Self {
        Self { version, strict: user.strip_prefix("system:").is_some_and(|name| STRICT.contains(&name)) }
    }

    /// From a `User-Agent` such as `kubelet/v1.34.3 (linux/amd64)`, if that is a part of Kubernetes.
    pub fn of_agent(agent: &str) -> Option<Self> {
        let (program, version) = agent.split_once('/')?;
        COMPONENTS.contains(&program).then(|| Self { version: version.parse().ok(), strict: STRICT.contains(&program) })
    }

    /// Why a server ranks last, if it does. `entry` is the version of the kubeconfig's own server, which a direct
    /// connection would use, so neither that server nor any as new is ever barred. `entry` also stands in for a strict
    /// client's unknown version.
    pub fn judge(self, server: Option<Minor>, is_entry: bool, entry: Option<Minor>) -> Option<PassedOver> {
        let client = self.version.or(entry.filter(|_| self.strict));
        let may_be_barred = self.strict && !is_entry;
        let Some((server, client)) = server.zip(client) else { return may_be_barred.then_some(PassedOver::Unknown) };
        let barred = may_be_barred && entry.is_none_or(|entry| server < entry);
        (server < client).then_some(PassedOver::Older { server, client, barred })
    }
}

impl PassedOver {
    /// For a metric's label.
    pub const NAMES: [&str; 2] = ["older", "version_unknown"];

    /// Whether the client's requests must never go there.
    pub fn is_barred(self) -> bool {
        matches!(self, Self::Unknown | Self::Older { barred: true, .. })
    }

    pub fn name(self) -> &'static str {
        Self::NAMES[usize::from(self == Self::Unknown)]
    }
}

impl fmt::Display for PassedOver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Older { server, client, barred } => {
                let when = if *barred { "never used" } else { "used only when no other works" };
                write!(f, "it serves {server}, which is older than the client's {client}, so it is {when}")
            }
            Self::Unknown => f.write_str("it is not yet known to be as new as the client, so it is not used"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EMULATING: &[u8] =
        br#"{"major":"1","minor":"34","emulationMajor":"1","emulationMinor":"33","gitVersion":"v1.34.3"}"#;

    fn at(minor: u16) -> Option<Minor> {
        Some(Minor { major: 1, minor })
    }

    #[test]
    fn a_servers_version_is_the_lowest_that_it_names() {
        let minor = |body: &[u8]| ServerVersion::parse(body).map(|version| version.minor);
        assert_eq!(minor(EMULATING), at(33));
        assert_eq!(minor(br#"{"major":"1","minor":"29+","gitVersion":"v1.29.4-eks-036c24b"}"#), at(29));
        assert_eq!(minor(br#"{"major":"","minor":"","gitVersion":"v1.9.0+k3s1"}"#), at(9));
        assert_eq!(minor(br#"{"kind":"Status","code":403}"#), None);
        assert!(at(9) < at(10));
    }

    #[test]
    fn only_a_part_of_kubernetes_tells_its_version() {
        let needs = |version, strict| Some(Needs { version, strict });
        assert_eq!(Needs::of_agent("kubelet/v1.34.3 (linux/amd64) kubernetes/abc"), needs(at(34), false));
        assert_eq!(Needs::of_agent("kube-scheduler/v1.33.0 (linux/arm64) x/leader-election"), needs(at(33), true));
        assert_eq!(Needs::of_agent("kube-controller-manager/v0.0.0 (linux/amd64)"), needs(None, true));
        for other in ["widget-operator/v1.99.0", "kubectl/v1.35.0", "kubelet", ""] {
            assert_eq!(Needs::of_agent(other), None, "{other}");
        }
    }

    #[test]
    fn an_older_server_is_barred_to_a_strict_client_unless_a_direct_connection_would_have_met_one() {
        let kubelet = Needs { version: at(34), strict: false };
        let manager = Needs { version: at(34), strict: true };
        let nameless = Needs { version: None, strict: true };
        for (needs, server, is_entry, entry, barred) in [
            (kubelet, at(33), false, at(34), Some(false)),
            (kubelet, None, false, at(34), None),
            (manager, at(34), false, None, None),
            (manager, at(33), false, at(34), Some(true)),
            (manager, at(33), false, None, Some(true)),
            (manager, None, false, at(34), Some(true)),
            (manager, at(33), true, at(33), Some(false)),
            (manager, None, true, None, None),
            (manager, at(33), false, at(33), Some(false)),
            (manager, at(32), false, at(33), Some(true)),
            (nameless, at(33), false, at(34), Some(true)),
            (nameless, at(34), false, at(34), None),
            (Needs::default(), at(20), false, at(34), None),
        ] {
            let judged = needs.judge(server, is_entry, entry);
            assert_eq!(judged.map(PassedOver::is_barred), barred, "{needs:?} {server:?} {is_entry} {entry:?}");
        }
    }

    #[test]
    fn no_damaged_answer_panics_or_yields_an_endless_text() {
        for body in crate::base::fuzz::mutations([EMULATING], 5000) {
            assert!(ServerVersion::parse(&body).is_none_or(|version| version.text.chars().count() <= TEXT_LIMIT));
        }
    }
}
