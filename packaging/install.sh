#!/usr/bin/env bash
# Installs lma-lab from this checkout, with the compilers and the allocators that it knows by name.
# Any arguments go to `cargo install`.
set -euo pipefail
root=$(dirname "$0")/..

if command -v apt-get >/dev/null; then
    "$root/packaging/apt.sh" "$root"/.ci/packages/{compilers,allocators}.txt
else
    echo "this is not Debian or Ubuntu: install a C and a C++ compiler, and the allocators to compare, yourself" >&2
fi
cargo install --locked --path "$root" "$@"
