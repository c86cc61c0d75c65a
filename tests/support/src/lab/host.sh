#!/usr/bin/env bash
# host.sh NAME NUMBER DIR: makes fresh namespaces a host on the lab's switch, and keeps them alive.
set -eu
name=$1 number=$2 dir=$3
echo "$name" >/proc/sys/kernel/hostname

# The host may write anywhere that an installer does, and the machine sees none of it.
for top in etc opt usr var; do
    mkdir -p "$dir/$top" "$dir/$top.work"
    mount -t overlay overlay -o "lowerdir=/$top,upperdir=$dir/$top,workdir=$dir/$top.work" "/$top"
done
for empty in /run /etc/kubernetes /etc/cni /etc/containerd /var/lib/kubelet /var/lib/containerd /var/log; do
    mkdir -p "$empty"
    mount -t tmpfs -o mode=755 tmpfs "$empty"
done
rm -f /etc/resolv.conf
touch /etc/resolv.conf
printf '127.0.0.1 localhost\n10.77.0.%s %s\n' "$number" "$name" >/etc/hosts
printf '%032d\n' "$number" >/etc/machine-id

ip -batch - <<LINKS
link set lo up
link add eth0 type veth peer name port$number netns 1
address add 10.77.0.$number/16 dev eth0
address add fd77::$number/64 dev eth0 nodad
link set eth0 up
LINKS
nsenter --target 1 --net ip link set "port$number" master switch up

# A connection that was opened before the first NAT rule would be moved by a later one.
nft -f - <<RULES
table ip routes {
    chain floating { type nat hook output priority -100; }
    chain service { type nat hook output priority -101; ip daddr 10.77.1.1 tcp dport 443 dnat to 10.77.2.1:6443; }
}
table inet faults {
    chain input { type filter hook input priority 0; iifname "lo" accept; }
    chain output { type filter hook output priority 0; oifname "lo" accept; }
}
RULES
echo ready
exec sleep infinity
