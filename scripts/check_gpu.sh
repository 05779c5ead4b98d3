#!/usr/bin/env bash
# check_gpu.sh [BIN]: checks the GPU back end on a card, from a build or a bundle, in 9 minutes at most.
#
# The races need a python3 with PyTorch, JAX and optax, and the imported models need Shoal's module and
# transformers there too. $STAGES picks some stages by name. Each figure is printed as it comes, and the logs go
# to $OUT, or to ./gpu-check.
set -uo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
bin=${1:-$root/bin}
out=${OUT:-gpu-check}
deadline=540
mkdir -p "$out"

export PYTHONUNBUFFERED=1
PATH=$PATH:/usr/local/cuda/bin
known=(gpt2 tests sanitizer small-models dlpack imported)
for name in ${STAGES:-}; do
  if [[ " ${known[*]} " != *" $name "* ]]; then
    echo "There is no stage \"$name\". Choose from: ${known[*]}" >&2
    exit 2
  fi
done
"$bin/shoal" devices --devices gpu:0 || exit 2

rows=()
failed=0
is_chosen() { [[ " ${STAGES:-$1} " == *" $1 "* ]]; }

# stage NAME SECONDS COMMAND...
stage() {
  local name=$1 limit=$(($2 < deadline - SECONDS ? $2 : deadline - SECONDS)) start=$SECONDS verdict=passed
  shift 2
  is_chosen "$name" || return 0
  timeout --kill-after 3 $((limit > 5 ? limit - 4 : 1)) "$@" 2>&1 | tee "$out/$name.log" |
    grep --line-buffered -E '^\||, round |^\[  (PASSED|FAILED)|ERROR SUMMARY'
  case ${PIPESTATUS[0]} in
    0) ;;
    124 | 137) verdict="ran out of time" ;;
    127) verdict="not run: $1 is missing" ;;
    *) verdict=failed ;;
  esac
  [ "$verdict" = passed ] || failed=1
  rows+=("| $name | $verdict | $((SECONDS - start)) |")
}

# optional NAME SECONDS MODULES COMMAND...: a stage that needs MODULES, and SECONDS of the time that is left. It is
# left out without them, which is a failure only if it was asked for by name.
optional() {
  local name=$1 seconds=$2 modules=$3 lack=
  shift 3
  is_chosen "$name" || return 0
  if ((deadline - SECONDS < seconds)); then
    lack="no time is left; run it with STAGES=$name"
  elif ! timeout 30 python3 -c "from shoal import jit; import $modules" 2>"$out/$name.log"; then
    lack="python3 cannot import Shoal's module and $modules; see $name.log"
  fi
  if [ -z "$lack" ]; then
    stage "$name" "$deadline" "$@"
  else
    [ -z "${STAGES:-}" ] || failed=1
    rows+=("| $name | left out: $lack | 0 |")
  fi
}

# Compiling the kernels takes most of the tests' time, so they are cut among the cores.
parts=$(($(nproc) < 12 ? $(nproc) : 12))
tests=(xargs --arg-file "$out/parts" --max-procs "$parts" -I PART
  env SHOAL_GPU_SPLIT=4 GTEST_TOTAL_SHARDS="$parts" GTEST_SHARD_INDEX=PART "$bin/gpu_test" --gtest_brief=1)
seq 0 $((parts - 1)) >"$out/parts"
race=(python3 "$root/bench/compare.py" --gpu --bin "$bin" --rounds 1 --workloads)

stage gpt2 240 "${race[@]}" gpt2
stage tests 150 "${tests[@]}"
# NVIDIA's libraries probe the driver with calls that are meant to fail. Shoal checks each of its own.
stage sanitizer 90 compute-sanitizer --error-exitcode 1 --report-api-errors no "$bin/gpu_test" --gtest_brief=1 \
  --gtest_filter='Kernels.*:Loops.*'
stage small-models 150 "${race[@]}" mlp cnn gpt-tiny
optional dlpack 40 "torch, pytest" python3 -m pytest -q "$root/tests/gpu/test_dlpack.py"
optional imported 240 "torch, transformers" "${race[@]}" llama resnet18

rm "$out/parts"
printf '%s\n' '' '| Stage | Result | Seconds |' '|---|---|--:|' "${rows[@]}"
exit $failed
