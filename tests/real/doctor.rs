//! `leasegate doctor` on a real cluster.
