//! A simulated API server, for the demo and the tests.
