//! A request's method, path and headers, ready to be addressed to any backend.

use http::header::{self, HeaderName};
use http::uri::{PathAndQuery, Scheme};
use http::{HeaderMap, HeaderValue, Method, Request, Uri};

use super::{DialTarget, Failure};
use crate::health::state::Cause;
use crate::k8s::credentials::Credentials;

const USER_AGENT: HeaderValue = HeaderValue::from_static(concat!("leasegate/", env!("CARGO_PKG_VERSION")));

const AUDIT_ID: HeaderName = HeaderName::from_static("audit-id");
/// How much of a caller's own `Audit-ID` goes into the journal.
const AUDIT_ID_LIMIT: usize = 128;

#[derive(Clone)]
pub struct Head {
    pub method: Method,
    pub path: PathAndQuery,
    pub headers: HeaderMap,
}

impl Head {
    /// A caller's request. Nothing is added to it.
    pub fn forwarded(parts: http::request::Parts, upgrade: bool) -> Self {
        let mut headers = parts.headers;
        // HTTP/2 has no such headers: h2 refuses a request that carries one.
        if !upgrade && parts.version < http::Version::HTTP_2 {
            strip_hop_by_hop(&mut headers);
        }
        headers.remove(header::HOST);
        headers.remove(header::EXPECT);
        let path = parts.uri.into_parts().path_and_query.unwrap_or(PathAndQuery::from_static("/"));
        Self { method: parts.method, path, headers }
    }

    /// A request of the proxy's own, made as the client.
    pub async fn own(parts: http::request::Parts, credentials: &Credentials) -> Result<Self, Failure> {
        let upgrade = parts.headers.contains_key(header::UPGRADE);
        let mut head = Self::forwarded(parts, upgrade);
        head.headers.entry(header::USER_AGENT).or_insert(USER_AGENT);
        let token = credentials.token.header().await.map_err(|error| Failure::never_sent(Cause::Denied, error))?;
        if let Some(token) = token {
            head.headers.append(header::AUTHORIZATION, token);
        }
        Ok(head)
    }

    pub async fn get(path: &str, credentials: &Credentials) -> Result<Self, Failure> {
        Self::own(Request::get(path).body(()).map_err(Failure::unaddressable)?.into_parts().0, credentials).await
    }

    /// The same request under an `Audit-ID`, by which the API server's audit log knows it: the caller's own if it
    /// has one. Also returns the ID.
    pub fn audited(&self) -> (Self, String) {
        let mut head = self.clone();
        if let Some(own) = self.headers.get(AUDIT_ID) {
            return (head, String::from_utf8_lossy(own.as_bytes()).chars().take(AUDIT_ID_LIMIT).collect());
        }
        let id = random_uuid();
        if let Ok(mut value) = HeaderValue::try_from(&id) {
            // Each is used once, and would only push others out of the connection's header table.
            value.set_sensitive(true);
            head.headers.insert(AUDIT_ID, value);
        }
        (head, id)
    }

    /// A read, of the proxy's own, of the object that this request is about. It has the same caller's credentials.
    pub fn reading(&self) -> Result<Self, Failure> {
        let identifies = |name: &HeaderName| name == header::AUTHORIZATION || name.as_str().starts_with("impersonate-");
        let kept = self.headers.iter().filter(|(name, _)| identifies(name));
        let mut headers: HeaderMap = kept.map(|(name, value)| (name.clone(), value.clone())).collect();
        headers.insert(header::USER_AGENT, USER_AGENT);
        Ok(Self { method: Method::GET, path: self.path.path().parse().map_err(Failure::unaddressable)?, headers })
    }

    pub(super) fn is_watch(&self) -> bool {
        self.has_parameter(&["watch=true", "watch=1"])
    }

    /// Whether a server that has lost its etcd would leave it waiting.
    pub(super) fn needs_storage(&self) -> bool {
        let is_from_memory = matches!(self.path.path(), "/version" | "/api" | "/apis")
            || self.is_watch()
            || self.has_parameter(&["resourceVersion=0"]);
        self.method != Method::GET || !is_from_memory
    }

    fn has_parameter(&self, any_of: &[&str]) -> bool {
        self.path.query().is_some_and(|query| query.split('&').any(|pair| any_of.contains(&pair)))
    }

    pub(super) fn to(&self, target: &DialTarget, http2: bool) -> Result<Request<()>, Failure> {
        let path = match target.prefix.as_str() {
            "" => self.path.clone(),
            prefix => format!("{prefix}{}", self.path).parse().map_err(Failure::unaddressable)?,
        };
        let mut request = Request::new(());
        *request.method_mut() = self.method.clone();
        *request.headers_mut() = self.headers.clone();
        let mut uri = http::uri::Parts::default();
        uri.path_and_query = Some(path);
        if http2 {
            uri.scheme = Some(Scheme::HTTPS);
            uri.authority = Some(target.authority.clone());
        } else {
            request
                .headers_mut()
                .insert(header::HOST, target.authority.as_str().parse().map_err(Failure::unaddressable)?);
        }
        *request.uri_mut() = Uri::from_parts(uri).map_err(Failure::unaddressable)?;
        Ok(request)
    }
}

/// A version 4 UUID, as the API server's own audit IDs are. The simulation's seeds depend on these draws and their
/// order.
fn random_uuid() -> String {
    let mut bits = u128::from(fastrand::u32(..)) << 96;
    bits |= u128::from(fastrand::u64(..1 << 48));
    bits |= u128::from(fastrand::u16(..)) << 80;
    bits |= u128::from(fastrand::u16(..1 << 12)) << 64;
    bits |= u128::from(fastrand::u16(..1 << 14)) << 48;
    uuid::Builder::from_random_bytes(bits.to_be_bytes()).into_uuid().to_string()
}

pub fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let named = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let named: Vec<HeaderName> =
        named.flat_map(|list| list.split(',')).filter_map(|name| name.trim().parse().ok()).collect();
    let standard = [header::CONNECTION, header::TE, header::TRANSFER_ENCODING, header::UPGRADE];
    let old = [const { HeaderName::from_static("keep-alive") }, const { HeaderName::from_static("proxy-connection") }];
    for name in named.into_iter().chain(standard).chain(old) {
        headers.remove(name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_always_gives_the_same_audit_ids() {
        fastrand::seed(1);
        assert_eq!(
            [random_uuid(), random_uuid()],
            ["b6d1beb1-4686-44d6-888d-88dc97e5aab5", "4c95357a-a32a-4cd0-9ee7-c4e77f0ce2a3"]
        );
    }
}
