//! Background tasks that are meant to run for as long as their owner does.

use std::sync::{Arc, OnceLock};

use tokio_util::sync::CancellationToken;

#[derive(Clone, Default)]
pub struct Tasks {
    /// Ends every task.
    pub stopping: CancellationToken,
    first_lost: Arc<OnceLock<&'static str>>,
    one_is_lost: CancellationToken,
}

impl Tasks {
    pub fn spawn(&self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        let guard = TaskGuard { tasks: self.clone(), name };
        tokio::spawn(async move {
            guard.tasks.stopping.run_until_cancelled(task).await;
            drop(guard);
        });
    }

    /// Waits until a task has ended or panicked before it was told to stop, and names it.
    pub async fn lost(&self) -> &'static str {
        self.one_is_lost.cancelled().await;
        self.first_lost.get().copied().unwrap_or_default()
    }
}

/// Reports its task as lost when dropped, which also happens on a panic.
struct TaskGuard {
    tasks: Tasks,
    name: &'static str,
}

impl Drop for TaskGuard {
    fn drop(&mut self) {
        if !self.tasks.stopping.is_cancelled() {
            _ = self.tasks.first_lost.set(self.name);
            self.tasks.one_is_lost.cancel();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::{sleep, timeout};

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[tokio::test(start_paused = true)]
    async fn a_task_that_returns_or_panics_is_named() {
        let returning = Tasks::default();
        let panicking = Tasks::default();
        returning.spawn("steady", std::future::pending());
        returning.spawn("returns", sleep(MINUTE));
        panicking.spawn("panics", async { panic!("on purpose") });
        assert!(timeout(MINUTE / 2, returning.lost()).await.is_err());
        assert_eq!(timeout(MINUTE, returning.lost()).await, Ok("returns"));
        assert_eq!(timeout(MINUTE, panicking.lost()).await, Ok("panics"));
    }

    #[tokio::test(start_paused = true)]
    async fn stopping_loses_none() {
        let tasks = Tasks::default();
        tasks.spawn("steady", std::future::pending());
        tasks.stopping.cancel();
        assert!(timeout(MINUTE, tasks.lost()).await.is_err());
    }
}
