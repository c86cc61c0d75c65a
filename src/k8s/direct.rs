//! One connection to one server, with no failover and no retry. It pings as client-go does.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use tokio::time::{sleep_until, timeout};

use super::credentials::Credentials;
use super::transport::{ConnHandle, Connection, DialTarget, Dialler, Download, Failure, Head, Payload};
use crate::base::config::Live;
use crate::base::network::{Network, System};
use crate::health::member::Member;
use crate::policy::classify::Lane;

const PING_AFTER: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Direct {
    connection: Arc<Connection>,
    credentials: Arc<Credentials>,
}

impl Direct {
    pub async fn open(credentials: Arc<Credentials>, address: SocketAddr) -> Result<Self, Failure> {
        Self::open_on(Arc::new(System), credentials, address).await
    }

    pub async fn open_on(
        network: Arc<dyn Network>,
        credentials: Arc<Credentials>,
        address: SocketAddr,
    ) -> Result<Self, Failure> {
        let target = DialTarget::new(address, &Member::default(), &credentials)?;
        let dialler = Dialler::new(network, Live::default());
        let (connection, round_trip) = dialler.dial(target, Lane::Main, true, &credentials, None).await?;
        if round_trip.is_some() {
            let conn = connection.conn.clone();
            tokio::spawn(async move {
                tokio::select! { () = conn.ended() => {}, () = until_dead(&conn) => conn.close() }
            });
        }
        Ok(Self { connection, credentials })
    }

    /// The request's URI is a path and a query.
    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<Download>, Failure> {
        let (parts, body) = request.into_parts();
        self.connection.slot().send(&Head::own(parts, &self.credentials).await?, &mut Payload::Whole(body)).await
    }

    pub async fn get(&self, path: &str) -> Result<Response<Bytes>, Failure> {
        let head = Head::get(path, &self.credentials).await?;
        let mut payload = Payload::EMPTY;
        Download::whole(self.connection.slot().send(&head, &mut payload).await?).await
    }
}

/// Returns when the connection has been idle and then misses a ping.
async fn until_dead(conn: &ConnHandle) {
    loop {
        let heard = conn.heard();
        sleep_until(heard + PING_AFTER).await;
        if heard == conn.heard() && timeout(PING_TIMEOUT, conn.ping()).await != Ok(true) {
            return;
        }
    }
}
