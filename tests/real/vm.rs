//! A worker under a real systemd and the real kubeadm. Start these with `tests/real/run --vm`.

mod busy;
mod chart;
mod guest;
mod kubeadm;
mod life;
mod microk8s;
mod upgrade;
mod worker;
