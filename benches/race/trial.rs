//! A trial goes through every step at a small size. It checks the race itself, and its figures mean nothing.

use std::sync::atomic::{AtomicBool, Ordering};

static ON: AtomicBool = AtomicBool::new(false);

pub fn set(on: bool) {
    ON.store(on, Ordering::Relaxed);
}

pub fn or<T>(full: T, in_a_trial: T) -> T {
    if ON.load(Ordering::Relaxed) { in_a_trial } else { full }
}
