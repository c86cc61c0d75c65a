//! Tells from the journal what happened to a Lease.
