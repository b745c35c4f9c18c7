"""python -m benchmarks.node_tests: ONNX's own node tests on each route, and their table."""

import multiprocessing
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import typer
from onnx.backend.test.loader import load_model_tests
from tvm import relax

from harness import InputError, backend
from harness.backends.tensorrt.library import find_tensorrt
from harness.backends.tensorrt.offload.partition import partition
from harness.emulator.fp16 import round_every_half
from harness.frontend import ort, source
from harness.frontend.analysis.host import host_reasons
from harness.frontend.analysis.shape_inputs import shape_determining_inputs
from harness.frontend.importer import import_model
from harness.frontend.passes.split_tail import split_tail
from harness.frontend.prepare import prepare, prepare_for_import
from harness.ops.nodes import spec_of
from harness.support.diagnostics import Diagnostics
from harness.support.machine import allowed_cpus
from harness.support.options import Feeds, ModelOptions
from harness.support.relax.dataflow import all_bindings
from harness.support.relax.exprs import array_of, is_constant

# Bodies of functions repeat their operator's test, and the other two are random.
_LEFT_OUT = ("_expanded", "training_dropout", "bernoulli")
_STANDARD_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13}
TOLERANCE = 1e-3
_CAPABILITY, _FOLDS = 89, "nothing is left to compute"
_PAGE = """# Operators

`python -m benchmarks.node_tests --table docs/operators.md` writes this page. It runs the {count:,}
node tests of onnx {version} that have standard tensor types, within {tolerance}, in three ways.
A refusal names the node and the reason.

| Way | What a pass means | Result |
|---|---|---|
| Imports | `harness.backend` gives the answer, on the cpu target | **{cpu}** |
| Offloads | It is one region, TensorRT builds it, and ONNX Runtime gives the answer on it | {trt} |
| Host | numpy gives the answer, as it must behind a shape that depends on the data | {host} |

What does not offload runs on TVM. Offloading takes constant weights and scales where these tests
give run-time ones, so a real model does better than its operators' counts.

| Operator | Tests | Imports | Offloads | Host | Limits | Why it stays off TensorRT |
|---|---|---|---|---|---|---|
{rows}
"""


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]

    @property
    def op(self) -> str:
        return self.model.graph.node[-1].op_type


def load_cases() -> list[Case]:
    def arrays(items: Any) -> list[np.ndarray]:
        return [
            onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
            for x in items
        ]

    with warnings.catch_warnings(action="ignore"):
        tests: list[Any] = load_model_tests(kind="node")
    return [
        Case(test.name, test.model, *map(arrays, test.data_sets[0]))
        for test in tests
        if not any(word in test.name for word in _LEFT_OUT)
        and all(
            v.type.tensor_type.elem_type in _STANDARD_TYPES
            for v in (*test.model.graph.input, *test.model.graph.output)
        )
    ]


class Outcome(NamedTuple):
    """`pass`, `refused` with a clear error, `wrong`, or `crash`; and the detail."""

    verdict: str
    detail: str = ""


def on_the_cpu(case: Case) -> Any:
    return backend.prepare(case.model).run(case.inputs)


def on_tensorrt(case: Case) -> Any:
    """TensorRT builds the region, and ONNX Runtime plays it. Refused unless all is offloaded."""
    model, feeds = _static(case)
    prepare_for_import(model, True, Diagnostics())
    if reasons := host_reasons(model.graph):
        raise InputError(next(iter(reasons.values())))
    built = partition(import_model(model), (), True, find_tensorrt(), _CAPABILITY)
    if built.fallback or not built.regions:
        raise InputError(next(iter(built.fallback.values()), _FOLDS))
    (region,), main = built.regions, built.module["main"]
    round_every_half(region.exported.model)
    session = ort.open_session(region.exported.model, optimise=False, threads=1)
    values = dict(zip(main.params, (feeds[str(v.name)] for v in model.graph.inputs), strict=True))

    def value_of(expr: Any) -> Any:
        if isinstance(expr, relax.Call):
            names = (spec.name for spec in region.exported.inputs)
            results = session.run(None, dict(zip(names, value_of(expr.args[1]), strict=True)))
            return results if isinstance(expr.ty, relax.TupleType) else results[0]
        if isinstance(expr, relax.TupleGetItem):
            return value_of(expr.tuple_value)[expr.index]
        if isinstance(expr, relax.Tuple):
            return list(map(value_of, expr.fields))
        return array_of(expr) if is_constant(expr) else values[expr]

    for binding in all_bindings(main.body):
        values[binding.var] = value_of(binding.value)
    # As in a session, an empty output takes its shape from the model.
    pairs = zip(value_of(main.body.body), map(spec_of, model.graph.outputs), strict=True)
    return [x if spec.nbytes else np.empty(spec.shape, spec.dtype) for x, spec in pairs]


