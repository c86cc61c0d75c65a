//! The controller manager and operators behind the proxy.
