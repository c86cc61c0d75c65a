//! Who is at the ends of a connection.

/// Which of the two nodes opened it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodeKind {
    Direct,
    Proxied,
}

/// An end of a connection.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Node,
    Server,
}

impl Side {
    pub fn other(self) -> Self {
        if self == Self::Node { Self::Server } else { Self::Node }
    }
}
