"""A whole build: from a user's model to an artifact."""

from pathlib import Path
from typing import Any

import onnx_ir as ir
from tvm.ir import IRModule

from harness import artifact
from harness.arrays import write_arrays
from harness.artifact import GUARD_PREFIX, Manifest, TensorSpec
from harness.compiler.cpu.target import baseline_cpu, choose_cpu
from harness.compiler.cuda.nvrtc import nvrtc_version, require_known_arch
from harness.compiler.importer import import_model
from harness.compiler.library import has_branches, write_cpu_library, write_cuda_library
from harness.compiler.offload.flow import check_exclusions, offload, require_full, write_regions
from harness.compiler.tail import report_tail, sampled_flops, write_tail
from harness.graph import source
from harness.graph.edit import all_nodes, constant_of, spec_of
from harness.graph.passes.break_cycles import break_cycles
from harness.graph.passes.split_tail import split_tail
from harness.graph.prepare import prepare
from harness.journal import Journal
from harness.machine import PINNED, find_gpu
from harness.options import BuildOptions, ModelOptions, compute_capability
from harness.report import BuildReport, KernelReport
from harness.toolchain import cxx
from harness.trt.library import TensorRt, find_tensorrt
from harness.version import __version__

DEFAULT_ARCH = "sm_80"
_CONSTANTS = "constants.npz"


def build(
    path: Path, output: Path, model_options: ModelOptions, options: BuildOptions
) -> BuildReport:
    return _Build(path, model_options, options).run(output)


class _Build:
    def __init__(self, path: Path, model_options: ModelOptions, options: BuildOptions) -> None:
        self.path, self.model_options, self.options = path, model_options, options
        self.journal, self.dumped, self.flops = Journal(), 0, 0
        self.cpu = choose_cpu(options.arch) if options.target == "cpu" else baseline_cpu()
        self.versions = {"relax-harness": __version__, **PINNED}
        self.tensorrt: TensorRt | None = None
        self.constants: dict[str, Any] = {}
        arch = self.cpu.name if options.target == "cpu" else self._gpu_arch()
        self.report = BuildReport(options.target, model_options.precision, arch)

    def run(self, output: Path) -> BuildReport:
        options, journal, report = self.options, self.journal, self.report
        if not options.dry_run:
            artifact.require_replaceable(output)
            self._find_tools()
        model = self._static_graph()
        outputs, tail = list(model.graph.outputs), split_tail(model)
        self._dump("static", model)
        output_specs = list(map(spec_of, outputs))
        with journal.stage("import", "Importing into Relax"):
            imported = import_model(model)
        module, partition, self.flops = imported.module, None, imported.flops
        if tail and options.target != "cpu":
            self.flops += sampled_flops(tail, model, journal)
        self._dump("imported", module)
        if options.target == "trt":
            partition = offload(imported, options, self.tensorrt, report, journal, self.flops)
            self._dump("partitioned", partition.module)
        report.fallback += report_tail(tail, journal) if tail else []
        require_full(options, report)
        if options.strict:
            journal.require_no_findings()
        if not options.dry_run:
            with artifact.staged_folder(output) as folder:
                manifest = self._manifest(model, output_specs)
                manifest.tail = write_tail(tail, model, folder) if tail else None
                if partition:
                    module = write_regions(partition, report, manifest, folder)
                self._write_library(module, manifest, folder)
                self._seal(manifest, folder)
            report.artifact = str(output)
        report.findings, report.rewrites = journal.findings, journal.rewrites
        report.seconds = self._seconds()
        return report

    def _gpu_arch(self) -> str:
        if self.options.arch:
            return f"sm_{compute_capability(self.options.arch)}"
        if gpu := find_gpu():
            return gpu.arch
        message = f"No GPU is here and no --arch is given: building for {DEFAULT_ARCH} and later."
        self.journal.found("default_arch", None, message)
        return DEFAULT_ARCH

    def _find_tools(self) -> None:
        """Before the long steps, so that a lack shows at once."""
        cxx()
        if self.options.target != "cpu":
            require_known_arch(compute_capability(self.report.arch))
            self.versions["nvrtc"] = nvrtc_version()
        if self.options.target == "trt":
            self.tensorrt = find_tensorrt()
            self.versions[self.tensorrt.flavour] = self.tensorrt.version
            self.report.tensorrt = str(self.tensorrt)

    def _static_graph(self) -> ir.Model:
        with self.journal.stage("read", f"Reading {self.path.name}"):
            model = source.load(self.path)
        check_exclusions(self.options.exclude, {str(node.name) for node in all_nodes(model)})
        fixed = [v for v in model.graph.inputs if v.name in self.model_options.constants]
        prepare(model, self.model_options, self.journal)
        self.constants = {str(value.name): constant_of(value) for value in fixed}
        break_cycles(model)
        return model

    def _manifest(self, model: ir.Model, outputs: list[TensorSpec]) -> Manifest:
        return Manifest(
            self.options.target,
            self.model_options.precision,
            self.report.arch,
            list(map(spec_of, model.graph.inputs)),
            [spec for spec in outputs if not spec.name.startswith(GUARD_PREFIX)],
            artifact.sha256(self.path),
            self.versions,
            {"machine": self.cpu.machine, "features": list(self.cpu.features)},
            guards=[spec for spec in outputs if spec.name.startswith(GUARD_PREFIX)],
            rewrites=self.journal.rewrites,
            metadata=dict(model.metadata_props),
        )

    def _write_library(self, module: IRModule, manifest: Manifest, folder: Path) -> None:
        if self.options.target == "cpu":
            write_cpu_library(module, self.cpu, folder, self.journal, self._dump)
            return
        capability = compute_capability(self.report.arch)
        if kernels := write_cuda_library(module, capability, folder, self.journal, self._dump):
            manifest.kernels = kernels.spec
            share = min(kernels.tensor_core_flops / max(self.flops, 1), 1.0)
            counts = kernels.launches, share, kernels.spilled_bytes
            self.report.kernels = KernelReport(kernels.spec.cubin, *counts)
        if has_branches(module):
            manifest.capture_obstacle = "the model chooses a branch as it runs"
            message = f"Calls use plain launches, not a CUDA graph: {manifest.capture_obstacle}."
            self.journal.found("no_cuda_graph", None, message)

    def _seal(self, manifest: Manifest, folder: Path) -> None:
        if self.constants:
            manifest.constants = _CONSTANTS
            write_arrays(folder / _CONSTANTS, self.constants)
        engines = [region.engine for region in manifest.regions if region.engine]
        record = {
            "source": {"path": str(self.path.resolve()), "sha256": manifest.model_sha256},
            "engines": {name: artifact.sha256(folder / name) for name in engines},
            "seconds": self._seconds(),
        }
        artifact.seal(folder, manifest, record)

    def _seconds(self) -> dict[str, float]:
        return {stage: round(seconds, 3) for stage, seconds in self.journal.seconds.items()}

    def _dump(self, stage: str, subject: IRModule | ir.Model) -> None:
        if self.options.dump is None:
            return
        self.dumped += 1
        stem = self.options.dump / f"{self.dumped}-{stage}"
        if isinstance(subject, ir.Model):
            source.save(subject, stem.with_suffix(".onnx"))
        else:
            with artifact.staged_file(stem.with_suffix(".py")) as file:
                file.write_text(subject.script())
