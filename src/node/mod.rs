//! Installs the proxy on a host, keeps the client served there, and removes the proxy again.
//!
//! The **setup** is what `install` decided, stored for the watchdog and the next `install`. The **route** is the way
//! that a client takes to the API: through the proxy, through the watchdog's relay on the same port, or **direct**, on
//! its own kubeconfig. To be **sent direct** is the last resort, and lasts until the host reboots or `install` runs
//! again.
//!
//! Each module depends only on those above it.

// Names, the machine, and what is stored on it.
pub mod client;
pub mod host;
pub mod setup;

// Calling the proxy.
pub mod probe_client;

// Reading the host.
pub mod detect;

// Writing files.
pub mod files;

// Changing the client's route, and reporting it.
pub mod route;
pub mod status;

// The Node condition that reports the route to the cluster.
pub mod condition;

// Finding out whether a proxy would work.
pub mod check;

// The commands that act.
pub mod install;
pub mod uninstall;
pub mod watchdog;

// The chart's pod, which has the host run `install` and `uninstall`.
pub mod installer;
