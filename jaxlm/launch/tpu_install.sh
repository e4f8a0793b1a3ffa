#!/usr/bin/env bash
# Builds the Python environment on one host of a pod. Runs in a launch's `shared` folder.
set -euo pipefail
home=$(cd ../.. && pwd)
[ -x "$home/tools/bin/uv" ] || python3 -m pip install --quiet --target "$home/tools" uv==0.13.15
"$home/tools/bin/uv" venv --quiet --clear --python "$(cat python-version)" "$home/venv"
"$home/tools/bin/uv" pip install --quiet --compile-bytecode --python "$home/venv" -r requirements.txt -c constraints.txt
