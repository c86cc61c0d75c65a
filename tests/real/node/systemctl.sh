#!/bin/sh
# Hands its arguments to the stand-in for systemd in systemd.rs, and exits with its reply.
call=/run/systemctl/$$
echo "$*" >"$call.new" && mv "$call.new" "$call.request"
until [ -e "$call.reply" ]; do sleep 0.05; done
{ read -r status && text=$(cat); } <"$call.reply"
rm "$call.reply"
if [ "$1" = is-active ] || [ "$1" = show ]; then echo "$text"; else printf %s "$text" >&2; fi
exit "$status"
