"""Handling rows that are not independent: groups that share a subject, and duplicates (copies).

Independent draws can be equal, and a bound on all rows then holds. If instead each draw was copied
a number of times that does not depend on its content, and no two draws are equal, then which draws
escape the prior's part is independent of their content too. One row of each is a sample that the
prior never saw, so a bound on those holds. The looser of the two bounds holds in either case, with
no further δ, since each case needs only its own bound.
"""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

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
Certified = TypeVar("Certified", bound=Any)  # a certificate, whose class lies in a higher layer

_REMEDY = f'pass groups="{INDEPENDENT}" if no row is a copy, or else group the copies or drop them'
_SHUFFLES, _DEVIATIONS = 3, 4
_LEAST_READINGS, _FINE = 50, 20
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Counted(NamedTuple):
    """The subset of rows on which one bound is computed, with their groups.

    Attributes:
        rows: Their positions.
        groups: The group of each, numbered from 0, or None if each row is a draw.
    """

    rows: np.ndarray
    groups: np.ndarray | None = None

    @property
    def n(self) -> int:
        """The number of independent draws."""
        return len(self.rows if self.groups is None else np.flatnonzero(np.bincount(self.groups)))

    @property
    def weights(self) -> np.ndarray:
        """Each selected row's weight in the mean over independent draws (groups, or else rows)."""
        groups = np.arange(len(self.rows)) if self.groups is None else self.groups
        return 1 / (self.n * np.bincount(groups)[groups])

    def mean(self, values: Any) -> Any:
        """Average `values` over the selected rows or groups. It needs an entry for every row."""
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
            "see by= in certify_holdout"
        )
    return found


def suspected_copies(arrays: Sequence[np.ndarray]) -> np.ndarray | None:
    """Label equal rows with equal integers, or return None if chance explains the duplicates.

    Chance explains them if rows repeat about as often once each column is shuffled. A last array of
    a few classes is taken for labels and not shuffled, since labels follow the inputs.
    """
    tables = [array.reshape(len(array), -1) for array in arrays if array.size]
    rows = len(tables[0])
    identities = _identities(_columns(tables), rows)
    if (distinct := len(np.unique(identities))) == rows:
        return None
    if len(tables) > 1 and tables[-1].shape[1] == 1:
        (last,) = _columns(tables[-1:])
        if len(np.unique(last)) ** 2 <= rows:
            tables.pop()
    if not (variables := list(_variables(_columns(tables)))):
        return None
    if len(variables) == 1:  # which no shuffle changes
        return identities if any(map(_is_finely_measured, _columns(tables))) else None
    rng = np.random.default_rng(0)
    shuffles = ((rng.permutation(np.sort(v)) for v in variables) for _ in range(_SHUFFLES))
    expected = np.mean([len(np.unique(_identities(columns, rows))) for columns in shuffles])
    # The number of distinct rows varies less than a Poisson count of them, or of the repeats.
    spread = math.sqrt(min(expected, rows - expected))
    return identities if distinct < expected - _DEVIATIONS * spread else None


def are_fine_rows_copied(table: np.ndarray) -> bool:
    """Whether rows with continuous values (not simple fractions) repeat more than chance explains.

    Losses and votes such as 0, 1 or ⅔ agree wherever models do, so those rows show nothing.
    """
    values = np.unique(table).astype(np.float64)
    for denominator in (*range(51, 101), 10_000):
        multiples = values * denominator
        values = values[abs(multiples - multiples.round()) > 2e-7 * denominator]
    fine = table[np.isin(table, values).any(axis=1)]
    return bool(len(fine)) and suspected_copies([fine]) is not None


def firsts(identities: np.ndarray) -> np.ndarray:
    """Return a mask that is true at the first occurrence of each value in `identities`."""
    is_first = np.zeros(len(identities), bool)
    is_first[np.unique(identities, return_index=True)[1]] = True
    return is_first


def countings(every: Counted, is_original: np.ndarray | None) -> list[Counted]:
    """The sets of rows to certify on: all, and also the originals if copies are suspected."""
    if is_original is None or is_original.all():
        return [every]
    if not is_original.any():
        raise ValueError(
            f"each of the {every.n:,} rows that the bound counts repeats one that was set aside, "
            f"so if they are copies there is nothing to certify on: {_REMEDY}"
        )
    return [every, Counted(np.flatnonzero(is_original))]


