//! What an operator runs by hand: `report`, the fleet commands, `doctor`, `compare` and `demo`.

pub mod cluster;
pub mod compare;
pub mod demo;
pub mod doctor;
pub mod drain;
pub mod drill;
pub mod fleet;
pub mod inject;
pub mod mock;
pub mod report;
