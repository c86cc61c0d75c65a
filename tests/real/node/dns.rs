//! A name server on a host's loopback that knows one name.

use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

use crate::lab::{Background, Host};

const HEADER: usize = 12;

pub fn serve(host: &Host, name: &str, address: Ipv4Addr) -> Background {
    let socket = host.in_network(|| UdpSocket::bind("127.0.0.1:53")).unwrap();
    socket.set_nonblocking(true).unwrap();
    let labels = name.split('.').chain([""]).flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes()));
    let known: Vec<u8> = labels.collect();
    Background::every(Duration::from_millis(20), move || {
        let mut query = [0; 1500];
        while let Ok((_, peer)) = socket.recv_from(&mut query) {
            let end = HEADER + query[HEADER..].iter().position(|&byte| byte == 0).unwrap() + 1;
            let is_known = query[HEADER..end].eq_ignore_ascii_case(&known);
            let has_answer = is_known && query[end..end + 2] == [0, 1];
            let mut reply = query[..end + 4].to_vec();
            let code = if is_known { 0 } else { 3 };
            reply[2..HEADER].copy_from_slice(&[0x85, 0x80 | code, 0, 1, 0, has_answer.into(), 0, 0, 0, 0]);
            if has_answer {
                // The question's name, type A, class IN, for 60 s.
                reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4].into_iter().chain(address.octets()));
            }
            socket.send_to(&reply, peer).unwrap();
        }
    })
}
