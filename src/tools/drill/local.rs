//! Runs a drill on the node itself.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{Instant, sleep};

use super::event::DrillEvent;
use crate::base::staging::{Stage, StagedFault};
use crate::telemetry::control::{self, ControlCommand};
use crate::tools::compare::heartbeat;
use crate::tools::compare::node::{self, NodeOptions};

/// That of `compare`, so that the figures of the two can be set side by side.
const CALL_INTERVAL: Duration = Duration::from_millis(500);
/// Both sides are seen to work first.
const WARM_UP: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// `stop` ends it early.
pub async fn run(
    dir: &Path,
    fault: StagedFault,
    lasts: Duration,
    stop: impl Future<Output = ()>,
    emit: impl Fn(DrillEvent),
) -> Result<()> {
    let status = control::status(dir).await?;
    let server: SocketAddr = status.active.as_ref().context("the proxy knows no API server")?.parse()?;
    let (mut heartbeats, _) = node::heartbeats(dir, &status, NodeOptions::default()).await?;
    heartbeats[0].first_server = Some(server);
    let stage = heartbeats[0].stage.clone();
    node::prepare(&mut heartbeats).await?;

    emit(DrillEvent::Began { client: status.client });
    let start = Instant::now();
    let clock = || start.elapsed().as_secs_f64();
    let script = async {
        sleep(WARM_UP).await;
        control::ask::<()>(dir, &ControlCommand::Drill { backend: server, fault, lasts }).await?;
        emit(DrillEvent::Staged { server: server.to_string(), at: clock() });
        anyhow::Ok(until_over(dir, &stage, server, fault).await)
    };
    let trouble = tokio::select! {
        never = heartbeat::run_both(heartbeats, CALL_INTERVAL, clock, |call| emit(DrillEvent::Call(call))) => match never {},
        trouble = script => trouble?,
        () = stop => {
            // Before the fault is staged, any drill that runs is another's.
            if start.elapsed() >= WARM_UP {
                control::ask::<()>(dir, &ControlCommand::EndDrill).await?;
            }
            None
        }
    };
    emit(DrillEvent::Ended { at: clock(), trouble });
    Ok(())
}

/// Stages the fault for the direct side for as long as the proxy has it. Returns the trouble that ended it, if any did.
async fn until_over(dir: &Path, stage: &Stage, server: SocketAddr, fault: StagedFault) -> Option<String> {
    let _staged = stage.begin(server, fault);
    loop {
        sleep(POLL_INTERVAL).await;
        match control::status(dir).await.ok().and_then(|status| status.drill) {
            Some(drill) if drill.running => {}
            Some(drill) => return drill.trouble,
            None => return Some("the proxy has stopped or restarted".into()),
        }
    }
}
