import pytest

from benchmarks.node_tests.baseline import is_failure, read_baseline
from benchmarks.node_tests.cases import load_cases
from benchmarks.node_tests.page import tally
from benchmarks.node_tests.routes import ROUTES, Outcome, outcome
from tests.support import ROOT


@pytest.fixture(scope="module")
def cases():
    return load_cases()


@pytest.mark.parametrize(
    "route",
    [pytest.param(x, marks=pytest.mark.slow) if x in ("cuda", "computed") else x for x in ROUTES],
)
def test_no_case_of_a_sample_does_worse_than_before(cases, route):
    """Each route has another sample. `make test-nodes` runs them all."""
    sample, baseline = cases[10 * list(ROUTES).index(route) :: 40], read_baseline()
    assert sum(case.name in baseline for case in sample) > 30
    found = {case.name: outcome(case, route) for case in sample}
    assert not {n: o for n, o in found.items() if is_failure(o, baseline.get(n), route)}


@pytest.mark.parametrize(
    ("before", "now", "fails"),
    [
        ("compiled", "folded", False),
        ("compiled", "refused", True),
        ("refused", "compiled", False),
        (None, "refused", False),
        (None, "wrong", True),
    ],
)
def test_what_counts_as_worse(before, now, fails):
    assert is_failure(Outcome(now), before and {"cpu": before}, "cpu") == fails


@pytest.mark.parametrize("route", ROUTES)
def test_the_documented_counts_are_the_baselines(route):
    lines = (ROOT / "docs/operators.md").read_text().splitlines()
    (row,) = (line for line in lines if line.startswith(f"| {route} |"))
    assert row.endswith(f"| {tally(verdicts[route] for verdicts in read_baseline().values())} |")
