#!/usr/bin/env bash
# Stands in for MicroK8s's one service: starts the real components, each with the flags that kubelite would read from
# its file in args. The snap's own environment names the revision, and not `current`.
SNAP_DATA=$(realpath /var/snap/microk8s/current)
export SNAP_DATA
for program in kubelet kube-controller-manager kube-scheduler; do
    flags=()
    while read -r line; do
        eval "flags+=(\"$line\")"
    done <"$SNAP_DATA/args/$program"
    "/lab/$program" "${flags[@]}" &
done
wait -n
