//! The flags by which an administrator's command finds its cluster.

use std::path::PathBuf;

use crate::tools::cluster::{self, ClusterAccess};

#[derive(clap::Args)]
pub struct ClusterFlags {
    /// An administrator's kubeconfig [default: as for kubectl]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The context to use [default: the kubeconfig's current one]
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
}

impl ClusterFlags {
    pub fn is_given(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some()
    }

    pub async fn access(&self) -> anyhow::Result<ClusterAccess> {
        ClusterAccess::load(self.kubeconfig.as_deref(), self.context.as_deref()).await
    }

    pub async fn connect(&self) -> anyhow::Result<kube::Client> {
        cluster::connect(self.access().await?)
    }
}
