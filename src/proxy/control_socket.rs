//! Serves the socket in the state directory through which `status`, `drain`, `undrain` and `drill` reach the proxy.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::anyhow;
use tokio::net::UnixListener;
use tokio::time::sleep;

use super::accept::ACCEPT_PAUSE;
use super::drill;
use super::monitoring::Monitoring;
use super::state::ProxyState;
use crate::telemetry::control::{self, ControlCommand};

pub async fn serve(state: Arc<ProxyState>, monitoring: Arc<Monitoring>) {
    loop {
        let listener = bind(&state).await;
        tokio::select! {
            () = accept_commands(&state, &monitoring, &listener) => {}
            () = wait_until_deleted(&state) => {}
        }
        // Closing it frees the deleted file, which is work for the disk.
        crate::base::disk::offload(move || drop(listener)).await;
    }
}

async fn bind(state: &ProxyState) -> UnixListener {
    let dir = &state.options.dir;
    let mut warned = false;
    loop {
        match control::bind(dir.clone()).await {
            Ok(listener) => return listener,
            Err(error) if !std::mem::replace(&mut warned, true) => tracing::warn!(
                "cannot make a socket in {}: {error}; `status` and `drain` need it writable, with room",
                dir.display()
            ),
            Err(_) => state.pause().await,
        }
    }
}

async fn accept_commands(state: &Arc<ProxyState>, monitoring: &Arc<Monitoring>, listener: &UnixListener) {
    loop {
        let state = state.clone();
        let monitoring = monitoring.clone();
        match listener.accept().await {
            Ok((stream, _)) => {
                _ = tokio::spawn(control::answer(stream, async move |command| {
                    execute(&state, &monitoring, command).await
                }))
            }
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn wait_until_deleted(state: &ProxyState) {
    loop {
        state.pause().await;
        if control::is_deleted(state.options.dir.clone()).await {
            return;
        }
    }
}

async fn execute(
    state: &Arc<ProxyState>,
    monitoring: &Monitoring,
    command: ControlCommand,
) -> anyhow::Result<serde_json::Value> {
    let parse = |address: String| address.parse().map_err(|error: String| anyhow!(error));
    let drains = &state.backends.drains;
    Ok(match command {
        ControlCommand::Status => serde_json::to_value(monitoring.status())?,
        ControlCommand::Drain { address, lasts } => {
            drains.once_stored(drains.drain(&parse(address)?, lasts)?).await.into()
        }
        ControlCommand::Undrain { address } => drains.once_stored(drains.undrain(&parse(address)?)?).await.into(),
        ControlCommand::Drill { backend, fault, lasts } => drill::begin(state, backend, fault, lasts)?.into(),
        ControlCommand::EndDrill => {
            state.drill_is_cancelled.store(true, Relaxed);
            serde_json::Value::Null
        }
    })
}
