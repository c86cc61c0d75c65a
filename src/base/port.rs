//! Listening sockets that can be made before their port is free.

use std::io;
use std::net::{SocketAddr, TcpListener};

use socket2::{Domain, SockRef, Socket, Type};

/// Callers wait here while the serving process is replaced.
const BACKLOG: i32 = 4096;

/// A socket for `address` that is not bound yet. Once one process [`take`]s the port with it, every process that
/// shares the socket has the port.
pub fn unbound(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    Ok(socket.into())
}

/// Fails while another socket listens there. Safe to repeat.
pub fn take(socket: &TcpListener, address: SocketAddr) -> io::Result<()> {
    if socket.local_addr()?.port() == 0 {
        SockRef::from(socket).bind(&address.into())?;
    }
    SockRef::from(socket).listen(BACKLOG)
}

pub fn open(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = unbound(address)?;
    take(&socket, address).map(|()| socket)
}

pub fn into_async(listener: TcpListener) -> io::Result<tokio::net::TcpListener> {
    listener.set_nonblocking(true)?;
    tokio::net::TcpListener::from_std(listener)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_changes_hands_only_when_its_holder_lets_go() {
        let holder = open(([127, 0, 0, 1], 0).into()).unwrap();
        let address = holder.local_addr().unwrap();
        let waiting = unbound(address).unwrap();
        let copy = waiting.try_clone().unwrap();
        assert_eq!(take(&waiting, address).unwrap_err().kind(), io::ErrorKind::AddrInUse);
        // A process that another test is forking may hold a copy for a moment, which closing would not end.
        rustix::net::shutdown(&holder, rustix::net::Shutdown::Both).unwrap();
        take(&waiting, address).unwrap();
        take(&copy, address).unwrap();
        assert_eq!(copy.local_addr().unwrap(), address);
    }
}
