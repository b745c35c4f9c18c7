"""Following the model's nodes through the rewrites, in the names of variables.

TVM's passes keep a variable's name where they keep nothing else. `n3xn7x` helps to compute the
nodes numbered 3 and 7.
"""

import re
from collections.abc import Iterable
from typing import Any

_NUMBER = re.compile(r"n(\d+)x")


def tag(numbers: Iterable[int]) -> str:
    return "".join(f"n{number}x" for number in dict.fromkeys(numbers))


def numbers_in(*names: Any) -> list[int]:
    return [int(number) for name in names for number in _NUMBER.findall(str(name))]
