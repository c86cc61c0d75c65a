//! The signals that ask a process to stop.

use tokio::signal::unix::{Signal, SignalKind, signal};

/// Catches its signals from the moment that it is made, and for the rest of the process's life.
pub struct StopSignal(Vec<Signal>);

impl StopSignal {
    /// SIGTERM and SIGINT.
    pub fn listen() -> std::io::Result<Self> {
        Ok(Self(vec![signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub fn or_hangup(mut self) -> std::io::Result<Self> {
        self.0.push(signal(SignalKind::hangup())?);
        Ok(self)
    }

    /// For the proxy, which reloads its files by itself and must not die of a SIGHUP that asks it to.
    pub fn ignoring_hangup(self) -> std::io::Result<Self> {
        signal(SignalKind::hangup()).map(|_| self)
    }

    pub async fn requested(&mut self) {
        futures_util::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}
