#!/usr/bin/env bash
# bundle.sh BUILD ARCHIVE PROGRAM...: packs programs of a build with their libraries, for hosts without packages.
set -euo pipefail

build=$1 archive=$2
shift 2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
tree=$scratch/shoal
mkdir -p "$tree"/{bin,lib} "$(dirname "$archive")"
for program in "$@"; do cp "$build/bin/$program" "$tree/bin"; done

# The C library belongs with the host's loader, so it stays the host's.
mapfile -t libraries < <(ldd "$tree"/bin/* |
  awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|rt|pthread|resolv)\.so/ { print $3 }' | sort -u)
cp --dereference --target-directory "$tree/lib" "${libraries[@]}"
# The plug-in needs nothing more, but for NVIDIA's libraries, which go with the host's driver.
[ ! -f "$build/lib/libshoal_cuda.so" ] || cp "$build/lib/libshoal_cuda.so" "$tree/lib"
strip "$tree"/bin/* "$tree"/lib/libshoal*
for file in "$tree"/{bin,lib}/*; do patchelf --set-rpath "\$ORIGIN/../lib" "$file"; done

checkout=$(dirname "$0")/..
mkdir "$tree"/{bench,scripts,tests,tests/gpu}
cp "$checkout"/bench/{compare,imported,imported_torch,peer,peer_jax,peer_torch,workloads}.py "$tree/bench"
cp "$checkout/tests/gpu/test_dlpack.py" "$tree/tests/gpu"
cp "$checkout/scripts/check_gpu.sh" "$tree/scripts"
# The tests have GoogleTest compiled in.
printf '%s\n' "${libraries[@]}" "$(pkg-config --variable includedir gtest)/gtest/gtest.h" | grep -v libshoal |
  cat - "$build/compiled_in.txt" | xargs -d '\n' "$checkout/scripts/licences.sh" "$tree/licences"

tar --create --directory "$scratch" shoal | xz --threads 0 >"$archive.partial"
mv "$archive.partial" "$archive"
du --human-readable "$archive"
