#!/usr/bin/env bash
# Fills the redis on this socket with keys, and then deletes nine in ten of them.
set -euo pipefail
redis-benchmark -s "$1" -q -t set -n 400000 -r 1000000 -d 200 -P 64 >/dev/null
redis-cli -s "$1" keys '*[1-9]' | xargs redis-cli -s "$1" del >/dev/null
