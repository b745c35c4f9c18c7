"""Our kernel templates as one text, so that an artifact's kernels.cu compiles alone."""

import re
from pathlib import Path

_FOLDER = Path(__file__).parent / "kernels"
_IN_ORDER = ("tensor", "ptx", "steps", "tile", "gemm", "direct", "window", "rows")
_OWN_INCLUDES = re.compile(r'^(#pragma once|#include "\w+\.cuh")\n', re.MULTILINE)
_FIRST_KERNEL = 'extern "C" __global__'


def templates() -> str:
    return "\n".join(
        _OWN_INCLUDES.sub("", (_FOLDER / f"{name}.cuh").read_text()) for name in _IN_ORDER
    )


def with_templates(generated: str) -> str:
    if "harness::" not in generated:
        return generated
    return generated.replace(_FIRST_KERNEL, f"{templates()}\n{_FIRST_KERNEL}", 1)
