//! Keeps a connection's stream windows at what the budget allows.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};

use crate::k8s::budget::Account;

/// Runs `driver`, which began with windows of `current`. A change is made when the connection next has work to do.
pub(super) fn follow<T: AsyncRead + AsyncWrite + Unpin>(
    mut driver: h2::client::Connection<T>,
    mut current: u32,
    widest: u32,
    account: Option<Arc<Account>>,
) -> impl Future<Output = Result<(), h2::Error>> {
    poll_fn(move |cx| {
        let wanted = account.as_ref().map_or(widest, |account| account.window(widest));
        // h2 refuses a change while the server has yet to acknowledge the last change.
        if wanted != current && driver.set_initial_window_size(wanted).is_ok() {
            current = wanted;
        }
        Pin::new(&mut driver).poll(cx)
    })
}
