#!/usr/bin/env bash
# sandbox.sh DIR: the first process of a lab's namespaces. It prints its outer process id, and lives until its
# standard input closes, as it does however the test ends. The kernel then kills everything else in the lab.
set -eu
read -r outer_pid _ </proc/self/stat
mount -t proc proc /proc

# A kubelet sets these for the whole machine, unless they already have its values.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    stand_in=$1/sysctl-$(basename "${setting%=*}")
    echo "${setting#*=}" >"$stand_in"
    mount --bind "$stand_in" "/proc/sys/${setting%=*}"
done
# crun refuses a mix of both cgroup versions.
if mountpoint -q /sys/fs/cgroup/unified; then umount /sys/fs/cgroup/unified; fi

ip link add switch type bridge
ip link set switch up
echo "$outer_pid"
# Waiting for a child, the shell also reaps orphans.
cat >/dev/null
exit
