//! An API server's process: tasks that freeze and die together.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::simulation::world::World;

pub struct Process {
    pub world: Arc<World>,
    pub server: usize,
    /// Cancelled by SIGTERM.
    pub stopping: CancellationToken,
    pub go_away: Notify,
    tasks: Mutex<JoinSet<()>>,
    /// While it is frozen, the tasks that would have run.
    frozen: Arc<Mutex<Option<Vec<Waker>>>>,
}

impl Process {
    pub fn new(world: Arc<World>, server: usize) -> Arc<Self> {
        Arc::new(Self {
            world,
            server,
            stopping: CancellationToken::new(),
            go_away: Notify::new(),
            tasks: Mutex::default(),
            frozen: Arc::default(),
        })
    }

    pub fn spawn(&self, task: impl Future<Output: Send> + Send + 'static) {
        let frozen = self.frozen.clone();
        let mut tasks = self.tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(async move {
            let mut task = pin!(task);
            poll_fn(|cx| {
                if let Some(waiting) = &mut *frozen.lock() {
                    waiting.push(cx.waker().clone());
                    return Poll::Pending;
                }
                task.as_mut().poll(cx).map(drop)
            })
            .await;
        });
    }

    pub fn freeze(&self) {
        *self.frozen.lock() = Some(Vec::new());
    }

    pub fn thaw(&self) {
        for waker in self.frozen.lock().take().unwrap_or_default() {
            waker.wake();
        }
    }

    pub fn kill(&self) {
        self.tasks.lock().abort_all();
    }
}
