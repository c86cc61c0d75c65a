//! Examines a cluster from outside, one API server at a time.