def despite_copies(
    certify: Callable[[Counted], Certified], every: Counted, is_original: np.ndarray | None
) -> Certified:
    """Certify on all rows and, if duplicates are suspected, without them. Return the looser.

    Args:
        certify: Gives the certificate of one fixed predictor, from the rows that it may count.
        every: All the rows.
        is_original: For each, whether it is the first of its kind and repeats none that the prior
            saw. None says that no row is suspected of being a copy.
    """
    if is_original is not None and not is_original.any():
        trivial = _at_its_worst(certify(every))
        if trivial.verify().status != "failed":
            return with_both_cases([trivial], every.n, 0)
    if len(both := countings(every, is_original)) == 1:
        return certify(every)
    return with_both_cases([*map(certify, both)], every.n, both[1].n)


def with_both_cases(both: Iterable[Certified], rows: int, originals: int) -> Certified:
    """Return the looser of the certificates with and without duplicate rows, noting that in it."""
    looser = max(both, key=lambda found: found.bound if found.side == "upper" else -found.bound)
    is_usual = ROWS_ASSUMPTION in looser.assumptions
    drawn = ROWS_ASSUMPTION[:-1] if is_usual else "The rows were drawn as stated below"
    cases = (
        f"{drawn}, or else are copies of such draws, no two of which are equal, in numbers that do "
        "not depend on the row. Rows repeat more than shuffled columns do, so this is the looser "
        f"of the bounds on all {rows:,} and on the {originals:,} distinct ones that repeat no row "
        f"set aside. For one bound, {_REMEDY}."
    )
    others = [words for words in looser.assumptions if words != ROWS_ASSUMPTION]
    return dataclasses.replace(looser, assumptions=(cases, *others))


def _at_its_worst(found: Certified) -> Certified:
    """Return a vacuous copy of a certificate, with the worst possible bound and empirical risk."""
    worst = found.loss_range[found.side == "upper"]
    unmeasured = "No row is left for the second bound, so its empirical risk is set to the worst."
    assumptions = (*found.assumptions, unmeasured)
    return dataclasses.replace(
        found, bound=worst, empirical_risk=worst, vacuous=True, assumptions=assumptions
    )


def _columns(tables: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield each column of the tables as float64. A string is replaced by its hash."""
    for table in tables:
        for start in range(0, table.shape[1], 16):  # one column at a time would miss the cache
            for values in np.ascontiguousarray(table[:, start : start + 16].T):
                if values.dtype.kind == "c":
                    values = values.real + math.pi * values.imag
                try:
                    numbers = values.astype(np.float64) + 0.0  # which turns −0 into 0
                except (TypeError, ValueError):
                    numbers = np.array([_hash_of_text(str(value)) for value in values])
                yield np.where(np.isnan(numbers), np.inf, numbers)  # NaN has many bit patterns


def _hash_of_text(text: str) -> float:
    return float(int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:6]))


def _identities(columns: Iterable[np.ndarray], rows: int) -> np.ndarray:
    """A hash of each row. It stops reading columns once they have told all rows apart."""
    hashes = np.zeros(rows, np.uint64)
    for number, values in enumerate(columns, 1):
        hashes ^= values.astype(np.float64, copy=False).view(np.uint64)
        for _ in range(2):
            hashes ^= hashes >> np.uint64(32)
            hashes *= _MULTIPLIER
        if number.bit_count() == 1 and number > 2 and len(np.unique(hashes)) == rows:
            break
    return hashes


def _variables(columns: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield each non-constant column as integer codes, merging adjacent one-hot columns."""
    held = None
    for values in columns:
        codes = np.unique(values, return_inverse=True)[1].astype(np.int32)
        if held is not None and not np.any(held[codes > 0]):
            held = np.where(codes > 0, codes + held.max(), held)
        elif codes.any():
            if held is not None:
                yield held
            held = codes
    if held is not None:
        yield held


def _is_finely_measured(values: np.ndarray) -> bool:
    """Whether a column looks continuous: many values, with a median gap far above the smallest."""
    gaps = np.diff(np.unique(values[np.isfinite(values)]))
    return len(gaps) >= _LEAST_READINGS and bool(np.median(gaps) > _FINE * gaps.min())
