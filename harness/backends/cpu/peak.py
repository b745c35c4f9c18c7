"""A function that does nothing but multiply and add, to measure what the cores can do."""

from tvm.ir import IRModule
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from harness.artifact.manifest import PEAK
from harness.backends.cpu.scratch import local
from harness.backends.cpu.target import Cpu
from harness.backends.cpu.vectors import Vectors
from harness.transforms.tir import SCHEDULED

_TASKS, _STEPS = 1024, 2048


def with_peak_probe(module: IRModule, cpu: Cpu) -> tuple[IRModule, int]:
    """Also returns the FLOPs of one call. It takes a float32 tensor of PEAK.shape."""
    vectors, chains = Vectors(cpu.lanes, cpu.lanes), cpu.registers * 3 // 4
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_name(PEAK.name)
        T.func_attr({SCHEDULED: True, "global_symbol": PEAK.name})
        data = T.arg("data", T.Buffer(PEAK.shape, PEAK.dtype))
        with T.parallel(0, _TASKS) as task:
            sums = local(chains * cpu.lanes)
            factor, spans = (
                T.bind(vectors.load(data, task * 16)),
                range(0, chains * cpu.lanes, cpu.lanes),
            )
            for at in spans:
                T.buffer_store(sums, factor + vectors.splat(at), vectors.span(at))
            with T.serial(0, _STEPS):
                for at in spans:
                    T.buffer_store(
                        sums, T.fma(factor, factor, vectors.load(sums, at)), vectors.span(at)
                    )
            total = sum((vectors.load(sums, at) for at in spans), factor)
            T.buffer_store(data, total * vectors.splat(0), vectors.span(task * 16))
    module = module.clone()
    module[PEAK.name] = builder.get()
    return module, 2 * _TASKS * _STEPS * chains * cpu.lanes
