//! Leases, as JSON and in the protobuf that a kubelet sends.

use jiff::Timestamp;
use prost::Message;
use serde_json::{Value, json};

pub const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
const MAGIC: &[u8] = b"k8s\0";
const API: &str = "coordination.k8s.io/v1";

pub fn lease_path(namespace: &str, name: &str) -> String {
    format!("/apis/{API}/namespaces/{namespace}/leases/{name}")
}

/// A Lease renewed just now. An empty `resource_version` is left out.
pub fn lease(namespace: &str, name: &str, resource_version: &str) -> Value {
    let mut lease = json!({
        "apiVersion": API,
        "kind": "Lease",
        "metadata": {"namespace": namespace, "name": name},
        "spec": {"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": format!("{:.6}", Timestamp::now())},
    });
    if !resource_version.is_empty() {
        lease["metadata"]["resourceVersion"] = resource_version.into();
    }
    lease
}

pub fn to_protobuf(lease: &Value) -> Vec<u8> {
    let text = |pointer: &str| lease.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned();
    let renewed = text("/spec/renewTime").parse::<Timestamp>().ok();
    let raw = LeaseProto {
        metadata: ObjectMetaProto {
            name: text("/metadata/name"),
            namespace: text("/metadata/namespace"),
            resource_version: text("/metadata/resourceVersion"),
        },
        spec: LeaseSpecProto {
            holder: text("/spec/holderIdentity"),
            duration: lease["spec"]["leaseDurationSeconds"].as_i64(),
            renewed: renewed.map(|time| MicroTimeProto { seconds: time.as_second(), nanos: time.subsec_nanosecond() }),
        },
    };
    let envelope =
        LeaseEnvelopeProto { kind: TypeMetaProto { api: API.into(), kind: "Lease".into() }, raw: raw.encode_to_vec() };
    [MAGIC, &envelope.encode_to_vec()].concat()
}

pub fn from_protobuf(bytes: &[u8]) -> Option<Value> {
    let envelope = LeaseEnvelopeProto::decode(bytes.strip_prefix(MAGIC)?).ok()?;
    let LeaseProto { metadata, spec } = LeaseProto::decode(envelope.raw.as_slice()).ok()?;
    let renewed = spec.renewed.and_then(|time| Timestamp::new(time.seconds, time.nanos).ok());
    let mut lease = lease(&metadata.namespace, &metadata.name, &metadata.resource_version);
    lease["spec"] = json!({
        "holderIdentity": spec.holder,
        "leaseDurationSeconds": spec.duration,
        "renewTime": renewed.map(|time| format!("{time:.6}")),
    });
    Some(lease)
}

#[derive(Message)]
struct LeaseEnvelopeProto {
    #[prost(message, required, tag = "1")]
    kind: TypeMetaProto,
    #[prost(bytes = "vec", tag = "2")]
    raw: Vec<u8>,
}

#[derive(Message)]
struct TypeMetaProto {
    #[prost(string, tag = "1")]
    api: String,
    #[prost(string, tag = "2")]
    kind: String,
}

#[derive(Message)]
struct LeaseProto {
    #[prost(message, required, tag = "1")]
    metadata: ObjectMetaProto,
    #[prost(message, required, tag = "2")]
    spec: LeaseSpecProto,
}

#[derive(Message)]
struct ObjectMetaProto {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "3")]
    namespace: String,
    #[prost(string, tag = "6")]
    resource_version: String,
}

#[derive(Message)]
struct LeaseSpecProto {
    #[prost(string, tag = "1")]
    holder: String,
    #[prost(int64, optional, tag = "2")]
    duration: Option<i64>,
    #[prost(message, optional, tag = "4")]
    renewed: Option<MicroTimeProto>,
}

#[derive(Message)]
struct MicroTimeProto {
    #[prost(int64, tag = "1")]
    seconds: i64,
    #[prost(int32, tag = "2")]
    nanos: i32,
}
