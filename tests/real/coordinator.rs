//! The coordinator, registered in a real API server.