def on_the_host(case: Case) -> Any:
    """As if it followed a shape that depends on the data."""
    model, feeds = _static(case)
    tail = split_tail(model, dict.fromkeys(model.graph, "it is under test"))
    if tail is None:
        raise InputError(_FOLDS)
    return tail.program([feeds[str(value.name)] for value in model.graph.outputs])


ROUTES = {"cpu": on_the_cpu, "trt": on_tensorrt, "host": on_the_host}


def _static(case: Case) -> tuple[ir.Model, Feeds]:
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(case.model, path := Path(folder, "model.onnx"))
        model = source.load(path)
    feeds = dict(zip((v.name for v in case.model.graph.input), case.inputs, strict=False))
    constants = {name: feeds.pop(name) for name in shape_determining_inputs(model)}
    prepare(model, ModelOptions(constants=constants), Diagnostics())
    return model, feeds


def outcome(case: Case, route: str = "cpu") -> Outcome:
    try:
        results = ROUTES[route](case)
    except InputError as error:
        return Outcome("refused", str(error))
    except Exception as error:
        return Outcome("crash", repr(error))
    for got, wanted in zip(results, case.outputs, strict=True):
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return Outcome("wrong", f"{got.dtype} {got.shape} for {wanted.dtype} {wanted.shape}")
        is_float = got.dtype.kind == "f"
        same = (
            np.isclose(got, wanted, TOLERANCE, TOLERANCE, equal_nan=True)
            if is_float
            else got == wanted
        )
        if not np.all(same):
            return Outcome("wrong", f"{got[~same][:3]} for {wanted[~same][:3]}")
    return Outcome("pass")


def _tally(outcomes: Iterable[Outcome]) -> str:
    counts = Counter(verdict for verdict, _ in outcomes)
    return ", ".join(f"{counts[key]:,} {key}" for key in ("pass", "refused", "wrong", "crash"))


def _limits(outcomes: Iterable[Outcome]) -> str:
    """The commonest reasons, without the names of the tests' own nodes and tensors."""
    reasons = Counter(
        re.sub(r"^Cannot compile node .*?\): |'[^']*' (?=has|is)", "", detail).split(". ")[0]
        for verdict, detail in outcomes
        if verdict != "pass" and detail != _FOLDS
    )
    return "; ".join(text[:90].rstrip(".").replace("|", "/") for text, _ in reasons.most_common(2))


def _page(cases: list[Case], results: dict[str, list[Outcome]]) -> str:
    rows = []
    for op in sorted({case.op for case in cases}):
        own = {
            route: [found for case, found in zip(cases, column, strict=True) if case.op == op]
            for route, column in results.items()
        }
        passes = [sum(verdict == "pass" for verdict, _ in column) for column in own.values()]
        limits = _limits(own["cpu"])
        off = (t for c, t in zip(own["cpu"], own["trt"], strict=True) if c.verdict == "pass")
        rows.append(
            " | ".join(map(str, ("", op, len(own["cpu"]), *passes, limits, _limits(off), "")))
        )
    return _PAGE.format(
        count=len(cases),
        version=onnx.__version__,
        tolerance=TOLERANCE,
        rows="\n".join(row.strip() for row in rows),
        **{route: _tally(column) for route, column in results.items()},
    )


def main(only: str = "", routes: str = ",".join(ROUTES), table: Path | None = None) -> None:
    """`--only` takes parts of names, with commas between. `--table` writes docs/operators.md."""
    cases = [case for case in load_cases() if any(part in case.name for part in only.split(","))]
    results: dict[str, list[Outcome]] = {route: [] for route in routes.split(",")}
    with ProcessPoolExecutor(len(allowed_cpus()), multiprocessing.get_context("spawn")) as pool:
        for route, column in results.items():
            for case, found in zip(
                cases, pool.map(partial(outcome, route=route), cases), strict=True
            ):
                column.append(found)
                if found.verdict in ("wrong", "crash"):
                    detail = " ".join(found.detail.split())[-300:]
                    print(f"{route} {found.verdict} {case.name}: {detail}", flush=True)
            print(f"{route}: {_tally(column)}", flush=True)
    if table:
        table.write_text(_page(cases, results))
    verdicts = {verdict for column in results.values() for verdict, _ in column}
    raise typer.Exit(bool(verdicts & {"wrong", "crash"}))


if __name__ == "__main__":
    typer.run(main)
