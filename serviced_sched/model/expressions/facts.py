"""The table that an expression is evaluated over, with a row for each host or datastore."""

from collections.abc import Iterable
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray


class Texts:
    """A column of text, kept as its distinct values so that each is compared once."""

    def __init__(self, texts: Iterable[str | None]) -> None:
        code_of: dict[str | None, int] = {None: 0}  # None means that a row has no such label
        self.codes = np.array([code_of.setdefault(t, len(code_of)) for t in texts], np.int64)
        self.values = list(code_of)


Column: TypeAlias = Texts | NDArray[np.float64]


class Facts(Protocol):
    def __len__(self) -> int: ...

    def column(self, name: str) -> Column | None:
        """Returns a fact's values, or None if no row has it. CPU is in cores, sizes in bytes."""
