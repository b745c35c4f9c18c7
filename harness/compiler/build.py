"""A whole build: from a user's model to an artifact."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from tvm.ir import IRModule

from harness import artifact
from harness.arrays import write_arrays
from harness.artifact import Manifest, TensorSpec
from harness.checks import Check
from harness.compiler.cpu.link import compiler_for
from harness.compiler.cpu.target import baseline_cpu, choose_cpu
from harness.compiler.cuda.nvrtc import nvrtc_version, require_known_arch
from harness.compiler.importer import Imported, import_model
from harness.compiler.library import (
    Destination,
    has_branches,
    write_cpu_library,
    write_cuda_library,
)
from harness.compiler.offload.flow import check_exclusions, offload, require_full, write_regions
from harness.compiler.offload.partition import Partition
from harness.compiler.tail import report_tail, sampled_flops, write_tail
from harness.compiler.weights import WeightFile
from harness.graph import source
from harness.graph.edit import all_nodes, constant_of, is_guard, spec_of
from harness.graph.passes.place_checks import place_checks
from harness.graph.passes.split_tail import Tail, split_tail
from harness.graph.prepare import drop_guards, prepare, prepare_for_import
from harness.journal import Journal
from harness.machine import PINNED, find_gpu
from harness.options import BuildOptions, Feeds, ModelOptions, compute_capability
from harness.report import BuildReport, KernelReport
from harness.sources import recorded_path
from harness.staging import staged_file, staged_folder
from harness.trt.library import TensorRt, find_tensorrt
from harness.version import __version__

DEFAULT_ARCH = "sm_80"
_CONSTANTS = "constants.npz"


def build(
    path: Path, output: Path, specialisations: Sequence[ModelOptions], options: BuildOptions
) -> BuildReport:
    prefixes = ["", *(f"shapes{n}/" for n in range(1, len(specialisations)))]
    builds = [
        _Build(path, model_options, options, prefix)
        for model_options, prefix in zip(_with_own_samples(specialisations), prefixes, strict=True)
    ]
    if options.dry_run:
        for each in builds:
            each.translate()
        return _report(builds)
    with staged_folder(output, artifact.require_replaceable) as folder:
        weights = WeightFile(folder)
        manifest, *further = (each.write(folder, weights) for each in builds)
        manifest.further = further
        report = _report(builds)
        record = {
            "source": {"path": recorded_path(path), "sha256": manifest.model_sha256},
            "rewriting": {
                "pin_if": dict(specialisations[0].pin_if),
                "dense": specialisations[0].dense,
                "keep_fp32": list(specialisations[0].keep_fp32),
            },
            "engines": {name: artifact.sha256(folder / name) for name in manifest.engines},
            "seconds": report.seconds,
        }
        artifact.seal(folder, manifest, record)
    report.artifact = str(output)
    return report


def _with_own_samples(specialisations: Sequence[ModelOptions]) -> list[ModelOptions]:
    """A sample goes with the shapes that it has. One that has none of them fails the first."""

    def owner(sample: Feeds) -> int:
        fits = [
            all(np.shape(sample.get(name, ())) == tuple(s) for name, s in options.shapes.items())
            for options in specialisations
        ]
        return fits.index(True) if any(fits) else 0

    return [
        replace(options, samples=[sample for sample in options.samples if owner(sample) == n])
        for n, options in enumerate(specialisations)
    ]


def _report(builds: Sequence["_Build"]) -> BuildReport:
    for each in builds:
        report, journal = each.report, each.journal
        report.findings, report.rewrites = journal.findings, journal.rewrites
        report.seconds = {stage: round(seconds, 3) for stage, seconds in journal.seconds.items()}
        if each is not builds[0]:
            builds[0].report.absorb(report)
    return builds[0].report


class _Translated(NamedTuple):
    model: ir.Model
    outputs: list[TensorSpec]
    tail: Tail | None
    imported: Imported
    partition: Partition | None


class _Build:
    """The build for one set of shapes. `prefix` starts the names of its files."""

    def __init__(
        self, path: Path, model_options: ModelOptions, options: BuildOptions, prefix: str
    ) -> None:
        self.path, self.model_options, self.options = path, model_options, options
        self.prefix, self.journal, self.dumped, self.flops = prefix, Journal(), 0, 0
        self.cpu = choose_cpu(options.arch) if options.target == "cpu" else baseline_cpu()
        self.versions = {"relax-harness": __version__, **PINNED}
        self.tensorrt: TensorRt | None = None
        self.constants: dict[str, Any] = {}
        self.checks: list[Check] = []
        arch = self.cpu.name if options.target == "cpu" else self._gpu_arch()
        self.report = BuildReport(options.target, model_options.precision, arch)

    def translate(self) -> _Translated:
        options, journal, report = self.options, self.journal, self.report
        model = self._static_graph()
        report.shapes = [{spec.name: spec.shape for spec in map(spec_of, model.graph.inputs)}]
        self.checks = place_checks(model, options.target == "trt")
        outputs, tail = [v for v in model.graph.outputs if not is_guard(v)], split_tail(model)
        self._dump("static", model)
        output_specs = list(map(spec_of, outputs))
        with journal.stage("import", "Importing into Relax"):
            imported = import_model(model)
        drop_guards(model)
        partition, self.flops = None, imported.flops
        if tail and options.target != "cpu":
            self.flops += sampled_flops(tail, model, journal)
        self._dump("imported", imported.module)
        if options.target == "trt":
            partition = offload(
                imported, options, self.tensorrt, report, journal, self.flops, self.prefix
            )
            self._dump("partitioned", partition.module)
        report.fallback += report_tail(tail, journal) if tail else []
        require_full(options, report)
        if options.strict:
            journal.require_no_findings()
        return _Translated(model, output_specs, tail, imported, partition)

    def write(self, folder: Path, weights: WeightFile) -> Manifest:
        self._find_tools()
        model, outputs, tail, imported, partition = self.translate()
        (folder / self.prefix).mkdir(exist_ok=True)
        manifest = self._manifest(model, outputs)
        manifest.tail = write_tail(tail, model, folder, self.prefix) if tail else None
        to = Destination(folder, self.prefix, weights, manifest)
        if self.options.target == "cpu":
            write_cpu_library(imported, self.cpu, to, self.journal, self._dump)
        elif partition:
            self._write_for_gpu(write_regions(partition, self.report, manifest, folder), to)
        else:
            self._write_for_gpu(imported.module, to)
        if self.constants:
            manifest.constants = _CONSTANTS
            write_arrays(folder / _CONSTANTS, self.constants)
        return manifest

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
        compiler_for(self.cpu)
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
        prepare_for_import(model, self.options.target, self.journal)
        return model

    def _manifest(self, model: ir.Model, outputs: list[TensorSpec]) -> Manifest:
        return Manifest(
            self.options.target,
            self.model_options.precision,
            self.report.arch,
            list(map(spec_of, model.graph.inputs)),
            outputs,
            artifact.sha256(self.path),
            self.versions,
            {"machine": self.cpu.machine, "features": list(self.cpu.features)},
            checks=self.checks,
            data_sha256={
                os.path.relpath(file, self.path.parent): artifact.sha256(file)
                for file in sorted(model.meta["files"])
            },
            rewrites=self.journal.rewrites,
            metadata=dict(model.metadata_props),
        )

    def _write_for_gpu(self, module: IRModule, to: Destination) -> None:
        manifest = to.manifest
        capability = compute_capability(self.report.arch)
        if kernels := write_cuda_library(module, capability, to, self.journal, self._dump):
            manifest.kernels = kernels.spec
            share = min(kernels.tensor_core_flops / max(self.flops, 1), 1.0)
            counts = kernels.launches, share, kernels.spilled_bytes
            self.report.kernels = KernelReport(kernels.spec.cubin, *counts)
        if has_branches(module):
            manifest.capture_obstacle = "the model chooses a branch as it runs"
            message = f"Calls use plain launches, not a CUDA graph: {manifest.capture_obstacle}."
            self.journal.found("no_cuda_graph", None, message)

    def _dump(self, stage: str, subject: IRModule | ir.Model) -> None:
        if self.options.dump is None:
            return
        self.dumped += 1
        stem = self.options.dump / f"{self.prefix}{self.dumped}-{stage}"
        if isinstance(subject, ir.Model):
            source.save(subject, stem.with_suffix(".onnx"))
        else:
            with staged_file(stem.with_suffix(".py")) as file:
                file.write_text(subject.script())
