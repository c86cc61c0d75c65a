//! Drains an API server on every node when its Node is cordoned.
