//! An image of busybox, for sandboxes and test pods.

use super::Host;

/// It sleeps until SIGTERM unless told otherwise, and has all of busybox in /bin. Use `imagePullPolicy: Never`.
pub const BUSYBOX: &str = "lab.invalid/busybox:1";

/// Loads the image that its argument names.
pub const LOAD_BUSYBOX: &str = r#"
mkdir -p /var/tmp/busybox/root/{bin,tmp} && cd /var/tmp/busybox
cp "$(command -v busybox)" root/bin/
chroot root /bin/busybox --install -s /bin
tar -C root -cf layer.tar .
cat >config.json <<END
{"architecture": "$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')", "os": "linux",
 "config": {"Env": ["PATH=/bin"], "Cmd": ["sh", "-c", "trap exit TERM; sleep 86400 & wait"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <layer.tar | cut -c1-64)"]}}
END
echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"$1\"], \"Layers\": [\"layer.tar\"]}]" >manifest.json
tar -c manifest.json config.json layer.tar | ctr -n k8s.io images import --no-unpack -
"#;

pub fn load_busybox(host: &Host) {
    host.run(&["bash", "-euc", LOAD_BUSYBOX, "image", BUSYBOX]);
}
