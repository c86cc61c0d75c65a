//! Gets the proxy onto a host, and off it again.
