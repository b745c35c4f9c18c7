"""The checks behind `--exclude` and `--require-full`."""

from collections.abc import Collection

import onnx
import tvm

from harness.artifact.report import BuildReport
from harness.errors import CheckError
from harness.support.options import BuildOptions, require_choice

_MOST_LISTED = 10


def check_exclusions(exclude: Collection[str], model_names: Collection[str]) -> None:
    """A name that matches nothing anywhere is a typing error."""
    known = {*model_names, *(schema.name for schema in onnx.defs.get_all_schemas())}
    known |= {str(name) for name in tvm.ir.Op.list_op_names() if name.startswith("relax.")}
    for name in exclude:
        require_choice("operator or node to --exclude", name, known)


def require_full(options: BuildOptions, report: BuildReport) -> None:
    if options.require_full and report.fallback:
        lines = [f"\n  {item.node} ({item.op}): {item.reason}" for item in report.fallback]
        raise CheckError(
            f"--require-full is given, but {len(lines)} nodes stay off TensorRT:"
            + "".join(lines[:_MOST_LISTED])
            + "\nLeave the flag out to run them elsewhere."
        )
