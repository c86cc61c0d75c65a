//! The layouts that people really run, and how they change. The longest tests are here, and the name sorts them first.

mod balancer;
mod components;
mod election;
mod renewer;
mod rollout;
mod upgrade;
