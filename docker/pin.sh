#!/bin/sh
# Writes the requirements files again. It needs uv.
set -eu
cd "$(dirname "$0")"
pin() {
    flavour=$1
    shift
    uv pip compile --quiet --generate-hashes --no-header --no-annotate --python-version 3.12 \
        --python-platform x86_64-manylinux_2_36 -o "requirements-$flavour.txt" ../pyproject.toml - "$@"
}
echo hatchling | pin cpu --extra vision
for flavour in rtx tensorrt; do
    # The two ONNX Runtime packages clash, and the GPU one also has the CPU provider.
    printf 'hatchling\nonnxruntime-gpu[cuda,cudnn]\n' |
        pin "$flavour" --extra vision --extra "$flavour" --no-emit-package onnxruntime
done
