//! Reports, comparisons and metrics of real incidents.
