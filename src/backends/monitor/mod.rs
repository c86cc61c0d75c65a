//! The health core's shell: it is told what happens here, and its driver carries out the orders.

mod driver;
mod examiner;
mod shell;

pub(super) use self::driver::Driver;
pub use self::shell::Monitor;
