#!/bin/sh
# Hands its arguments to the stand-in for systemd in systemd.rs, and answers as it is told to.
call=/run/systemctl/$$
echo "$*" >"$call.new" && mv "$call.new" "$call.request"
until [ -e "$call.reply" ]; do sleep 0.05; done
{ read -r status && text=$(cat); } <"$call.reply"
rm "$call.reply"
if [ "$1" = is-active ] || [ "$1" = show ]; then echo "$text"; else printf %s "$text" >&2; fi
exit "$status"
