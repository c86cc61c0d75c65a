//! Finds the resourceVersion in an API object, in either of its encodings.

use prost::Message;
use serde::Deserialize;

const PROTOBUF_MAGIC: &[u8] = b"k8s\0";

/// The version is opaque to clients, so anything that could not stand in a URL as it is counts as none.
pub fn of(body: &[u8]) -> Option<String> {
    let object = match body.strip_prefix(PROTOBUF_MAGIC) {
        Some(envelope) => VersionedObject::decode(ProtobufEnvelope::decode(envelope).ok()?.raw.as_slice()).ok()?,
        None => serde_json::from_slice(body).ok()?,
    };
    let usable =
        |version: &String| (1..=64).contains(&version.len()) && version.bytes().all(|b| b.is_ascii_alphanumeric());
    Some(object.metadata?.resource_version).filter(usable)
}

#[derive(Message)]
struct ProtobufEnvelope {
    #[prost(bytes, tag = "2")]
    raw: Vec<u8>,
}

#[derive(Message, Deserialize)]
struct VersionedObject {
    #[prost(message, tag = "1")]
    metadata: Option<VersionMetadata>,
}

#[derive(Message, Deserialize)]
#[serde(rename_all = "camelCase")]
struct VersionMetadata {
    #[prost(string, tag = "6")]
    resource_version: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    const JSON: &[u8] = br#"{"kind":"Lease","metadata":{"name":"n1","resourceVersion":"4711"},"spec":{}}"#;
    const PROTOBUF: &[u8] = b"k8s\0\x0a\x07\x12\x05Lease\x12\x0e\x0a\x0a\x0a\x02n1\x32\x044711\x12\x00\x1a\x00\x22\x00";

    #[test]
    fn both_encodings_give_the_version() {
        assert_eq!(of(JSON).as_deref(), Some("4711"));
        assert_eq!(of(PROTOBUF).as_deref(), Some("4711"));
    }

    #[test]
    fn no_damaged_body_panics_or_yields_a_version_that_could_alter_a_url() {
        for body in crate::base::fuzz::mutations([JSON, PROTOBUF], 30_000) {
            assert!(of(&body).is_none_or(|version| !version.is_empty() && !version.contains(['&', '/', '%', '"'])));
        }
    }
}
