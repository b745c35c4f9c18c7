"""The TensorRT part of a build: partition, report, and write the regions."""

from collections.abc import Collection
from pathlib import Path

import tvm
from tvm.ir import IRModule

from harness.artifact import Manifest, RegionSpec
from harness.compiler.importer import Imported
from harness.compiler.offload.partition import Partition, partition
from harness.errors import CheckError
from harness.graph import storage
from harness.journal import Journal
from harness.machine import find_gpu
from harness.options import BuildOptions, compute_capability, require_choice
from harness.report import BuildReport, Fallback, RegionReport
from harness.trt.library import TensorRt

_MOST_LISTED = 10


def check_exclusions(exclude: Collection[str], model_names: Collection[str]) -> None:
    """A name that matches nothing anywhere is a typing error."""
    from onnx import defs

    known = {*model_names, *(schema.name for schema in defs.get_all_schemas())}
    known |= {str(name) for name in tvm.ir.Op.list_op_names() if name.startswith("relax.")}
    for name in exclude:
        require_choice("operator or node to --exclude", name, known)


def offload(
    imported: Imported,
    options: BuildOptions,
    tensorrt: TensorRt | None,
    report: BuildReport,
    journal: Journal,
    total_flops: int,
    prefix: str,
) -> Partition:
    is_chosen = options.arch or find_gpu()
    capability = compute_capability(report.arch) if is_chosen else None
    builder = _builder(tensorrt, capability, journal)
    with journal.stage("tensorrt", "Partitioning for TensorRT"):
        result = partition(imported, options.exclude, options.require_full, builder, capability)
    offloaded = {origin for region in result.regions for origin in region.origins}
    offloaded -= result.fallback.keys()
    report.offloaded_flops_share = sum(origin.flops for origin in offloaded) / max(total_flops, 1)
    fallback = (Fallback(origin.node, origin.op, why) for origin, why in result.fallback.items())
    report.fallback = list(dict.fromkeys(fallback))
    for index, region in enumerate(result.regions):
        is_written = not options.dry_run
        report.regions.append(
            RegionReport(
                f"{prefix}regions/region{index}.onnx" if is_written else None,
                f"{prefix}engines/region{index}.plan" if is_written and region.engine else None,
                len({origin.node for origin in region.origins}),
                sum(origin.flops for origin in region.origins),
                list(dict.fromkeys(origin.node for origin in region.origins)),
            )
        )
    return result


def require_full(options: BuildOptions, report: BuildReport) -> None:
    if options.require_full and report.fallback:
        lines = [f"\n  {item.node} ({item.op}): {item.reason}" for item in report.fallback]
        raise CheckError(
            f"--require-full is given, but {len(lines)} nodes stay off TensorRT:"
            + "".join(lines[:_MOST_LISTED])
            + "\nLeave the flag out to run them elsewhere."
        )


def _builder(
    tensorrt: TensorRt | None, capability: int | None, journal: Journal
) -> TensorRt | None:
    if tensorrt is None:
        return None
    gpu = find_gpu()
    if not tensorrt.is_rtx and (gpu is None or gpu.capability != capability):
        journal.found(
            "engines_deferred",
            None,
            f"{tensorrt} builds only on the GPU that will run the engines. The artifact keeps its "
            "regions, and builds them when it is first loaded.",
        )
        return None
    if capability is not None and not tensorrt.lists(capability):
        journal.found(
            "unlisted_gpu",
            None,
            f"{tensorrt} does not list sm_{capability}, so its engines may not load there. With "
            "relax-harness[tensorrt] on that machine, they are built again when first loaded.",
        )
    return tensorrt


def write_regions(
    result: Partition, report: BuildReport, manifest: Manifest, folder: Path
) -> IRModule:
    for region, named in zip(result.regions, report.regions, strict=True):
        exported, path = region.exported, folder / str(named.onnx)
        path.parent.mkdir(exist_ok=True)
        storage.write(exported.model, path)
        data = str(storage.data_file(Path(str(named.onnx))))
        if named.engine and region.engine:
            (folder / named.engine).parent.mkdir(exist_ok=True)
            (folder / named.engine).write_bytes(region.engine)
        manifest.regions.append(
            RegionSpec(
                *(region.symbol, str(named.onnx), named.engine, exported.inputs, exported.outputs),
                data=data if (folder / data).exists() else None,
            )
        )
    return result.module
