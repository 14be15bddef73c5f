"""Rows that share a subject form one draw, and a bound counts draws."""

from typing import Any, NamedTuple, Self

import numpy as np

from pbjax._rows.columns import column

ROWS_ASSUMPTION = (
    "The rows are independent draws from the distribution that the predictor will meet."
)
GROUPS_ASSUMPTION = (
    "The groups are independent draws from the distribution that the predictor will meet. Each "
    "counts once, with the mean loss of its rows."
)
INDEPENDENT = "independent"  # as `groups`, it vouches that no row is a copy of another

# From fewer groups, no error rate can be certified below a third at δ = 0.05.
_LEAST_GROUPS, _LARGE_GROUP = 8, 5


class Counted(NamedTuple):
    """The rows that one bound counts.

    Attributes:
        rows: Their positions.
        groups: The group of each, numbered from 0, or None if each row is a draw.
    """

    rows: np.ndarray
    groups: np.ndarray | None = None

    @classmethod
    def all(cls, length: int, groups: np.ndarray | None = None) -> Self:
        """Every row of a table of this length."""
        return cls(np.arange(length), groups)

    @property
    def n(self) -> int:
        """The number of independent draws."""
        return len(self.rows) if self.groups is None else row_weights(self.groups)[1]

    @property
    def weights(self) -> np.ndarray:
        """What each of these rows counts for in the mean over draws."""
        return row_weights(np.arange(len(self.rows)) if self.groups is None else self.groups)[0]

    def mean(self, values: Any) -> Any:
        """The mean over draws, from a value for every row of the table, counted or not."""
        own = np.asarray(values)[self.rows]
        return own.mean(axis=0, dtype=np.float64) if self.groups is None else self.weights @ own


def number_groups(groups: Any, rows: int) -> np.ndarray | None:
    """Each row's group, numbered from 0 in order of appearance, or None if rows have none."""
    if groups is None or (isinstance(groups, str) and groups == INDEPENDENT):
        return None
    if isinstance(groups, str):
        raise ValueError(f"groups must be each row's subject, or {INDEPENDENT!r}, got {groups!r}")
    numbers: dict[Any, int] = {}
    names = column("groups", groups, rows).tolist()
    found = np.array([numbers.setdefault(name, len(numbers)) for name in names])
    if len(numbers) < _LEAST_GROUPS and rows >= _LARGE_GROUP * len(numbers):
        raise ValueError(
            f"groups has only {len(numbers)} different value{'s' * (len(numbers) > 1)}, so the "
            f"{rows:,} rows would count as n = {len(numbers)}. It names the subjects that were "
            "drawn, such as patients, and each counts once. For a subgroup, such as one sex, "
            "certify its rows alone, and charge the list of subgroups in choices="
        )
    return found


def row_weights(groups: np.ndarray) -> tuple[np.ndarray, int]:
    """The weights that make a sum over rows the mean over groups, and the number of groups."""
    sizes = np.bincount(groups)
    n = int(np.count_nonzero(sizes))
    return 1 / (n * sizes[groups]), n
