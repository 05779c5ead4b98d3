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
"$bin/shoal" devices --devices gpu:0 || exit 2

rows=()
failed=0
# stage NAME SECONDS COMMAND...
stage() {
  local name=$1 limit=$(($2 < deadline - SECONDS ? $2 : deadline - SECONDS)) start=$SECONDS verdict=passed
  shift 2
  [[ " ${STAGES:-$name} " == *" $name "* ]] || return 0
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
if python3 -c 'import shoal.torch, transformers' 2>"$out/imports.log"; then
  stage dlpack 40 python3 -m pytest -q "$root/tests/gpu/test_dlpack.py"
  stage imported $deadline "${race[@]}" llama resnet18
else
  rows+=("| dlpack, imported | left out: $(tail -n 1 "$out/imports.log") | 0 |")
fi

rm "$out/parts"
printf '%s\n' '' '| Stage | Result | Seconds |' '|---|---|--:|' "${rows[@]}"
exit $failed
