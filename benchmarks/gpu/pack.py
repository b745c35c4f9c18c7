"""Writing the folder that goes to the GPU machine."""

import json
import shutil
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import harness
from benchmarks.gpu.cases import write_cases
from benchmarks.gpu.probes import probe, seeded_feeds
from harness.artifact import bundle
from harness.artifact.store import Artifact
from harness.backends.cuda.gpus import gpu_of, overlaps_kernels
from harness.errors import InputError
from harness.support.arrays import write_arrays
from harness.support.options import compute_capability
from harness.support.staging import staged_folder
from harness.tools.bench.gpu_peers import gpu_openers
from harness.tools.bench.peers import static_model
from harness.tools.bundle.libraries import install_runtime
from harness.tools.verify.reference import Reference
from harness.tools.verify.tolerance import Tolerance
from models.yolo11 import yolo11n_seg

_RUNS_THERE = "__init__ captured children driver kernels measure parts probes results".split()
_PROBES = 20_000


def write_pack(
    output: Path,
    models: Sequence[Path],
    arch: str,
    precision: str,
    python: str | None,
    candidates: int,
    kernels_only: bool = False,
) -> int:
    """Returns its size in bytes."""
    with (
        staged_folder(output, bundle.require_replaceable) as folder,
        tempfile.TemporaryDirectory() as scratch,
    ):
        payload = Path(scratch, "payload")
        payload.mkdir()
        models = models or [_seeded_model(batch, Path(scratch)) for batch in (1, 8)]
        whole = [] if kernels_only else models
        plan = {
            "arch": arch,
            "starts_early": overlaps_kernels(compute_capability(arch)),
            "models": [_add_model(path, arch, precision, payload) for path in whole],
            "cases": write_cases(models, precision, gpu_of(arch), candidates, payload),
        }
        (payload / "plan.json").write_text(json.dumps(plan))
        # A window this wide stores the weights once, however many files hold them.
        with tarfile.open(folder / "payload.tar.xz", "w:xz", preset=8) as archive:
            archive.add(payload, ".")
        install_runtime(folder, python, "benchmarks.gpu.measure")
        scripts = folder / "lib" / "benchmarks" / "gpu"
        scripts.mkdir(parents=True)
        (scripts.parent / "__init__.py").touch()
        for name in (*_RUNS_THERE, "torch_peer"):
            shutil.copy(Path(__file__).with_name(f"{name}.py"), scripts)
        bundle.write_index(folder)
        return sum((folder / name).stat().st_size for name in bundle.files_in(folder))


def _seeded_model(batch: int, folder: Path) -> Path:
    onnx.save(yolo11n_seg(batch=batch), path := folder / f"yolo11n-seg-batch{batch}.onnx")
    return path


def _add_model(path: Path, arch: str, precision: str, payload: Path) -> dict[str, Any]:
    folder = payload / path.stem
    artifact = Artifact.open(
        harness.compile(path, "cuda", folder / "artifact", arch=arch, precision=precision)
    )
    reference, manifest = Reference.of(artifact), artifact.manifest
    feeds = seeded_feeds(manifest.inputs)
    answers, probes = reference.answers([feeds]), []
    (measured,) = reference.measure([feeds], answers, Tolerance(precision))
    if measured.limits is None:
        raise InputError(" ".join(measured.causes))
    for index, (name, result) in enumerate(answers[0].items()):
        places = np.random.default_rng(index).integers(result.size, size=min(_PROBES, result.size))
        allowed = measured.limits[name].largest.ravel()
        probes.append(probe(index, name, places, result.ravel()[places], allowed[places]))
    static = static_model(reference, manifest)
    (folder / "static.onnx").write_bytes(static)
    graph = onnx.load_from_string(static).graph
    write_arrays(
        folder / "weights.npz", {w.name: onnx.numpy_helper.to_array(w) for w in graph.initializer}
    )
    nodes, peers = list(map(_plain_node, graph.node)), list(gpu_openers(bytes, manifest))
    return {"name": path.stem, "probes": probes, "nodes": nodes, "peers": peers}


def _plain_node(node: onnx.NodeProto) -> dict[str, Any]:
    """For PyTorch, on a machine that cannot read ONNX."""
    values = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
    settings = {key: v.decode() if isinstance(v, bytes) else v for key, v in values.items()}
    return {
        "op": node.op_type,
        "inputs": [*node.input],
        "outputs": [*node.output],
        "settings": settings,
    }
