#!/usr/bin/env bash
# fuzz.sh JOBS SECONDS [PARSER...]: runs libFuzzer with ASan and UBSan on each parser, or on all of them.
# The corpus stays in build/fuzz/corpus, and an input that fails is written beside it.
set -euo pipefail

jobs=$1 seconds=$2
shift 2
root=$PWD build=$PWD/build/fuzz

cmake --preset asan -B "$build" --log-level=WARNING -DCMAKE_CXX_COMPILER=clang++-22 \
  -DCMAKE_CXX_FLAGS=-fsanitize=fuzzer-no-link -DSHOAL_FUZZ_LIBRARY="$root/build/release/lib/libshoal.so" >/dev/null
cmake --build "$build" --parallel "$jobs" --target fuzzer

cd tests
parsers=("$@")
[ ${#parsers[@]} -gt 0 ] || mapfile -t parsers < <("$build/bin/fuzzer")
failed=0
for parser in "${parsers[@]}"; do
  mkdir -p "$build/corpus/$parser"
  if "$build/bin/fuzzer" --parser="$parser" "$build/corpus/$parser" -max_total_time="$seconds" -timeout=30 \
    -artifact_prefix="$build/corpus/$parser-" 2>"$build/$parser.log"; then
    echo "$parser: $(tail -n 1 "$build/$parser.log")"
  else
    echo "$parser failed: see $build/$parser.log"
    failed=1
  fi
done
exit $failed
