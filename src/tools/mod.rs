//! What an operator runs by hand: reports, examinations, comparisons and the demo.

pub mod compare;
pub mod demo;
pub mod doctor;
pub mod fleet;
pub mod mock;
pub mod report;
