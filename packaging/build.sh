#!/usr/bin/env bash
# Builds the release's .deb and tarball. They run where glibc is at least as new as here.
#
#     packaging/build.sh [FOLDER [BINARY]]
#
# FOLDER is target/dist unless given. Without a BINARY it builds one. It needs dpkg-dev and jq.
set -euo pipefail
umask 022
root=$(realpath "$(dirname "$0")/..")
out=$(realpath -m "${1:-$root/target/dist}")
binary=${2:+$(realpath "$2")}
cd "$root"

metadata=$(cargo metadata --locked --format-version 1 --filter-platform x86_64-unknown-linux-gnu)
if [ -z "$binary" ]; then
    cargo build --locked --release --bin lma-lab
    binary=$(jq -r .target_directory <<<"$metadata")/release/lma-lab
fi
version=$("$binary" --version | cut -d ' ' -f 2)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The crates that are compiled into the binary ask for their notices to go with it.
third_party_licences() {
    local linked
    linked=$(cargo tree --locked -p lma-lab -e normal,no-proc-macro --prefix none | cut -d ' ' -f 1,2)
    jq -r --arg linked "$linked" '.packages[] | select(.source and ("\(.name) v\(.version)" | IN($linked | split("\n")[])))
        | [.name, .version, .license, .manifest_path, (.authors | join(", "))] | @tsv' <<<"$metadata" |
        while IFS=$'\t' read -r name release licence manifest authors; do
            printf '\n======== %s %s: %s\n%s\n\n' "$name" "$release" "$licence" "$authors"
            find "$(dirname "$manifest")" -maxdepth 2 -type f -regextype egrep -iregex '.*/(licen[cs]e|notice)[^/]*' -print0 |
                sort -z | xargs -0 -r cat
        done
}

# Both packages hold this tree, the .deb as /usr.
name=lma-lab-$version-x86_64-linux
tree=$work/$name
docs=$tree/share/doc/lma-lab
install -Ds "$binary" "$tree/bin/lma-lab"
mkdir -p "$docs" "$tree"/{include,share/{bash-completion/completions,zsh/site-functions,fish/vendor_completions.d}}
"$binary" allocators --port-header >"$tree/include/lma_port.h"
"$binary" completions bash >"$tree/share/bash-completion/completions/lma-lab"
"$binary" completions zsh >"$tree/share/zsh/site-functions/_lma-lab"
"$binary" completions fish >"$tree/share/fish/vendor_completions.d/lma-lab.fish"
"$binary" man -o "$tree/share/man/man1"
gzip -9n "$tree"/share/man/man1/*
# With the files that the manual links to.
cp -r --parents --no-preserve=mode README.md CHANGELOG.md LICENSE-* docs port/{example,include} .github/workflows "$docs"
third_party_licences >"$docs/LICENSES-THIRD-PARTY"

mkdir -p "$out"
tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner -czf "$out/$name.tar.gz" "$name"

package=$work/package
mkdir -p "$package/DEBIAN" "$work/debian"
mv "$tree" "$package/usr"
mv "$package"/usr/share/zsh/{site-functions,vendor-completions}
{
    echo "lma-lab is under the MIT licence below or, at your option, /usr/share/common-licenses/Apache-2.0."
    echo "LICENSES-THIRD-PARTY, beside this file, covers the libraries that are compiled into it."
    echo
    cat LICENSE-MIT
} >"$package/usr/share/doc/lma-lab/copyright"
# dpkg-shlibdeps insists on a source package around it.
touch "$work/debian/control"
depends=$(cd "$work" && dpkg-shlibdeps -O package/usr/bin/lma-lab)
{
    cat packaging/control
    echo "Version: $version"
    echo "Depends: ${depends#shlibs:Depends=}"
    echo "Installed-Size: $(du -sk --apparent-size "$package/usr" | cut -f 1)"
} >"$package/DEBIAN/control"
(cd "$package" && find usr -type f -print0 | sort -z | xargs -0 md5sum >DEBIAN/md5sums)
deb=lma-lab_${version}_amd64.deb
dpkg-deb --root-owner-group -Zgzip --build "$package" "$out/$deb" >/dev/null
(cd "$out" && sha256sum "$name.tar.gz" "$deb" | tee SHA256SUMS)
