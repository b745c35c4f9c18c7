"""Each distinct launch of a model as a kernel of its own, with other tiles to try."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.layer_reference import LayerReference
from benchmarks.gpu.probes import probe, seeded
from harness.compiler.cuda.launches import Launch, plain_launch, problem_of, product_launches
from harness.compiler.cuda.lower import CudaLowering, cuda_target
from harness.compiler.cuda.nvrtc import compile_source
from harness.compiler.cuda.source import templates
from harness.compiler.cuda.spelling import C_TYPES
from harness.compiler.cuda.tiles import ranked_tiles
from harness.compiler.dataflow import dtype_of, shape_of
from harness.compiler.importer import import_model
from harness.compiler.lowering.layers import Layer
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
    """Writes cases.cu and cases.cubin. A case's first variant is the one that builds use."""
    cases: dict[tuple[str, str], dict[str, Any]] = {}
    entries: list[str] = []
    for path in models:
        model, lowering = source.load(path), CudaLowering(capability)
        prepare(model, ModelOptions(precision=precision), Journal())
        with cuda_target(capability):
            lowering.lower(import_model(model).module)
        for layers in lowering.teams:
            problem, tiles = problem_of(layers), []
            if problem:
                ranked = [lowering.choose_tile(problem), *ranked_tiles(problem, capability)]
                tiles = list(dict.fromkeys(ranked))[:candidates]
            launches = (
                product_launches(layers, problem, tiles) if problem else [plain_launch(layers)]
            )
            key = path.stem, launches[0].kernel
            if key not in cases:
                kind = type(layers[0].core).__name__
                shape = problem.key if problem else "x".join(map(str, layers[0].shape))
                numbers: list[Any] = [tile.numbers for tile in tiles] or [None]
                variants = [
                    _variant(*pair, entries) for pair in zip(launches, numbers, strict=True)
                ]
                cases[key] = {"model": path.stem, "kind": kind, "shape": shape, "uses": 0}
                cases[key] |= {"variants": variants, **_checks(layers, launches[0])}
            cases[key]["uses"] += 1
    text = "\n".join([templates(), _ENTRY.read_text(), *entries, ""])
    (folder / "cases.cu").write_text(text)
    (folder / "cases.cubin").write_bytes(compile_source(text, capability).cubin)
    return list(cases.values())


def _variant(launch: Launch, tile: list[int] | None, entries: list[str]) -> dict[str, Any]:
    name, tensors = f"case{len(entries)}", launch.writer.arguments
    parameters = ", ".join(
        f"{C_TYPES[dtype_of(x)]}* __restrict__ t{n}" for n, x in enumerate(tensors)
    )
    arguments = ", ".join(f"t{n}" for n in range(len(tensors)))
    entries.append(
        f"KERNEL_CASE({name}, {launch.threads}, ({parameters}), ({arguments}), {launch.kernel})"
    )
    return {"name": name, "blocks": launch.blocks, "threads": launch.threads, "tile": tile}


def _checks(layers: Sequence[Layer], launch: Launch) -> dict[str, Any]:
    arguments = launch.writer.arguments
    specs = [(shape_of(x), dtype_of(x)) for x in arguments]
    data = {x: seeded(*specs[seed], seed) for seed, x in enumerate(arguments)}
    reference, random = LayerReference(layers, launch.weights, data), np.random.default_rng(0)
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
            probes.append(probe(slot, places, values, allowed))
    return {"tensors": specs, "probes": probes}
