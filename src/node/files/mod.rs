//! What an install leaves on the host: the manifest and units, the state directory's two files, and the image.

pub mod containerd;
pub mod image;
mod mounts;
pub mod plan;
pub mod render;
pub mod state;
