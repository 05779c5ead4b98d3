#!/usr/bin/env bash
# arm_sysroot.sh FOLDER PACKAGE...: unpacks Debian's arm64 packages, and all that they need, into FOLDER.
# It uses the system's sources with a state of its own, so it installs nothing and needs no root.
set -euo pipefail

mkdir -p "$1"
root=$(realpath "$1")
shift
[ "$(cat "$root/packages" 2>/dev/null)" != "$*" ] || exit 0

state=$root/apt
mkdir -p "$state/lists/partial" "$state/archives/partial"
touch "$state/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Acquire::Retries=3
  -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state" -o APT::Sandbox::User="$(id -un)")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends --yes "$@"
for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
rm -r "$state"

# An absolute link would lead out of the folder.
find "$root" -type l -lname '/*' | while read -r link; do
  ln --symbolic --force --no-dereference --relative "$root$(readlink "$link")" "$link"
done
echo "$*" >"$root/packages"
