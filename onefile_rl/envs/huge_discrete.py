"""A discrete observation with over 1,024 options is spelled as one-hot digits in base 64, so that it stays narrow."""

import math
from typing import Any, NamedTuple

import numpy as np

from onefile_rl.script import Part, Script

MOST_OPTIONS = 1024
BASE = 64


class Columns(NamedTuple):
    """Column i of a code is 1 if the digit `choices[choice[i]] // unit[i] % width[i]` equals `value[i]`."""

    choice: Any
    unit: Any
    width: Any
    value: Any

    def one_hot(self, choices: Any) -> Any:
        """Of arrays or tensors, whichever the columns hold: [N, K] -> [N, columns]."""
        return choices[:, self.choice] // self.unit % self.width == self.value


def code_columns(counts: list[int], is_spelled: bool) -> Columns:
    columns = []
    for choice, count in enumerate(counts):
        for unit, width in digits(count) if is_spelled and count > MOST_OPTIONS else [(1, count)]:
            columns += [(choice, unit, width, value) for value in range(width)]
    return Columns(*np.array(columns).T.copy())


def digits(count: int) -> list[tuple[int, int]]:
    """The unit and the width of each digit, from the lowest."""
    result = []
    unit = 1
    while unit < count:
        result.append((unit, min(BASE, math.ceil(count / unit))))
        unit *= BASE
    return result


def spell_in_digits(script: Script, part: Part) -> None:
    columns = code_columns(part.counts, is_spelled=True)
    part.shape = (len(columns.value),)
    part.one_hot = columns.one_hot
