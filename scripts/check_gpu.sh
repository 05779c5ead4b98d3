#!/usr/bin/env bash
# check_gpu.sh [BIN]: checks the GPU back end on a card, from a build or a bundle, in 8 minutes at most.
#
# The benchmark needs a python3 with PyTorch, JAX and optax. Logs go to $OUT, or to ./gpu-check.
set -uo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
bin=${1:-$root/bin}
out=${OUT:-gpu-check}
deadline=480
mkdir -p "$out"

# CUDA's libraries may be those that pip has installed for PyTorch.
wheels=$(python3 -c 'import glob, site; print(*(p for s in site.getsitepackages() for p in glob.glob(s + "/nvidia/*/lib")), sep=":")')
for folder in "$wheels" /usr/local/cuda/lib64; do
  [ -z "$folder" ] || export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$folder
done
PATH=$PATH:/usr/local/cuda/bin
"$bin/shoal" devices --devices gpu:0 || exit 2

rows=()
failed=0
# stage NAME SECONDS COMMAND...
stage() {
  local name=$1 limit=$(($2 < deadline - SECONDS ? $2 : deadline - SECONDS)) start=$SECONDS verdict=passed
  shift 2
  timeout --kill-after 3 $((limit > 5 ? limit - 4 : 1)) "$@" >"$out/$name.log" 2>&1
  case $? in
    0) ;;
    124 | 137) verdict="ran out of time" ;;
    127) verdict="not run: $1 is missing" ;;
    *) verdict=failed ;;
  esac
  [ "$verdict" = passed ] || failed=1
  rows+=("| $name | $verdict | $((SECONDS - start)) |")
}

# Compiling the kernels takes most of the time, so the table of ops is cut among the cores.
parts=$(($(nproc) < 8 ? $(nproc) : 8))
stage ops 120 xargs --arg-file <(seq 0 $((parts - 1))) --max-procs "$parts" -I PART \
  env GTEST_TOTAL_SHARDS="$parts" GTEST_SHARD_INDEX=PART "$bin/gpu_test" --gtest_brief=1 --gtest_filter='Op/*'
stage training 120 env SHOAL_GPU_SPLIT=4 "$bin/gpu_test" --gtest_brief=1 --gtest_filter='-Op/*'
stage sanitizer 45 compute-sanitizer --error-exitcode 1 "$bin/gpu_test" --gtest_brief=1 --gtest_filter='Kernels.*'
stage benchmark $deadline python3 "$root/bench/compare.py" --gpu --bin "$bin" --rounds 1

grep '^|' "$out/benchmark.log"
printf '%s\n' '' '| Stage | Result | Seconds |' '|---|---|--:|' "${rows[@]}"
exit $failed
