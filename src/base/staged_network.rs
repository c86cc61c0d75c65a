//! The host's network, on which a drill can make one server look powered off.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::network::{Io, Network, System};
use super::staging::{Stage, StageGate, StagedFault};

pub struct StagedNetwork(pub Stage);

/// No byte is lost: what is held back passes when the fault ends.
struct StagedSocket {
    io: Box<dyn Io>,
    reading: StageGate,
    writing: StageGate,
}

impl Network for StagedNetwork {
    fn connect(&self, address: SocketAddr) -> BoxFuture<'static, io::Result<Box<dyn Io>>> {
        let [dialling, reading, writing] = [(); 3].map(|()| self.0.gate(address, StagedFault::PowerOff));
        Box::pin(async move {
            dialling.open().await;
            Ok(Box::new(StagedSocket { io: System.connect(address).await?, reading, writing }) as Box<dyn Io>)
        })
    }

    fn is_local(&self, ip: IpAddr) -> bool {
        System.is_local(ip)
    }

    fn wall_clock(&self) -> Timestamp {
        System.wall_clock()
    }

    fn has_kernel_tcp(&self) -> bool {
        true
    }

    fn stage(&self) -> Option<&Stage> {
        Some(&self.0)
    }
}

impl AsyncRead for StagedSocket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        ready!(self.reading.poll_open(cx));
        Pin::new(&mut self.io).poll_read(cx, buffer)
    }
}

impl AsyncWrite for StagedSocket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.writing.poll_open(cx));
        Pin::new(&mut self.io).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.writing.poll_open(cx));
        Pin::new(&mut self.io).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
