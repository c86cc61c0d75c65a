#!/bin/sh
# The lab's container runtime. It refuses containers that are given any of the arguments in /run/refused.
previous=
for argument; do
    if [ "$previous" = --bundle ]; then
        if grep -Ff /run/refused "$argument/config.json" >/dev/null 2>&1; then exit 1; fi
        # Debian's crun refuses the version that containerd 2 states, though it understands all that is used of it.
        sed -i 's/"ociVersion":"[^"]*"/"ociVersion":"1.0.2"/' "$argument/config.json"
    fi
    previous=$argument
done
exec crun --cgroup-manager=disabled "$@"
