#!/usr/bin/env bash
# setup.sh GROUP: installs the missing Debian packages of a group. On other systems it only names them.
set -euo pipefail

libraries=(libhwy-dev libsleef-dev libhwloc-dev libfmt-dev nlohmann-json3-dev libtomlplusplus-dev libcli11-dev
  libutfcpp-dev zlib1g-dev libgtest-dev libgmock-dev libisal-dev libprotozero-dev libzip-dev libutf8proc-dev
  libpng-dev libjpeg62-turbo-dev libwebp-dev libtiff-dev libgif-dev libexif-dev libstb-dev
  libpcre2-dev libboost-dev libgloo-dev libgrpc++-dev libprotobuf-dev)

case "${1:-}" in
  build) packages=(g++ make cmake ninja-build ccache pkgconf protobuf-compiler protobuf-compiler-grpc "${libraries[@]}") ;;
  arm)
    packages=(g++-aarch64-linux-gnu qemu-user)
    "$(dirname "$0")/arm_sysroot.sh" .cache/arm64 "${libraries[@]}"
    ;;
  test) packages=(openmpi-bin libopenmpi-dev mpich libmpich-dev iproute2 openssl) ;;
  slurm) packages=(slurmctld slurmd slurm-client) ;;
  python) packages=(python3-venv python3-dev) ;;
  package) packages=(dpkg-dev file git patchelf xz-utils) ;;
  demo) packages=(dataset-fashion-mnist) ;;
  lint) packages=(clang-format-19 clang-tidy-22 clang-tools-22 shellcheck python3-venv) ;;
  fuzz) packages=(clang-22 libclang-rt-22-dev) ;;
  bench) packages=(python3-venv python3-dev iproute2 valgrind wrk) ;;
  *)
    echo "usage: setup.sh build|arm|test|slurm|python|package|demo|lint|fuzz|bench" >&2
    exit 2
    ;;
esac

system=unknown
# shellcheck source=/dev/null
[ ! -r /etc/os-release ] || system=$(. /etc/os-release && echo "${ID:-} ${VERSION_ID:-}")

missing=()
for package in "${packages[@]}"; do
  dpkg-query --show --showformat '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
    missing+=("$package")
done
[ ${#missing[@]} -gt 0 ] || exit 0

if [ "$system" != "debian 12" ]; then
  # They may be here under other names, so the build goes on and CMake finds out.
  echo "Shoal installs packages only on Debian 12. For \"$1\", install your system's equivalents of:" >&2
  echo "  ${missing[*]}" >&2
  exit 0
fi

as_root=()
if [ "$(id -u)" != 0 ]; then
  if ! command -v sudo >/dev/null; then
    echo "Packages are missing, and there is no sudo to install them with. Run this as root, then try again:" >&2
    echo "  apt-get update && apt-get install --no-install-recommends ${missing[*]}" >&2
    exit 1
  fi
  as_root=(sudo)
fi

echo "Installing ${missing[*]}" >&2
apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=300 -o Acquire::Retries=3)
# One broken source fails the update, though the others may have all that is needed.
"${apt[@]}" update >&2 || true
"${apt[@]}" install -y --no-install-recommends "${missing[@]}" >&2
