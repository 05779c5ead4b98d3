#!/usr/bin/env bash
# sanitize.sh PRESET JOBS CTEST...: builds only the tests labelled `sanitize`, and runs them.
set -euo pipefail

preset=$1 jobs=$2
shift 2
selection=(--test-dir "build/$preset" --label-regex '^sanitize$')

cmake --preset "$preset" --log-level=WARNING >/dev/null
mapfile -t targets < <(ctest "${selection[@]}" --show-only 2>/dev/null | sed -n 's/^ *Test *#[0-9]*: \(.*\)/\1_test/p')
cmake --build "build/$preset" --parallel "$jobs" --target "${targets[@]}"

# Tests ask for more memory than there is, and expect an exception.
export ASAN_OPTIONS=allocator_may_return_null=1:detect_stack_use_after_return=1
export UBSAN_OPTIONS=print_stacktrace=1
export TSAN_OPTIONS=allocator_may_return_null=1:halt_on_error=1:second_deadlock_stack=1

# GCC 12's sanitizers cannot map their shadow memory under the wide address randomisation of recent kernels.
launcher=()
if setarch --addr-no-randomize true 2>/dev/null; then launcher=(setarch --addr-no-randomize); fi
"${launcher[@]}" "$@" "${selection[@]}" --parallel "$jobs"
