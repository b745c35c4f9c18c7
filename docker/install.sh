#!/bin/sh
# install.sh cpu|rtx|tensorrt VENV: the pinned dependencies and this checkout, in a new environment.
set -eu
here=$(dirname "$0")
"${PYTHON:-python3}" -m venv "$2"
"$2/bin/pip" install --no-cache-dir --no-deps --require-hashes -r "$here/requirements-$1.txt"
"$2/bin/pip" install --no-cache-dir --no-deps --no-build-isolation "$here/.."
