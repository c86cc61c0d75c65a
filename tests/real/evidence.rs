//! What operators read: `report` and `compare` under real faults, the page in a browser, and the metrics in promtool.

mod browser;
mod compare;
mod monitoring;
mod report;
