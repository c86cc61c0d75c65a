//! An HTTP/2 caller that reads a response only when the test does.

use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use h2::client::{ResponseFuture, SendRequest};
use http::{Request, Response};
use leasegate::mock::{Login, Protocol};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::rig::Rig;
use super::wait::{ms, soon, until};

pub struct SlowReader {
    sender: SendRequest<Bytes>,
    token: Option<String>,
    /// While it is true, not even the socket is read, as when the caller's process is stopped.
    frozen: tokio::sync::watch::Sender<bool>,
    _driver: AbortOnDropHandle<()>,
}

impl SlowReader {
    /// The proxy may send `window` bytes of each response that is not being read.
    pub async fn connect(rig: &Rig, login: &Login, window: u32) -> Self {
        let kubeconfig = rig.path("state/kubeconfig");
        let stream = soon("a handshake", login.handshake(&kubeconfig, Protocol::Http2)).await.unwrap();
        let mut builder = h2::client::Builder::new();
        builder.initial_window_size(window).initial_connection_window_size(1 << 30);
        let (sender, mut connection) = soon("the preface", builder.handshake(stream)).await.unwrap();
        let (frozen, mut changes) = tokio::sync::watch::channel(false);
        let driver = tokio::spawn(async move {
            while changes.wait_for(|frozen| !frozen).await.is_ok() {
                tokio::select! { _ = &mut connection => return, _ = changes.changed() => {} }
            }
        });
        Self { sender, token: login.token.clone(), frozen, _driver: AbortOnDropHandle::new(driver) }
    }

    pub fn get(&self, path: &str) -> ResponseFuture {
        self.try_get(path).unwrap()
    }

    /// `None` if the proxy has closed the connection.
    pub fn try_get(&self, path: &str) -> Option<ResponseFuture> {
        let mut request = Request::get(format!("https://localhost{path}")).header("user-agent", "slow-reader");
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        self.sender.clone().send_request(request.body(()).unwrap(), true).ok().map(|(answer, _)| answer)
    }

    /// The bodies of `count` responses, none of them read.
    pub async fn open(&self, path: &str, count: usize) -> Vec<RecvStream> {
        let answers = futures_util::future::try_join_all((0..count).map(|_| self.get(path)));
        let answers = soon("the headers", answers).await.unwrap();
        answers.into_iter().inspect(|answer| assert_eq!(answer.status(), 200)).map(Response::into_body).collect()
    }

    pub fn freeze(&self, frozen: bool) {
        self.frozen.send_replace(frozen);
    }
}

/// Reads a body of `/mock/bytes/N` to its end, with a `pause` after each MiB, and returns its length.
pub async fn read_to_end_slowly(mut body: RecvStream, pause: Duration) -> Result<usize, h2::Error> {
    let mut length = 0;
    while let Some(data) = soon("more of a body", body.data()).await.transpose()? {
        if let (Some(first), Some(last)) = (data.first(), data.last()) {
            assert_eq!([usize::from(*first), usize::from(*last)], [length % 251, (length + data.len() - 1) % 251]);
        }
        if (length + data.len()) >> 20 > length >> 20 {
            sleep(pause).await;
        }
        length += data.len();
        _ = body.flow_control().release_capacity(data.len());
    }
    Ok(length)
}

impl Rig {
    /// Waits until the servers can send no more of `/mock/bytes/N`, and returns how much they have sent.
    pub async fn until_backpressure(&self) -> u64 {
        until("flow control stops the servers", async || {
            let sent = self.cluster.streamed();
            sleep(ms(500)).await;
            self.cluster.streamed() == sent
        })
        .await;
        self.cluster.streamed()
    }
}
