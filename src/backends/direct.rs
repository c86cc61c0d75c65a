//! One connection to one server, with nothing of the proxy's about it: no failover, no retry, client-go's pings.

use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};

use super::transport::{Connection, Head, Lane, Payload, Target, dial};
use super::{Download, Failure};
use crate::config::Config;
use crate::credentials::Credentials;
use crate::policy::member::Member;

#[derive(Clone)]
pub struct Direct {
    connection: Arc<Connection>,
    credentials: Arc<Credentials>,
}

impl Direct {
    pub async fn open(credentials: Arc<Credentials>, address: SocketAddr) -> Result<Self, Failure> {
        let target = Target::new(address, &Member::default(), &credentials)?;
        let connection = dial(target, Lane::Other, true, &credentials, &Config::default(), None).await?;
        Ok(Self { connection, credentials })
    }

    /// The request's URI is a path and a query.
    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<Download>, Failure> {
        let (parts, body) = request.into_parts();
        self.connection.slot().send(&Head::own(parts, &self.credentials).await?, &mut Payload::Whole(body)).await
    }

    pub async fn get(&self, path: &str) -> Result<Response<Bytes>, Failure> {
        let (head, mut payload) = (Head::get(path, &self.credentials).await?, Payload::EMPTY);
        Download::whole(self.connection.slot().send(&head, &mut payload).await?).await
    }
}
