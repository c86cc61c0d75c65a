//! What kind of request this is, read the way an API server reads it.

use std::borrow::Cow;
use std::time::Duration;

use http::{HeaderMap, Method, Uri, header};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// A Lease GET or PUT. A PUT carries a resourceVersion, so at most one copy commits.
    Lease,
    Watch,
    Read,
    Write,
    /// `log`, `proxy` and their like, which may rightly take for ever to answer.
    Stream,
    Upgrade,
}

/// Each lane has connections of its own, so that nothing can delay a lease request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Lease,
    Main,
    /// Used only when watches are given a window of their own.
    Watch,
    Tunnel,
}

/// How a class of requests is treated.
#[derive(Clone, Copy, Debug)]
pub struct Handling {
    pub lane: Lane,
    /// It must have its response headers by a deadline.
    pub has_deadline: bool,
    /// While it waits for its response headers, it leaves a backend or a connection that has been given up. Only
    /// requests that lose no work by that do so.
    pub moves: bool,
    /// Its `class` in the metrics.
    pub label: &'static str,
}

impl Class {
    pub fn handling(self) -> Handling {
        let (lane, has_deadline, moves, label) = match self {
            // A lease request is hedged, so it need not move.
            Self::Lease => (Lane::Lease, true, false, "write"),
            Self::Watch => (Lane::Main, true, true, "watch"),
            Self::Read => (Lane::Main, true, true, "read"),
            Self::Write => (Lane::Main, true, false, "write"),
            Self::Stream => (Lane::Main, false, false, "stream"),
            Self::Upgrade => (Lane::Tunnel, false, false, "stream"),
        };
        Handling { lane, has_deadline, moves, label }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Classified {
    pub class: Class,
    /// Set for every lease request, hedged or not.
    pub lease: Option<LeaseName>,
    pub timeout: Option<Duration>,
    pub dry_run: bool,
    /// Whether reaching two handlers does no harm.
    pub repeatable: bool,
}

impl Classified {
    /// A lease request that is not hedged has the leases' lane all the same.
    pub fn lane(&self) -> Lane {
        if self.lease.is_some() { Lane::Lease } else { self.class.handling().lane }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LeaseName {
    pub namespace: String,
    /// Empty for a create.
    pub name: String,
}

/// The longest valid object name. Longer ones are cut, so that a journal line stays short.
const NAME_LIMIT: usize = 253;
/// Keeps deadline arithmetic far from overflow.
const TIMEOUT_LIMIT: Duration = Duration::from_secs(30 * 86_400);

pub fn classify(method: &Method, uri: &Uri, headers: &HeaderMap) -> Classified {
    let path = percent_encoding::percent_decode_str(uri.path()).decode_utf8_lossy();
    let target = ResourcePath::parse(&path);
    let query = Query::parse(uri.query().unwrap_or_default());
    let reads = matches!(*method, Method::GET | Method::HEAD | Method::OPTIONS);
    let one_lease = target.group == "coordination.k8s.io"
        && target.resource == "leases"
        && !target.namespace.is_empty()
        && target.subresource.is_empty()
        && !target.watch
        && (!target.name.is_empty() || method == Method::POST);
    // These run a command or reach a workload, whatever the method.
    let acts = matches!(target.subresource, "proxy" | "exec" | "attach" | "portforward");

    let class = if headers.contains_key(header::UPGRADE) && !one_lease {
        Class::Upgrade
    } else if acts || target.subresource == "log" {
        Class::Stream
    } else if one_lease && matches!(*method, Method::GET | Method::PUT) {
        Class::Lease
    } else if method == Method::GET && (target.watch || (query.watch && target.is_collection())) {
        Class::Watch
    } else if reads {
        Class::Read
    } else {
        Class::Write
    };
    let short = |text: &str| text.chars().take(NAME_LIMIT).collect();
    Classified {
        class,
        lease: one_lease.then(|| LeaseName { namespace: short(target.namespace), name: short(target.name) }),
        timeout: query.timeout,
        dry_run: query.dry_run,
        repeatable: class == Class::Lease || (reads && !acts && class != Class::Upgrade),
    }
}

#[derive(Default)]
struct ResourcePath<'a> {
    group: &'a str,
    /// The old `/watch/` prefix.
    watch: bool,
    namespace: &'a str,
    resource: &'a str,
    name: &'a str,
    subresource: &'a str,
}

impl<'a> ResourcePath<'a> {
    fn parse(path: &'a str) -> Self {
        let mut parts = [""; 9];
        for (slot, part) in parts.iter_mut().zip(path.trim_matches('/').split('/')) {
            *slot = part;
        }
        let (group, rest) = match &parts {
            ["api", _version, rest @ ..] => ("", rest.as_slice()),
            ["apis", group, _version, rest @ ..] => (*group, rest.as_slice()),
            _ => return Self::default(),
        };
        let (watch, rest) = rest.strip_prefix(&["watch"]).map_or((false, rest), |rest| (true, rest));
        let (namespace, rest) = match rest {
            ["namespaces", namespace, rest @ ..] if !matches!(rest, ["" | "status" | "finalize", ..]) => {
                (*namespace, rest)
            }
            _ => ("", rest),
        };
        match *rest {
            [resource, name, subresource, ..] => Self { group, watch, namespace, resource, name, subresource },
            _ => Self::default(),
        }
    }

    fn is_collection(&self) -> bool {
        !self.resource.is_empty() && self.name.is_empty()
    }
}

struct Query {
    watch: bool,
    dry_run: bool,
    timeout: Option<Duration>,
}

impl Query {
    fn parse(query: &str) -> Self {
        let mut watch: Option<Cow<str>> = None;
        let mut timeout: Option<Cow<str>> = None;
        let mut dry_run = false;
        for (key, value) in form_urlencoded::parse(query.as_bytes()) {
            match &*key {
                "watch" if watch.is_none() => watch = Some(value),
                "timeout" if timeout.is_none() => timeout = Some(value),
                "dryRun" => dry_run = true,
                _ => {}
            }
        }
        // Go writes microseconds with a micro sign.
        let timeout = timeout.and_then(|text| humantime::parse_duration(&text.replace('µ', "u")).ok());
        Self {
            watch: watch.is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false")),
            dry_run,
            timeout: timeout.filter(|timeout| !timeout.is_zero()).map(|timeout| timeout.min(TIMEOUT_LIMIT)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

    fn of(method: &str, uri: &str) -> Classified {
        classify(&method.parse().unwrap(), &uri.replace('@', LEASES).parse().unwrap(), &HeaderMap::new())
    }

    #[test]
    fn each_request_gets_its_class() {
        use Class::*;
        for (method, uri, class, journalled, repeatable) in [
            ("PUT", "@/n1?timeout=10s", Lease, true, true),
            ("GET", "@/n1/", Lease, true, true),
            ("GET", "@/n1?watch=true", Lease, true, true),
            ("POST", "@", Write, true, false),
            ("PATCH", "@/n1", Write, true, false),
            ("DELETE", "@/n1", Write, true, false),
            ("DELETE", "@", Write, false, false),
            ("PUT", "@/n1/status", Write, false, false),
            ("GET", "@", Read, false, true),
            ("GET", "@?watch=1", Watch, false, true),
            ("GET", "/apis/coordination.k8s.io/v1/watch/namespaces/a/leases/n1", Watch, false, true),
            ("PUT", "/apis/example.com/v1/namespaces/a/leases/n1", Write, false, false),
            ("PUT", "@/n1%2Fproxy", Stream, false, false),
            ("GET", "/api/v1/pods?watch", Watch, false, true),
            ("GET", "/api/v1/pods?watch=False", Read, false, true),
            ("GET", "/api/v1/namespaces?watch=true", Watch, false, true),
            ("GET", "/api/v1/namespaces/watch/pods/log", Read, false, true),
            ("GET", "/api/v1/namespaces/a/pods/p/log?follow=true", Stream, false, true),
            ("GET", "/api/v1/nodes/n1/proxy/metrics", Stream, false, false),
            ("GET", "/api/v1/namespaces/a/pods/p/exec?command=ls", Stream, false, false),
            ("PATCH", "/api/v1/nodes/n1/status", Write, false, false),
            ("GET", "/readyz?watch=true", Read, false, true),
        ] {
            let got = of(method, uri);
            assert_eq!((got.class, got.lease.is_some(), got.repeatable), (class, journalled, repeatable), "{uri}");
        }
    }

    #[test]
    fn timeouts_are_read_as_go_writes_them() {
        let timeout = |text: &str| of("GET", &format!("/api?timeout={text}")).timeout;
        assert_eq!(timeout("1m30.5s"), Some(Duration::from_millis(90_500)));
        assert_eq!(timeout("500%C2%B5s"), Some(Duration::from_micros(500)));
        assert_eq!(timeout("2562047h"), Some(TIMEOUT_LIMIT));
        for unusable in ["0s", "", "-1s", "soon", "99999999999999999999999h"] {
            assert_eq!(timeout(unusable), None, "{unusable}");
        }
    }

    #[test]
    fn no_mangled_uri_panics_or_makes_another_write_repeatable() {
        let seeds = [&format!("{LEASES}/n1?timeout=1m0.5s&dryRun=All"), "/api/v1/watch/namespaces/a/pods/p/proxy/x"];
        for bytes in crate::base::fuzz::mutations(seeds.map(str::as_bytes), 30_000) {
            let Ok(uri) = Uri::try_from(bytes) else { continue };
            let path = percent_encoding::percent_decode_str(uri.path()).decode_utf8_lossy();
            assert!(!classify(&Method::PATCH, &uri, &HeaderMap::new()).repeatable, "{uri}");
            if classify(&Method::PUT, &uri, &HeaderMap::new()).repeatable {
                assert!(path.contains("apis/coordination.k8s.io/") && path.contains("/leases/"), "{uri}");
            }
        }
    }
}
