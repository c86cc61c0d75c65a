//! Measures a direct connection beside the proxy.
