//! `check`, `image`, `install` and `uninstall` on directories that stand for hosts. No root is needed.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod check;
mod choose;
mod compatibility;
mod controllers;
mod deploy;
mod files;
mod fixture;
mod image;
mod install;
mod layouts;
mod microk8s;
mod uninstall;
