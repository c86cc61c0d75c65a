//! The layouts that people really run, and how they change.

mod balancer;
mod components;
mod election;
mod renewer;
mod rollout;
mod upgrade;
