"""Each distinct launch of a model as a kernel of its own, with other tiles to try."""

import itertools
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.fused_reference import FusedOpReference
from benchmarks.gpu.probes import probe, seeded
from harness.backends.cuda.gpus import Gpu
from harness.backends.cuda.launches import Launch, matmul_launches, plain_launch, problem_of
from harness.backends.cuda.lower import CudaLowering, cuda_target
from harness.backends.cuda.nvrtc import KERNELS
from harness.backends.cuda.problem import Problem, Tile
from harness.backends.cuda.tiles import ranked_tiles
from harness.frontend import source
from harness.frontend.importer import import_model
from harness.frontend.prepare import prepare
from harness.ops.dtypes import DTYPES
from harness.support.diagnostics import Diagnostics
from harness.support.options import ModelOptions
from harness.support.relax.exprs import dtype_of, shape_of
from harness.transforms.fused_op import FusedOp, View

_PROBES = 256
_TOLERANCES = {"float16": 2e-3, "float32": 2e-4}
_ENTRY = Path(__file__).with_name("entry.cuh")


def write_cases(
    models: Iterable[Path], precision: str, gpu: Gpu, candidates: int, folder: Path
) -> list[dict[str, Any]]:
    """Copies the headers that the variants need. Builds use a case's first variant."""
    cases: dict[str, dict[str, Any]] = {}
    names = (f"case{number}" for number in itertools.count())
    for path in models:
        model, lowering = source.load(path), CudaLowering(gpu)
        prepare(model, ModelOptions(precision=precision), Diagnostics())
        with cuda_target(gpu.capability):
            lowering.lower(import_model(model).module)
        for fused_ops in lowering.groups:
            problem, tiles = problem_of(fused_ops, gpu), []
            if problem:
                tiles = _candidates(problem, lowering.choose_tile(problem), gpu, candidates)
            launches = (
                matmul_launches(fused_ops, problem, tiles) if problem else [plain_launch(fused_ops)]
            )
            key = launches[0].kernel
            if key not in cases:
                numbers: list[Any] = [tile.numbers for tile in tiles] or [None]
                cases[key] = _checks(fused_ops, problem, launches[0]) | {
                    "model": path.stem,
                    "kind": type(fused_ops[0].anchor).__name__,
                    "shape": problem.key if problem else "x".join(map(str, fused_ops[0].shape)),
                    "problem": problem and astuple(problem),
                    "uses": 0,
                    "variants": list(map(_variant, launches, numbers, names)),
                }
            cases[key]["uses"] += 1
    shutil.copy(_ENTRY, shutil.copytree(KERNELS, folder / "kernels"))
    return list(cases.values())


def _candidates(problem: Problem, chosen: Tile, gpu: Gpu, count: int) -> list[Tile]:
    """The model's favourites, and then ever fewer of the rest, in case that it is wrong."""
    others = [tile for tile in ranked_tiles(problem, gpu) if tile != chosen]
    chances = 1 / (np.arange(len(others)) + count / 4) ** 1.5
    picked = np.random.default_rng(0).choice(
        len(others), min(count - 1, len(others)), replace=False, p=chances / chances.sum()
    )
    return [chosen, *(others[rank] for rank in sorted(picked))]


def _variant(launch: Launch, tile: list[int] | None, name: str) -> dict[str, Any]:
    tensors = launch.writer.arguments
    parameters = ", ".join(f"{DTYPES[dtype_of(x)].cuda}* t{n}" for n, x in enumerate(tensors))
    arguments = ", ".join(f"t{n}" for n in range(len(tensors)))
    entry = f"KERNEL_CASE({name}, {launch.threads}, ({parameters}), ({arguments}), {launch.kernel})"
    sizes = {"blocks": launch.blocks, "threads": launch.threads}
    return sizes | {"shared_bytes": launch.shared_bytes, "name": name, "entry": entry, "tile": tile}


def _by_k(weights: View, problem: Problem) -> View:
    """Weights with a row for each tap of each column, as [slices, depth, columns]."""
    taps = weights.layout.slice(2, 0, problem.k_size // problem.taps)
    layout = taps and taps.reshape((problem.slices, problem.columns, problem.k_size))
    assert layout is not None
    return View(weights.base, layout.permute((0, 2, 1)))


def _checks(
    fused_ops: Sequence[FusedOp], problem: Problem | None, launch: Launch
) -> dict[str, Any]:
    arguments = launch.writer.arguments
    specs = [(shape_of(x), dtype_of(x)) for x in arguments]
    data = {x: seeded(*specs[seed], seed) for seed, x in enumerate(arguments)}
    weights = launch.weights
    if weights and problem and problem.window:
        weights = _by_k(weights, problem)
    reference, random = FusedOpReference(fused_ops, weights, data), np.random.default_rng(0)
    probes = []
    for index, fused in enumerate(fused_ops):
        # The first and last rows and channels are where a tile's edges are.
        rows, channels = (
            np.r_[0, size - 1, random.integers(size, size=_PROBES)] for size in fused.shape
        )
        values = reference.values(index, rows, channels)
        for result in fused.results:
            places = np.broadcast_to(result.layout.index(rows, channels), rows.shape)
            allowed = _TOLERANCES[result.dtype] * (1 + np.abs(values))
            slot = next(n for n, x in enumerate(arguments) if x.same_as(result.base))
            probes.append(probe(slot, f"argument {slot}", places, values, allowed))
    return {"tensors": specs, "probes": probes}
