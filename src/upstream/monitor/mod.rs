//! The I/O around the health core: the monitor feeds it events, and the driver carries out its actions.

mod driver;
mod handle;
mod prober;

pub(super) use self::driver::HealthDriver;
pub use self::handle::Monitor;
