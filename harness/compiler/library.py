"""From a Relax module to an artifact's native files."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm import relax, tirx
from tvm.ir import IRModule

from harness.artifact import LIBRARY, CpuSpec, KernelSpec, Manifest
from harness.compiler.cpu.describe import describe_kernels
from harness.compiler.cpu.functions import use_own_functions
from harness.compiler.cpu.link import link_settings
from harness.compiler.cpu.lower import lower_for_cpu
from harness.compiler.cpu.peak import with_peak_probe
from harness.compiler.cpu.remainders import fence_remainders
from harness.compiler.cpu.scratch import scratch_bytes
from harness.compiler.cpu.target import Cpu
from harness.compiler.cuda.gpus import overlaps_kernels
from harness.compiler.cuda.lower import CudaLowering, cuda_target
from harness.compiler.cuda.nvrtc import compile_source
from harness.compiler.cuda.overlap import starting_early, with_waits
from harness.compiler.cuda.source import with_templates
from harness.compiler.dataflow import all_bindings, is_kernel_call
from harness.compiler.importer import Imported
from harness.compiler.lowering.pipeline import generate_code
from harness.compiler.weights import WeightFile
from harness.journal import Journal
from harness.toolchain import cxx

Dump = Callable[[str, IRModule], None]


@dataclass(frozen=True)
class CudaKernels:
    spec: KernelSpec
    launches: int
    tensor_core_flops: int
    spilled_bytes: int


@dataclass(frozen=True)
class Destination:
    """Where one specialisation's files go. `prefix` starts their names in the artifact."""

    folder: Path
    prefix: str
    weights: WeightFile
    manifest: Manifest

    def link(self, module: IRModule, target: Any, *last_steps: Any, **linking: Any) -> Any:
        module, self.manifest.weights = self.weights.lift(module)
        self.manifest.library = f"{self.prefix}{LIBRARY}"
        executable = generate_code(module, target, *last_steps)
        executable.export_library(str(self.folder / self.manifest.library), **linking)
        return executable


def write_cpu_library(
    imported: Imported, cpu: Cpu, to: Destination, journal: Journal, dump: Dump
) -> None:
    with cpu.target() as target:
        with journal.stage("lower", "Fusing and scheduling kernels"):
            module = lower_for_cpu(imported.module, cpu)
        dump("lowered", module)
        with journal.stage("codegen", f"Generating code for {cpu.name}"):
            probed, peak_flops = with_peak_probe(module, cpu)
            to.link(probed, target, use_own_functions, fence_remainders, **link_settings(cpu))
    to.manifest.cpu = CpuSpec(scratch_bytes(module), peak_flops, f"{to.prefix}kernels.json")
    described = describe_kernels(module, imported.numbered)
    (to.folder / to.manifest.cpu.kernels).write_text(json.dumps(described))


def write_cuda_library(
    module: IRModule, capability: int, to: Destination, journal: Journal, dump: Dump
) -> CudaKernels | None:
    """None where engines do all the work."""
    overlaps = overlaps_kernels(capability)
    with cuda_target(capability) as target:
        with journal.stage("lower", "Fusing and scheduling kernels"):
            lowering = CudaLowering(capability)
            module = lowering.lower(module)
        dump("lowered", module)
        with journal.stage("codegen", "Generating code"), _keeping_cuda_source():
            executable = to.link(starting_early(module) if overlaps else module, target, cc=cxx())
    found = executable.mod._collect_from_import_tree(lambda inner: inner.kind == "cuda")
    if not found:
        return None
    names = (f"{to.prefix}kernels.{suffix}" for suffix in ("cu", "cubin", "ptx"))
    spec = KernelSpec(f"sm_{capability}", *names)
    with journal.stage("nvrtc", f"Compiling CUDA kernels for {spec.arch}"):
        source = str(found[0].inspect_source())
        source = with_templates(with_waits(source) if overlaps else source)
        compiled = compile_source(source, capability)
    (to.folder / spec.source).write_text(source)
    (to.folder / spec.cubin).write_bytes(compiled.cubin)
    (to.folder / spec.ptx).write_bytes(compiled.ptx)
    return CudaKernels(
        spec, _count_launches(module), lowering.tensor_core_flops, compiled.spilled_bytes
    )


@contextmanager
def _keeping_cuda_source() -> Iterator[None]:
    """The same library with or without a GPU: it asks the runtime for the artifact's cubin."""
    name = "TVM_COMPILE_FORCE_FALLBACK"
    before, os.environ[name] = os.environ.get(name), "1"
    try:
        yield
    finally:
        os.environ.pop(name)
        os.environ.update({} if before is None else {name: before})


def _count_launches(module: IRModule) -> int:
    """Both sides of a branch are counted."""
    calls = (binding.value for binding in all_bindings(module["main"].body))
    kernels = (call.args[0] for call in calls if is_kernel_call(call))
    return sum(_grids(module[kernel]) for kernel in kernels)


def _grids(function: Any) -> int:
    body = getattr(getattr(function.body, "block", None), "body", function.body)
    nests = body.seq if isinstance(body, tirx.SeqStmt) else [body]
    return max(1, sum(isinstance(nest, tirx.For) for nest in nests))


def has_branches(module: IRModule) -> bool:
    return any(isinstance(binding.value, relax.If) for binding in all_bindings(module["main"].body))
