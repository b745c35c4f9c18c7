"""Cutting an image's rows into runs of pixels, so that padding is neither copied nor read."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

from tvm.script.ir_builder import tirx as T

from harness.ops.window import Window
from harness.transforms.tir import when


def each_kind_of_run(window: Window, width: int, pixels: int, index: Any) -> Iterator[list[range]]:
    """Runs at a row's ends get code of their own, written while this is suspended.

    Gives, for each column of the kernel, the run's pixels for which that tap is not padding.
    """
    count = math.ceil(window.output_size[1] / pixels)

    def taps_inside(run: int) -> list[range]:
        outputs = range(window.output_size[1])[run * pixels :][:pixels]
        sources = ([window.position(1, s, tap) for s in outputs] for tap in range(window.kernel[1]))
        return [range(bisect_left(found, 0), bisect_left(found, width)) for found in sources]

    for taps, runs in itertools.groupby(range(count), taps_inside):
        alike = list(runs)
        with when(len(alike) == count or T.And(index >= alike[0], index <= alike[-1])):
            yield taps
