//! Tests against a real control plane. Start them with `tests/real/run`.
