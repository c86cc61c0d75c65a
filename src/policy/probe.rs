//! The requests that probe one API server, and what their answers mean.
//!
//! The proxy's health checks, the lookout, `doctor` and `check` all read answers here. Each decides for itself what
//! to do about an outcome.

use http::StatusCode;

use super::reply;

/// An object that every cluster has, for a [`ServerProbe::Storage`] with an administrator's rights.
pub const SYSTEM_NAMESPACE: &str = "/api/v1/namespaces/kube-system";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ServerProbe<'a> {
    /// `/readyz`. It can repeat a stale 200, and passes on a server that still refuses everything else.
    Ready,
    /// `/version`, which needs no etcd.
    Version,
    /// `/api`. Unlike `/readyz` it is closed to anonymous callers, so it shows that the credentials are accepted.
    Access,
    /// A quorum read: a GET of this path with no resourceVersion, which goes to etcd.
    Storage(&'a str),
    /// A canary: a GET of a path from [`at_version`], which only a watch cache that has caught up can serve.
    Cache(&'a str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeOutcome {
    Passed,
    /// 404 for `/readyz` or `/version`. A gateway in front of the servers may not offer them.
    NotOffered,
    /// 401 or 403.
    Denied,
    /// 429. The server is up, but did not do the work that the probe tests.
    Throttled,
    /// 504 for a canary: the server gave up waiting for its watch cache.
    Stalled,
    /// Any other server error.
    Failed,
    /// A redirect, or any other client error.
    Unexpected,
}

/// What the answer to a probe says.
#[derive(Clone, Debug, PartialEq)]
pub struct ProbeReading {
    pub outcome: ProbeOutcome,
    /// The checks that `/readyz` lists as failed.
    pub failing_checks: Vec<String>,
    /// The probe did not pass, and the server says that it is stopping.
    pub shutting_down: bool,
}

impl<'a> ServerProbe<'a> {
    pub fn path(self) -> &'a str {
        match self {
            Self::Ready => "/readyz",
            Self::Version => "/version",
            Self::Access => "/api",
            Self::Storage(path) | Self::Cache(path) => path,
        }
    }

    pub fn interpret(self, status: StatusCode, body: &[u8]) -> ProbeReading {
        let outcome = match (self, status.as_u16()) {
            (_, 200..300) => ProbeOutcome::Passed,
            (_, 401 | 403) => ProbeOutcome::Denied,
            (Self::Ready | Self::Version, 404) => ProbeOutcome::NotOffered,
            // A server looks a path up only once it has let the caller in, and only storage, or a cache that has
            // caught up, can tell that an object is absent.
            (Self::Access | Self::Storage(_) | Self::Cache(_), 404) => ProbeOutcome::Passed,
            (_, 429) => ProbeOutcome::Throttled,
            (Self::Cache(_), 504) => ProbeOutcome::Stalled,
            (_, 500..) => ProbeOutcome::Failed,
            _ => ProbeOutcome::Unexpected,
        };
        let failing_checks = if self == Self::Ready { failing_checks(body) } else { Vec::new() };
        let shutting_down = outcome != ProbeOutcome::Passed
            && (reply::is_shutdown_notice(body) || failing_checks.iter().any(|name| name == "shutdown"));
        ProbeReading { outcome, failing_checks, shutting_down }
    }
}

/// The path of a read of `object` that waits until the server's watch cache has reached `version`.
pub fn at_version(object: &str, version: &str) -> String {
    let mut path = format!("{object}?resourceVersion=");
    path.extend(form_urlencoded::byte_serialize(version.as_bytes()));
    path
}

/// Names that could not be a check's are left out, because these are printed.
fn failing_checks(body: &[u8]) -> Vec<String> {
    let is_name =
        |name: &&str| name.len() < 80 && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-/_.".contains(&b));
    let body = String::from_utf8_lossy(body);
    body.lines()
        .filter_map(|line| line.strip_prefix("[-]")?.split(' ').next())
        .filter(is_name)
        .map(Into::into)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::ProbeOutcome::*;
    use super::ServerProbe::*;
    use super::*;

    fn interpret(probe: ServerProbe, status: u16, body: &str) -> ProbeReading {
        probe.interpret(StatusCode::from_u16(status).unwrap(), body.as_bytes())
    }

    #[test]
    fn each_status_has_one_outcome_for_each_probe() {
        let probes = [Ready, Version, Access, Storage("/a"), Cache("/a?resourceVersion=1")];
        for (status, expected) in [
            (200, [Passed; 5]),
            (204, [Passed; 5]),
            (302, [Unexpected; 5]),
            (400, [Unexpected; 5]),
            (401, [Denied; 5]),
            (403, [Denied; 5]),
            (404, [NotOffered, NotOffered, Passed, Passed, Passed]),
            (410, [Unexpected; 5]),
            (429, [Throttled; 5]),
            (500, [Failed; 5]),
            (503, [Failed; 5]),
            (504, [Failed, Failed, Failed, Failed, Stalled]),
        ] {
            assert_eq!(probes.map(|probe| interpret(probe, status, "").outcome), expected, "{status}");
        }
    }

    #[test]
    fn a_shutdown_shows_in_a_refusal_or_in_a_failing_check() {
        let notice = "The apiserver is shutting down, please try again later.";
        for (probe, status, body, expected) in [
            (Ready, 500, "[-]shutdown failed", true),
            (Ready, 500, "[-]etcd failed", false),
            (Ready, 429, notice, true),
            (Storage("/a"), 503, notice, true),
            (Storage("/a"), 200, notice, false),
            (Storage("/a"), 500, "[-]shutdown failed", false),
        ] {
            assert_eq!(interpret(probe, status, body).shutting_down, expected, "{probe:?} {status} {body}");
        }
    }

    #[test]
    fn failing_checks_are_picked_from_the_verbose_answer() {
        let body = "[+]ping ok\n[-]etcd failed: withheld\n[-]poststarthook/x failed\n[-]\x1b[2J failed\ncheck failed\n";
        assert_eq!(interpret(Ready, 500, body).failing_checks, ["etcd", "poststarthook/x"]);
    }

    #[test]
    fn a_version_cannot_add_to_the_query() {
        assert_eq!(at_version("/a", "47"), "/a?resourceVersion=47");
        assert_eq!(at_version("/a", "1&watch=1"), "/a?resourceVersion=1%26watch%3D1");
    }
}
