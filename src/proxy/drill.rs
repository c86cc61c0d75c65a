//! Stages a fault for the backend in use. The proxy itself keeps the time, so no command has to live to end it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{bail, ensure};
use tokio::time::{Instant, sleep_until};

use super::state::ProxyState;
use crate::base::staging::{StageGuard, StagedFault};
use crate::health::assessment::Assessment;
use crate::health::state::BackendState;
use crate::policy::load::BudgetState;
use crate::telemetry::record::Event;
use crate::telemetry::status::DrillStatus;

const LONGEST: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub fn begin(state: &Arc<ProxyState>, backend: SocketAddr, fault: StagedFault, lasts: Duration) -> anyhow::Result<()> {
    ensure!(lasts <= LONGEST, "a drill lasts at most {}", humantime::format_duration(LONGEST));
    ensure!(state.stage.server().is_none(), "a drill is already running; wait for its end");
    ensure!(state.has_port.load(Relaxed), "the proxy waits for its port, so it protects nothing yet");
    let ranking = assessments(state);
    let Some((in_use, others)) = ranking.split_first().filter(|(in_use, _)| in_use.address == backend) else {
        bail!("the proxy has just left {backend}; see `leasegate status`, and try again");
    };
    let is_sound = |server: &Assessment| server.works && server.is_fit() && !server.member.hides_others();
    ensure!(
        others.iter().any(|other| is_sound(other)),
        "no second API server is sound, so the proxy would have nowhere to go; see `leasegate status`"
    );
    ensure!(is_sound(in_use), "{backend} is in real trouble: {}", in_use.reason);
    let working: Vec<_> = others.iter().filter(|other| other.is_fit()).map(|other| other.address).collect();
    if let Some(trouble) = real_trouble(state, backend, &working) {
        bail!("this is no time for a drill: {trouble}");
    }
    let left = state.backends.monitor.load_budget().1;
    let reserve = state.settings.live.load().load_budget as f64 / 2.0;
    ensure!(left >= reserve, "the load budget has yet to refill for a real fault; try again in a minute");

    tracing::warn!(
        "a drill begins: for {}, {backend} will look {}",
        humantime::format_duration(lasts),
        fault.describe()
    );
    let event = Event::Drill { backend: backend.to_string(), fault, seconds: lasts.as_secs_f64() };
    state.journal.write(event, Duration::ZERO);
    *state.drill.lock() = Some(DrillStatus { backend, fault, running: true, trouble: None });
    state.drill_is_cancelled.store(false, Relaxed);
    let staged = state.stage.begin(backend, fault);
    tokio::spawn(supervise(state.clone(), staged, backend, working, Instant::now() + lasts));
    Ok(())
}

async fn supervise(
    state: Arc<ProxyState>,
    staged: StageGuard,
    backend: SocketAddr,
    working: Vec<SocketAddr>,
    end: Instant,
) {
    let mut trouble = None;
    while trouble.is_none() && Instant::now() < end && !state.drill_is_cancelled.load(Relaxed) {
        sleep_until(end.min(Instant::now() + POLL_INTERVAL)).await;
        trouble = real_trouble(&state, backend, &working);
    }
    drop(staged);
    match &trouble {
        Some(trouble) => tracing::warn!("the drill has been stopped, because {trouble}"),
        None => tracing::info!("the drill is over"),
    }
    state.journal.write(Event::DrillEnd { trouble: trouble.clone() }, Duration::ZERO);
    if let Some(drill) = &mut *state.drill.lock() {
        *drill = DrillStatus { running: false, trouble, ..drill.clone() };
    }
}

/// `working` are the other backends that were sound at the start.
fn real_trouble(state: &ProxyState, staged: SocketAddr, working: &[SocketAddr]) -> Option<String> {
    let has_changed = |server: &&Arc<Assessment>| {
        let has_failed = matches!(server.state, BackendState::Failed | BackendState::Degraded);
        (server.address == staged && server.is_leaving())
            || (working.contains(&server.address) && (has_failed || server.is_leaving()))
    };
    let budget = state.backends.monitor.load_budget().0;
    if let Some(server) = assessments(state).iter().find(has_changed) {
        Some(format!("{} is {}: {}", server.address, server.state.name(), server.reason))
    } else if budget != BudgetState::Available {
        Some(format!("the load budget is `{}`", budget.name()))
    } else if state.leases.stats.lock().last_failed {
        Some("a lease request has failed".into())
    } else {
        state.backends.tasks.stopping.is_cancelled().then(|| "the proxy is stopping".into())
    }
}

fn assessments(state: &ProxyState) -> Vec<Arc<Assessment>> {
    state.backends.monitor.snapshot.ranking().iter().map(|backend| backend.assessment()).collect()
}
