"""Reading an Einsum's equation."""

import math
from collections import Counter
from collections.abc import Sequence

from harness.support.options import Shape


def einsum_labels(equation: str, shapes: Sequence[Shape]) -> tuple[list[list[str]], list[str]]:
    """A label for each axis of each operand, and of the result.

    The axes of an ellipsis are numbered from the last, as they broadcast.
    """
    given, arrow, result = "".join(equation.split()).partition("->")
    if not arrow:
        counts = Counter(filter(str.isalpha, given))
        result = "..." + "".join(sorted(label for label, n in counts.items() if n == 1))
    terms = given.split(",")
    spans = [len(s) - len(t.replace("...", "")) for t, s in zip(terms, shapes, strict=True)]
    return list(map(_labels, terms, spans)), _labels(result, max(spans) * ("..." in result))


def einsum_shape(equation: str, shapes: Sequence[Shape]) -> Shape:
    sizes, result = _sizes(equation, shapes)
    return tuple(sizes.get(label, 1) for label in result)


def summed_size(equation: str, shapes: Sequence[Shape]) -> int:
    """How many terms each element of the result sums."""
    sizes, result = _sizes(equation, shapes)
    return math.prod(size for label, size in sizes.items() if label not in result)


def _sizes(equation: str, shapes: Sequence[Shape]) -> tuple[dict[str, int], list[str]]:
    terms, result = einsum_labels(equation, shapes)
    pairs = (pair for t, s in zip(terms, shapes, strict=True) for pair in zip(t, s, strict=True))
    return {label: size for label, size in pairs if size != 1}, result


def _labels(term: str, span: int) -> list[str]:
    before, _, after = term.partition("...")
    return [*before, *map(str, reversed(range(span))), *after]
