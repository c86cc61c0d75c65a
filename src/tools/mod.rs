//! What an operator runs by hand: `report`, the fleet commands, `doctor`, `compare` and `demo`.

pub mod compare;
pub mod demo;
pub mod doctor;
pub mod fleet;
pub mod mock;
pub mod report;
