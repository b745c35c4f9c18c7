#!/bin/sh
# Writes the requirements files again. It needs uv.
set -eu
cd "$(dirname "$0")"
pin() {
    flavour=$1
    shift
    uv pip compile --config-file uv.toml --quiet --generate-hashes --no-header --no-annotate \
        --python-version 3.12 --python-platform x86_64-manylinux_2_36 \
        -o "requirements-$flavour.txt" ../pyproject.toml - "$@"
}
echo hatchling | pin cpu --extra vision
pin_for_gpu() {
    # The two ONNX Runtime packages clash, and the GPU one also has the CPU provider.
    printf '%s\n' hatchling 'onnxruntime-gpu[cuda,cudnn]' "${2:-}" |
        pin "$1" --extra vision --extra "$1" --no-emit-package onnxruntime
}
pin_for_gpu rtx
pin_for_gpu tensorrt 'tensorrt==10.16.1.11' # ONNX Runtime's TensorRT provider links libnvinfer.so.10.
