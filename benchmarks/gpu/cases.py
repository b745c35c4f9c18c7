"""Each distinct launch of a model as a kernel of its own, with other tiles to try."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.layer_reference import LayerReference
from benchmarks.gpu.probes import probe, seeded
from harness.compiler.cuda.launches import Launch, plain_launch, problem_of, product_launches
from harness.compiler.cuda.lower import CudaLowering, cuda_target
from harness.compiler.cuda.problem import Problem, Tile
from harness.compiler.cuda.source import templates
from harness.compiler.cuda.spelling import C_TYPES
from harness.compiler.cuda.tiles import ranked_tiles
from harness.compiler.dataflow import dtype_of, shape_of
from harness.compiler.importer import import_model
from harness.compiler.lowering.layers import Layer, View
from harness.graph import source
from harness.graph.prepare import prepare
from harness.journal import Journal
from harness.options import ModelOptions

_PROBES = 256
_TOLERANCES = {"float16": 2e-3, "float32": 2e-4}
_ENTRY = Path(__file__).with_name("entry.cuh")


def write_cases(
    models: Iterable[Path], precision: str, capability: int, candidates: int, folder: Path
) -> list[dict[str, Any]]:
    """Writes templates.cu, which each variant's entry needs. Builds use a case's first variant."""
    cases: dict[str, dict[str, Any]] = {}
    names = (f"case{number}" for number in itertools.count())
    for path in models:
        model, lowering = source.load(path), CudaLowering(capability)
        prepare(model, ModelOptions(precision=precision), Journal())
        with cuda_target(capability):
            lowering.lower(import_model(model).module)
        for layers in lowering.teams:
            problem, tiles = problem_of(layers, capability), []
            if problem:
                tiles = _candidates(problem, lowering.choose_tile(problem), capability, candidates)
            launches = (
                product_launches(layers, problem, tiles) if problem else [plain_launch(layers)]
            )
            key = launches[0].kernel
            if key not in cases:
                numbers: list[Any] = [tile.numbers for tile in tiles] or [None]
                cases[key] = _checks(layers, problem, launches[0]) | {
                    "model": path.stem,
                    "kind": type(layers[0].core).__name__,
                    "shape": problem.key if problem else "x".join(map(str, layers[0].shape)),
                    "problem": problem and astuple(problem),
                    "uses": 0,
                    "variants": list(map(_variant, launches, numbers, names)),
                }
            cases[key]["uses"] += 1
    (folder / "templates.cu").write_text(f"{templates()}\n{_ENTRY.read_text()}")
    return list(cases.values())


def _candidates(problem: Problem, chosen: Tile, capability: int, count: int) -> list[Tile]:
    """The model's favourites, and then ever fewer of the rest, in case that it is wrong."""
    others = [tile for tile in ranked_tiles(problem, capability) if tile != chosen]
    chances = 1 / (np.arange(len(others)) + count / 4) ** 1.5
    picked = np.random.default_rng(0).choice(
        len(others), min(count - 1, len(others)), replace=False, p=chances / chances.sum()
    )
    return [chosen, *(others[rank] for rank in sorted(picked))]


def _variant(launch: Launch, tile: list[int] | None, name: str) -> dict[str, Any]:
    tensors = launch.writer.arguments
    parameters = ", ".join(f"{C_TYPES[dtype_of(x)]}* t{n}" for n, x in enumerate(tensors))
    arguments = ", ".join(f"t{n}" for n in range(len(tensors)))
    entry = f"KERNEL_CASE({name}, {launch.threads}, ({parameters}), ({arguments}), {launch.kernel})"
    sizes = {"blocks": launch.blocks, "threads": launch.threads}
    return sizes | {"shared_bytes": launch.shared_bytes, "name": name, "entry": entry, "tile": tile}


def _by_depth(weights: View, problem: Problem) -> View:
    """Weights with a row for each tap of each column, as [slices, depth, columns]."""
    taps = weights.layout.slice(2, 0, problem.depth // problem.taps)
    layout = taps and taps.reshape((problem.slices, problem.columns, problem.depth))
    assert layout is not None
    return View(weights.base, layout.permute((0, 2, 1)))


def _checks(layers: Sequence[Layer], problem: Problem | None, launch: Launch) -> dict[str, Any]:
    arguments = launch.writer.arguments
    specs = [(shape_of(x), dtype_of(x)) for x in arguments]
    data = {x: seeded(*specs[seed], seed) for seed, x in enumerate(arguments)}
    weights = launch.weights
    if weights and problem and problem.window:
        weights = _by_depth(weights, problem)
    reference, random = LayerReference(layers, weights, data), np.random.default_rng(0)
    probes = []
    for index, layer in enumerate(layers):
        # The first and last rows and channels are where a tile's edges are.
        rows, channels = (
            np.r_[0, size - 1, random.integers(size, size=_PROBES)] for size in layer.shape
        )
        values = reference.values(index, rows, channels)
        for result in layer.results:
            places = np.broadcast_to(result.layout.index(rows, channels), rows.shape)
            allowed = _TOLERANCES[result.dtype] * (1 + np.abs(values))
            slot = next(n for n, x in enumerate(arguments) if x.same_as(result.base))
            probes.append(probe(slot, f"argument {slot}", places, values, allowed))
    return {"tensors": specs, "probes": probes}
