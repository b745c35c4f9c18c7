"""The cpu target."""

import json
from dataclasses import replace
from functools import partial

from harness.artifact.manifest import CpuSpec
from harness.backends.cpu.describe import describe_kernels
from harness.backends.cpu.dots import EXTENSION
from harness.backends.cpu.functions import use_own_functions
from harness.backends.cpu.link import compiler_for, link_settings
from harness.backends.cpu.lower import lower_for_cpu
from harness.backends.cpu.peak import with_peak_probe
from harness.backends.cpu.remainders import fence_remainders
from harness.backends.cpu.scratch import scratch_bytes
from harness.backends.cpu.target import choose_cpu
from harness.backends.protocol import Backend, Destination, Job
from harness.transforms.hand_written import HAND_WRITTEN


class CpuBackend(Backend):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.cpu = choose_cpu(job.options.arch, job.options.host)
        job.report.arch = self.cpu.name

    def why_slow_in_bfloat16(self) -> str | None:
        return (
            None
            if "bf16" in self.cpu.extensions
            else f"{self.cpu.full_name} has no BF16 dot product"
        )

    def find_tools(self) -> dict[str, str]:
        compiler_for(self.cpu)
        return {}

    def write(self, to: Destination) -> None:
        job, cpu = self.job, self.cpu
        with cpu.target(), job.diagnostics.stage("lower", "Fusing and scheduling kernels"):
            module = lower_for_cpu(self.imported.module, cpu, self.imported.packed)
        job.dump("lowered", module)
        # An extension that no kernel uses must not keep the artifact from loading.
        used = {str(function.attrs.get(EXTENSION, "")) for function in module.functions.values()}
        cpu = replace(cpu, extensions=cpu.extensions & used)
        job.report.arch = to.manifest.arch = cpu.full_name
        to.manifest.host["features"] = cpu.all_features
        with (
            cpu.target() as target,
            job.diagnostics.stage("codegen", f"Generating code for {cpu.name}"),
        ):
            probed, peak_flops = with_peak_probe(module, cpu)
            kernels = f"{job.prefix}kernels.json"
            to.manifest.cpu = CpuSpec(scratch_bytes(module), peak_flops, kernels)
            is_needed = any(HAND_WRITTEN in f.attrs for f in module.functions.values())
            linking = link_settings(cpu, is_needed)
            own_functions = partial(use_own_functions, cpu=cpu)
            self.link(probed, target, to, own_functions, fence_remainders, **linking)
        described = describe_kernels(module, self.imported.numbered)
        (to.folder / kernels).write_text(json.dumps(described))
