"""From a user's model to the static graph that every target starts from."""

from collections import Counter

import onnx_ir as ir
from onnx_ir.passes import common

from harness.graph.analysis.routers import frozen_routers
from harness.graph.analysis.samples import checked_samples, sample_inputs
from harness.graph.edit import all_nodes, is_guard, operands
from harness.graph.passes.break_cycles import break_cycles
from harness.graph.passes.densify import densify
from harness.graph.passes.fix_inputs import fix_inputs
from harness.graph.passes.fold_constants import fold_constants
from harness.graph.passes.quantisation import settle_quantisation
from harness.graph.passes.select_outputs import select_outputs
from harness.graph.passes.to_fp16 import to_fp16
from harness.journal import Journal
from harness.options import ModelOptions, require_choice


def prepare(model: ir.Model, options: ModelOptions, journal: Journal) -> None:
    with journal.stage("simplify", "Fixing shapes and folding constants"):
        if options.outputs:
            select_outputs(model, options.outputs, journal)
        fix_inputs(model, options.shapes, options.constants, journal)
        branches = [str(node.name) for node in all_nodes(model) if node.op_type == "If"]
        for name in options.pin_if:
            require_choice("If node", name, branches)
        journal.before_pass("fold_constants")
        fold_constants(model, journal, options.pin_if)
        _report_float64(model, journal)
        journal.findings += frozen_routers(model)
    if options.dense:
        with journal.stage("dense", "Computing every expert"):
            journal.before_pass("densify")
            densify(
                model,
                checked_samples(model, list(options.samples)) or sample_inputs(model, 8),
                journal,
            )
    if options.precision == "fp16":
        with journal.stage("fp16", "Scanning value ranges for FP16"):
            samples = checked_samples(model, list(options.samples)) or sample_inputs(model)
            names = {str(n) for node in all_nodes(model) for n in (node.name, node.op_type)}
            for name in options.keep_fp32:
                require_choice("node or operator to --keep-fp32", name, names)
            to_fp16(model, samples, journal, options.keep_fp32)


def prepare_for_import(model: ir.Model, target: str, journal: Journal) -> None:
    """The passes that only a build needs."""
    journal.before_pass("quantisation")
    settle_quantisation(model, target == "trt", journal)
    journal.before_pass("break_cycles")
    break_cycles(model)


def _report_float64(model: ir.Model, journal: Journal) -> None:
    for node in all_nodes(model):
        if any(value.dtype == ir.DataType.DOUBLE for value in (*operands(node), *node.outputs)):
            journal.found(
                "runtime_float64",
                node.name,
                f"{node.op_type} works on float64 at run time. It keeps that precision, so it "
                "cannot run on TensorRT; cast to float32 before exporting if you do not need it.",
            )


def drop_guards(model: ir.Model) -> None:
    """Plain ONNX has no way to fail where a pinned branch is not the one to take."""
    model.graph.outputs[:] = [value for value in model.graph.outputs if not is_guard(value)]
    common.RemoveUnusedNodesPass()(model)


def count_operators(model: ir.Model) -> dict[str, int]:
    return dict(Counter(node.op_type for node in all_nodes(model)).most_common())
