"""Ways to compute a piece, each held to ONNX Runtime on the piece as it is."""

import multiprocessing
import signal
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from harness import api
from harness.compiler.importer import import_model
from harness.compiler.plain import run_plainly
from harness.debug.pieces import Piece
from harness.emulator.channel import receive, send
from harness.emulator.fp16 import round_every_half
from harness.errors import MachineError
from harness.evaluate.compare import compare
from harness.evaluate.tolerance import Tolerance
from harness.graph import ort, storage
from harness.graph.analysis.quantisation import output_steps
from harness.graph.analysis.ranking import ranked_outputs
from harness.graph.edit import all_nodes
from harness.graph.passes.to_fp16 import narrow
from harness.graph.prepare import prepare, prepare_for_import
from harness.journal import Journal, log
from harness.options import ModelOptions

MISMATCH = "mismatch"


@dataclass(frozen=True)
class Fault:
    """`kind` is MISMATCH, or the name of an error or a signal. `outputs` are the wrong ones."""

    kind: str
    detail: str
    outputs: list[str] = field(default_factory=list)
    step: str = ""


Trial = Callable[[Piece], Fault | None]


def _fault_in(piece: Piece, results: list[np.ndarray], precision: str) -> Fault | None:
    """Where there is no reference, there is no mismatch."""
    try:
        wanted = ort.open_session(piece.model, optimise=False).run(None, piece.feeds)
    except ort.FAILURES:
        return None
    names = piece.outputs
    actual, expected = (dict(zip(names, arrays, strict=False)) for arrays in (results, wanted))
    facts = ranked_outputs(piece.model, names), output_steps(piece.model, names)
    wrong = [c for c in compare(actual, expected, Tolerance(precision), *facts) if not c.passed]
    detail = wrong and f"in '{wrong[0].name}', {wrong[0].note}"
    return Fault(MISMATCH, detail, [c.name for c in wrong]) if detail else None


def _failure(error: Exception, step: str = "") -> Fault:
    return Fault(type(error).__name__, str(error), step=step)


def in_passes(options: ModelOptions, target: str, piece: Piece) -> Fault | None:
    """The first pass that fails, or after which the graph computes something else."""
    model, faults, steps = piece.model.clone(), list[Fault](), ["fix_inputs"]

    def check(coming: str) -> None:
        if not faults:
            try:
                results = ort.open_session(model, optimise=False).run(piece.outputs, piece.feeds)
            except ort.FAILURES:
                results = None  # What ONNX Runtime cannot run is judged by the build.
            if results and (fault := _fault_in(piece, results, "fp32")):
                faults.append(replace(fault, step=steps[-1]))
        steps.append(coming)

    present = {node.name for node in all_nodes(model)}
    pins = {node: branch for node, branch in options.pin_if.items() if node in present}
    journal = Journal(before_pass=check)
    try:
        prepare(
            model, ModelOptions(samples=[piece.feeds], pin_if=pins, dense=options.dense), journal
        )
        prepare_for_import(model, target, journal)
        check("")
    except Exception as error:
        faults.append(_failure(error, steps[-1]))
    return faults[0] if faults else None


def narrowed(piece: Piece, halves: Collection[str]) -> ir.Model:
    model = piece.model.clone()
    if chosen := [node for node in model.graph if node.name in halves]:
        prepare(model, ModelOptions(), Journal())  # For the types that a cut has lost.
        narrow(model, [node for node in chosen if node.graph is not None])
    return model


def in_fp16(halves: Collection[str], piece: Piece) -> Fault | None:
    """FP16's rounding alone, with no kernel of ours."""
    round_every_half(model := narrowed(piece, halves))
    try:
        results = ort.open_session(model, optimise=False).run(None, piece.feeds)
    except ort.FAILURES:
        return None
    return _fault_in(piece, results, "fp16")


def in_import(halves: Collection[str], piece: Piece) -> Fault | None:
    prepare(model := narrowed(piece, halves), ModelOptions(), Journal())
    try:
        module = import_model(model).module
    except Exception as error:
        return _failure(error)
    try:
        results = run_plainly(module, [piece.feeds[str(v.name)] for v in model.graph.inputs])
    except Exception:
        return None  # TVM's own lowering lacks much, which says nothing of the import.
    return _fault_in(piece, results, "fp16" if halves else "fp32")


def in_build(
    settings: dict[str, Any], emulate: bool, halves: Collection[str], piece: Piece
) -> Fault | None:
    """`settings` are for `harness.compile`."""
    with tempfile.TemporaryDirectory() as folder:
        storage.write(narrowed(piece, halves), path := Path(folder, "piece.onnx"))
        try:
            with api.load(
                api.compile(path, output=Path(folder, "built"), **settings), emulate=emulate
            ) as session:
                results = session.run(None, piece.feeds)
        except MachineError:
            raise
        except Exception as error:
            return _failure(error)
    return _fault_in(piece, results, "fp16" if halves else "fp32")


def isolated(trial: Trial, piece: Piece) -> Fault | None:
    """In a process of its own, since a faulty kernel may crash it."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def work() -> None:
        log.disabled = True
        try:
            fault = trial(piece)
        except MachineError as error:
            fault = _failure(error)
        send(theirs, {"fault": fault and vars(fault)}, [])

    with ours:
        with theirs:
            (process := context.Process(target=work)).start()
        try:
            found = receive(ours)[0]["fault"]
        except EOFError:
            process.join()
            if (status := process.exitcode or 0) >= 0:
                raise RuntimeError("A trial failed; its traceback is above.") from None
            return Fault(name := signal.Signals(-status).name, f"the process ended with {name}")
        process.join()
    if found and found["kind"] == MachineError.__name__:
        raise MachineError(found["detail"])
    return found and Fault(**found)
