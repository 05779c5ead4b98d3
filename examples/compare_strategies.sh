#!/usr/bin/env bash
# compare_strategies.sh [DATA [OUT [OPTIONS...]]]: trains one mlp in five ways, each on two workers, and writes
# a report that compares their time and accuracy. OPTIONS go to `shoal train`. SHOAL names the command.
set -euo pipefail

shoal=${SHOAL:-$(command -v shoal || echo "$(dirname "$0")/../build/release/bin/shoal")}
data=${1:-/usr/share/datasets/fashion-mnist}
out=${2:-runs/strategies}
options=(--epochs 3 --eval-every 200 "${@:3}")

# train NAME SERVERS FLAGS...
train() {
  echo "== $1" >&2
  "$shoal" launch -n 2 --ps "$2" -- \
    "$shoal" train mlp --data "$data" --out "$out/$1" --resume --devices 1 "${options[@]}" "${@:3}"
}

train all-reduce 0 --strategy sync
train local-steps 0 --strategy local --local-steps 16
train servers-sync 1 --strategy ps-sync
train servers-async 1 --strategy ps-async
train split-model 0 --mesh tensor=2

"$shoal" report "$out"
