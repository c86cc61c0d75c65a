#!/bin/sh
# The lab's runtime, made to refuse containers that are given any of the arguments in /run/refused.
previous=
for argument; do
    if [ "$previous" = --bundle ] && grep -Ff /run/refused "$argument/config.json" >/dev/null 2>&1; then exit 1; fi
    previous=$argument
done
exec crun --cgroup-manager=disabled "$@"
