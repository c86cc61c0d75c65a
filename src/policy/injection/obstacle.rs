//! Why a pod is left alone.

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Obstacle {
    #[error("it is on the host's network, whose ports it shares with other pods")]
    HostNetwork,
    #[error("it is a static pod")]
    Static,
    #[error("it runs on Windows")]
    Windows,
    #[error("it mounts no service account token")]
    NoToken,
    #[error("it mounts files of its own where the service account's belong")]
    OwnAccount,
    #[error("it sets its own {0}")]
    OwnVariable(&'static str),
    #[error("it already has a container or a volume named {0}")]
    NameTaken(&'static str),
    #[error("it has none of the imagePullSecrets that the sidecar's image needs ({0})")]
    NoPullSecret(String),
    #[error("the {0} has no room for the sidecar's {1}")]
    NoRoom(String, String),
}
