"""Reading an Einsum's equation."""

from collections import Counter
from collections.abc import Sequence

from harness.options import Shape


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
    terms, result = einsum_labels(equation, shapes)
    pairs = (
        pair for term, s in zip(terms, shapes, strict=True) for pair in zip(term, s, strict=True)
    )
    sizes = {label: size for label, size in pairs if size != 1}
    return tuple(sizes.get(label, 1) for label in result)


def _labels(term: str, span: int) -> list[str]:
    before, _, after = term.partition("...")
    return [*before, *map(str, reversed(range(span))), *after]
