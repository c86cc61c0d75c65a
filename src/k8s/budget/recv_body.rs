//! The reader's end of a response whose backlog counts against a share.

use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::Frame;
use parking_lot::Mutex;

use super::account::Account;
use super::backlog::{Backlog, Interrupted};
use super::share::{BudgetedReader, Share};

pub struct RecvBody {
    reader: Arc<BudgetedReader>,
    share: Arc<Share>,
    id: u64,
}

impl RecvBody {
    pub fn new(stream: h2::RecvStream, account: &Account) -> Self {
        let reader =
            Arc::new(BudgetedReader { backlog: Mutex::new(Backlog::new(stream)), caller: account.caller.clone() });
        let share = account.share().clone();
        Self { id: share.register(reader.clone()), reader, share }
    }

    pub fn poll_frame(&self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Interrupted>>> {
        self.reader.backlog.lock().poll(cx, self.share.is_tight())
    }

    pub fn is_end_stream(&self) -> bool {
        self.reader.backlog.lock().is_end_stream()
    }
}

impl Drop for RecvBody {
    fn drop(&mut self) {
        self.share.unregister(self.id);
    }
}
