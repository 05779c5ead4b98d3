#!/usr/bin/env bash
# demo.sh SHOAL DATA [OPTIONS...]: trains the cnn into a new folder under runs/, and tests it.
set -euo pipefail

shoal=$1 data=$2
shift 2
if [ ! -d "$data" ]; then
  echo "There is no folder $data. Put Fashion-MNIST's four IDX files in one, and run: make demo DEMO_DATA=FOLDER" >&2
  exit 2
fi

number=1
while [ -e "runs/demo-$number" ]; do number=$((number + 1)); done
run=runs/demo-$number

set -x
"$shoal" train cnn --data "$data" --out "$run" "$@"
"$shoal" eval "$run" --data "$data"
