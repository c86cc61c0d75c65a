//! The proxy's liveness check. It goes through the real listener but to no backend, so that a proxy whose servers are
//! all down still passes.

use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::credentials::serving;

pub const PATH: &str = "/leasegate/ping";
const ANSWER: &[u8; 12] = b"HTTP/1.1 200";

/// Pings the proxy whose certificate `ca_pem` signed. It has no time limit of its own.
pub async fn ping(address: SocketAddr, ca_pem: &str) -> anyhow::Result<()> {
    let tcp = TcpStream::connect(address).await?;
    tcp.set_nodelay(true)?;
    let mut tls = serving::connector(ca_pem, None)?.connect(address.ip().into(), tcp).await?;
    tls.write_all(format!("GET {PATH} HTTP/1.1\r\nHost: leasegate\r\nConnection: close\r\n\r\n").as_bytes()).await?;
    let mut answer = [0; ANSWER.len()];
    tls.read_exact(&mut answer).await?;
    anyhow::ensure!(answer == *ANSWER, "the listener refuses a ping");
    Ok(())
}
