"""python -m benchmarks.node_tests: ONNX's own node tests on `harness.backend`, and their table."""

import multiprocessing
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import typer
from onnx.backend.test.loader import load_model_tests

from harness import InputError, backend
from harness.machine import allowed_cpus

# Bodies of functions repeat their operator's test, and the other two are random.
_LEFT_OUT = ("_expanded", "training_dropout", "bernoulli")
_STANDARD_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13}
TOLERANCE = 1e-3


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


def outcome(case: Case) -> tuple[str, str]:
    """`pass`, `refused` with a clear error, `wrong`, or `crash`; and the detail."""
    try:
        results = backend.prepare(case.model).run(case.inputs)
    except InputError as error:
        return "refused", str(error)
    except Exception as error:
        return "crash", repr(error)
    for got, wanted in zip(results, case.outputs, strict=True):
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return "wrong", f"{got.dtype} {got.shape} for {wanted.dtype} {wanted.shape}"
        is_float = got.dtype.kind == "f"
        same = (
            np.isclose(got, wanted, TOLERANCE, TOLERANCE, equal_nan=True)
            if is_float
            else got == wanted
        )
        if not np.all(same):
            return "wrong", f"{got[~same][:3]} for {wanted[~same][:3]}"
    return "pass", ""


def main(only: str = "", table: Path | None = None) -> None:
    """`--only` takes parts of names, with commas between. `--table` writes docs/operators.md."""
    cases = [case for case in load_cases() if any(part in case.name for part in only.split(","))]
    by_op: dict[str, Counter[str]] = defaultdict(Counter)
    with ProcessPoolExecutor(len(allowed_cpus()), multiprocessing.get_context("spawn")) as pool:
        for case, (verdict, detail) in zip(cases, pool.map(outcome, cases), strict=True):
            by_op[case.op][verdict] += 1
            if verdict != "pass":
                print(f"{verdict:8}{case.name}: {' '.join(detail.split())[:300]}", flush=True)
    totals = sum(by_op.values(), Counter[str]())
    summary = ", ".join(f"{totals[key]:,} {key}" for key in ("pass", "refused", "wrong", "crash"))
    print(summary)
    if table:
        rows = (f"| {op} | {n['pass']} of {n.total()} |\n" for op, n in sorted(by_op.items()))
        table.write_text(
            "# Operators\n\n`python -m benchmarks.node_tests --table docs/operators.md` writes "
            f"this page. It runs the {len(cases):,} node tests of\nonnx {onnx.__version__} that "
            f"have standard tensor types on the cpu target, within {TOLERANCE}: **{summary}**.\n"
            "A refusal names the node and the reason.\n\n"
            f"| Operator | Passes |\n|---|---|\n{''.join(rows)}"
        )
    raise typer.Exit(bool(totals["wrong"] or totals["crash"]))


if __name__ == "__main__":
    typer.run(main)
