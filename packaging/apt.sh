#!/usr/bin/env bash
# Installs the packages that are missing from the named lists, on Debian or Ubuntu. A list has one a line.
set -euo pipefail

mapfile -t packages < <(grep -hv '^#' "$@" | grep . | sort -u)
# Asked by what they provide too, since a later release may have renamed one.
installed=$(dpkg-query -W -f '${db:Status-Status} ${Package} ${Provides}\n' | grep '^installed ' | tr -s ', ' '\n')
mapfile -t missing < <(printf '%s\n' "${packages[@]}" | grep -vxFf <(echo "$installed"))
[ "${#missing[@]}" -gt 0 ] || exit 0

echo "installing ${missing[*]}" >&2
as_root=()
[ "$(id -u)" -eq 0 ] || as_root=(sudo)
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
