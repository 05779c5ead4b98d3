#!/usr/bin/env bash
# venv.sh NAME REQUIREMENTS [PIP_OPTION...]: makes .cache/venv/NAME hold the packages that the file lists.
set -euo pipefail

venv=.cache/venv/$1
# The copy is written last, so an interrupted installation is done again.
if cmp -s "$2" "$venv/requirements.txt" && [ -x "$venv/bin/python" ]; then exit 0; fi

echo "Installing the packages of $2 into $venv" >&2
python3 -m venv --clear "$venv"
"$venv/bin/python" -m pip install --quiet --disable-pip-version-check --requirement "$2" "${@:3}"
cp "$2" "$venv/requirements.txt"
