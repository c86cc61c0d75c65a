//! The health core's shell: it is told what happens here, and its driver carries out the orders.

mod driver;
mod handle;
mod prober;

pub(super) use self::driver::HealthDriver;
pub use self::handle::Monitor;
