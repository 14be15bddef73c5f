"""Detecting that a fitted model was trained on rows that are said to be new to it.

A model may store its training rows, their means, or how many reached each leaf. Each test looks for
a match with the given rows that independent rows would hardly produce, even in a discrete table.
"""

import copy
import itertools
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse, special

from pbjax._rows import Rows
from pbjax._rows.repeats import suspected_copies
from pbjax._rows.splitting import BY_CONTENT, row_hashes
from pbjax.certificates._fitted import Part, as_numbers

_UNLIKELY, _TOLERANCE = 1e-6, 1e-5
_MOST_SUMS, _MOST_SPARSE_COLUMNS, _LEAST_FULL_LEAVES = 64, 200, 25
_MOST_SPLITS, _COPIED_SPLITS = 3000, 0.02
_NEW_ROWS = "Pass only rows that it never saw, and split them off before any fitting"
_COPIES_TOGETHER = (
    "If rows were copied, the model saw no copy of one that counts. Only those that it stores "
    "could be left out, so pass a part of Rows.split, which knows the others."
)


def as_new_to(
    models: Sequence[Any], X: Any, y: np.ndarray, rows: Rows, remedy: str = _NEW_ROWS
) -> Rows:
    """Raise if any of the models shows signs of having been trained on these rows.

    Otherwise return `rows`, with any row that a model stores marked as a copy, so that the
    certificate does not count it.
    """
    inspection = _Inspection(y, rows, remedy)
    with warnings.catch_warnings(action="ignore"):  # predicting has given them already
        inspection.of(Part(model, X, np.arange(len(y))) for model in models)
    rows = copy.copy(rows)
    if rows._may_be_copies and inspection.is_stored.any():
        rows.is_original = inspection.is_original & ~inspection.is_stored
    if rows.is_original is not None and BY_CONTENT not in rows.assumptions:
        rows.assumptions = [*dict.fromkeys([*rows.assumptions, _COPIES_TOGETHER])]
    return rows


class _Tree(NamedTuple):
    """How the given rows fall into the leaves of one decision tree.

    Attributes:
        positions: The indices of the rows.
        ends: The leaf that each row reaches.
        grown: The number of training rows in each leaf.
        heights: Each row's signed distance from the root's threshold, if known.
        surplus: The given rows in each leaf, minus its training rows.
    """

    positions: np.ndarray
    ends: np.ndarray
    grown: np.ndarray
    heights: np.ndarray
    surplus: np.ndarray


class _Inspection:
    """A walk through models that raises at the first sign of a leak, and notes stored rows."""

    def __init__(self, y: np.ndarray, rows: Rows, remedy: str) -> None:
        self._y, self._remedy = y, remedy
        self._splits: set[tuple[bool, float]] = set()  # trees that share a split count it once
        self.is_stored = np.zeros(len(y), bool)
        self.is_original = ~self.is_stored if rows.is_original is None else rows.is_original

    def of(self, parts: Iterable[Part], outer: tuple[int, ...] = ()) -> list[_Tree | None]:
        """Inspect parts singly and together. Return their trees, with None for any ruled out."""
        trees: list[_Tree | None] = []
        model = None
        for part in filter(None, map(Part.read, parts)):
            if id(part.model) in outer:  # it refers to itself
                continue
            own, model = [_tree(part.positions, *leaves) for leaves in part.leaves()], part.model
            self._arrays(part)
            self._midpoints(part)
            self._trees(own, model)
            within = (self.of(each, (*outer, id(model))) for each in part.inside())
            trees += itertools.chain(own, *within)
        self._trees(trees, model)
        return trees

    def _refuse_if(self, is_evident: Any, model: Any, sign: str) -> None:
        if is_evident:
            raise ValueError(
                f"the model was trained on these rows, or on many of them, which voids the "
                f"certificate: its {type(model).__name__} {sign}. {self._remedy}"
            )

    def _trees(self, found: list[_Tree | None], model: Any) -> None:
        if found and len(trees := [tree for tree in found if tree]) == len(found):
            is_evident = _are_counts_equal(trees, len(self._y)) or _are_leaves_full(trees)
            self._refuse_if(is_evident, model, "has leaves that were grown from them")

    def _midpoints(self, part: Part) -> None:
        """Raise if many thresholds lie halfway between given rows. This finds partial leaks too."""
        if len(self._splits) >= _MOST_SPLITS:
            return
        self._splits.update(part.splits(self.is_original[part.positions]))
        hits = sum(is_hit for is_hit, _ in self._splits)
        # New rows that duplicate training rows give a few hits too.
        expected = 1 + sum(2 * chance + _COPIED_SPLITS for _, chance in self._splits)
        is_evident = hits and special.pdtrc(hits - 1, expected) < _UNLIKELY
        self._refuse_if(is_evident, part.model, "has splits that lie halfway between them")

    def _arrays(self, part: Part) -> None:
        if not (arrays := part.arrays()) or (X := as_numbers(part.X)) is None:
            return
        if part.get("kernel") == "precomputed" and X.shape[0] == X.shape[1] > 5:
            is_symmetric = abs(X - X.T).max() < _TOLERANCE * (X.max() - X.min())
            self._refuse_if(is_symmetric, part.model, "is given their own kernel matrix")
        if not (arrays := [x for x in arrays if x.shape[-1] == X.shape[1] and x.shape[0]]):
            return
        columns: Any = slice(None)
        if sparse.issparse(X):
            columns = np.argsort(-X.getnnz(axis=0))[:_MOST_SPARSE_COLUMNS]
        X, labels = _dense(X, columns), self._y[part.positions]
        for kept in (_dense(array, columns) for array in arrays):
            self._refuse_if(_are_means(kept, X, labels), part.model, "holds their means")
            if len(kept) > 1:
                self._stored(kept, X, part)

    def _stored(self, kept: np.ndarray, X: np.ndarray, part: Part) -> None:
        """Raise if the array `kept` stores the given rows. Mark a few matches as duplicates."""
        both = np.vstack([kept, X])
        hashes, kinds = np.unique(row_hashes([both]), return_inverse=True)
        old, new = (np.bincount(k, None, kinds.max() + 1) for k in np.split(kinds, [len(kept)]))
        given = kinds[len(kept) :]
        if not (is_match := old[given] > 0).any():
            return
        is_same = np.array_equal(old, new) and _is_unlikely(_indicators(given, old))
        self._refuse_if(is_same, part.model, "stores them")
        # Of the rows that occur exactly twice, a random split puts about half on both sides. An SVM
        # may store only one of two copies, so with few matches the share must be higher to count.
        parted, twice = np.sum((old == 1) & (new == 1)), np.sum(old + new == 2)
        share = 0.5 if parted > 0.4 * min(len(kept), len(X)) else 0.9
        is_lopsided = parted and special.bdtrc(parted - 1, twice, share) < _UNLIKELY
        # Matches are chance if the given rows repeat a lot, or if shuffled columns match as well.
        shuffled = row_hashes([np.random.default_rng(0).permuted(X, axis=0)])
        is_news = (
            np.count_nonzero(new) > 0.9 * self.is_original[part.positions].sum()
            and (X.shape[1] == 1 or is_match.sum() > 4 * np.isin(shuffled, hashes[old > 0]).sum())
            and not self.is_stored[part.positions[is_match]].all()
        )
        if (is_lopsided or is_news) and suspected_copies([both]) is not None:
            self._refuse_if(is_lopsided, part.model, f"stores {is_match.sum():,} of them")
            self.is_stored[part.positions[is_match]] = True


def _tree(positions: np.ndarray, ends: np.ndarray, grown: np.ndarray, heights: Any) -> _Tree | None:
    """Summarise one tree, or return None if the rows neither contain nor are among its own."""
    surplus = np.bincount(ends, None, len(grown)) - grown
    is_mixed = surplus.min() < 0 < surplus.max()
    return None if is_mixed else _Tree(positions, ends, grown, heights, surplus)


def _are_counts_equal(trees: list[_Tree], rows: int) -> bool:
    """Whether each leaf gets exactly its number of training rows, beyond what chance explains."""
    if any(tree.surplus.any() for tree in trees):
        return False
    terms = np.zeros((rows, 0))
    for tree in trees:
        if terms.shape[1] < _MOST_SUMS:
            own = _indicators(tree.ends, tree.grown)
            terms = np.hstack([terms, np.zeros((rows, own.shape[1]))])
            np.add.at(terms[:, -own.shape[1] :], tree.positions, own - own.mean(axis=0))
    return _is_unlikely(terms, math.prod({_chance_of_midpoint(tree.heights) for tree in trees}))


def _chance_of_midpoint(heights: np.ndarray) -> float:
    """The probability that new rows straddle the root's threshold as evenly as these do.

    It is 1 unless the threshold lies exactly halfway between two rows that have no ties.
    """
    values, counts = np.unique(heights[np.isfinite(heights)], return_counts=True)
    near = np.argsort(abs(values))[:2]
    if len(near) < 2 or values[near].sum() or counts[near].max() > 1:
        return 1
    return float(np.diff(values).min() / np.ptp(values[near]))


def _are_leaves_full(trees: list[_Tree]) -> bool:
    """Whether many leaves get nearly their training count, while none gets fewer, or none more.

    New rows would cross that count about as often as they come within a standard deviation of it,
    but less often the more their total differs from the tree's. Leaves of several trees that have
    the same first row count once.
    """
    firsts, ratios = set(), []
    for tree in trees:
        leaves, first = np.unique(tree.ends, return_index=True)
        is_near = tree.surplus[leaves] ** 2 < tree.grown[leaves]
        firsts.update(tree.positions[first[is_near]].tolist())
        ratios.append(len(tree.ends) / tree.grown.sum())
    return len(firsts) >= _LEAST_FULL_LEAVES * max(*ratios, 1 / min(ratios) ** 2)


def _are_means(kept: np.ndarray, X: np.ndarray, labels: np.ndarray) -> bool:
    """Whether `kept` holds the means or sums of the rows, or of each class, beyond chance."""
    classes = np.zeros(len(X)) if len(kept) == 1 else labels
    names = sorted(set(classes.tolist()), key=lambda x: (isinstance(x, str), x))
    if len(names) != len(kept):
        return False
    terms: list[np.ndarray] = []
    for values, name in zip(kept, names, strict=True):
        own = X[classes == name]
        means, slack = np.nanmean(own, axis=0), _TOLERANCE * np.nansum(abs(own), axis=0) / len(own)
        if not any(np.allclose(x, means, 0, slack, True) for x in (values, values / len(own))):
            return False
        # A sum moves in steps of the gaps between values. Skip means of 0, which centring gives.
        for k in np.flatnonzero(abs(means) > 10 * slack)[:_MOST_SUMS]:
            gaps = np.diff(np.unique(own[:, k][np.isfinite(own[:, k])]))
            step = max(np.median(gaps) if len(gaps) else math.inf, 2 * len(own) * slack[k])
            if len(terms) < _MOST_SUMS and step < math.inf:
                terms.append(np.where(classes == name, np.nan_to_num(X[:, k] - means[k]) / step, 0))
    return bool(terms) and _is_unlikely(np.column_stack(terms))


def _is_unlikely(terms: np.ndarray, chance: float = 1) -> bool:
    """Whether independent rows would hardly make every column of `terms` hit a given total.

    The totals are integers, and are taken as normal, each with the variance that the other columns
    leave unexplained. `chance` is the probability of any other evidence, and multiplies theirs.
    """
    spreads = np.diag(linalg.qr(terms - terms.mean(axis=0), mode="raw", pivoting=True)[1])
    return chance * np.prod(1 / np.maximum(1, math.sqrt(2 * math.pi) * abs(spreads))) < _UNLIKELY


def _indicators(cells: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A 0/1 matrix that says which of the largest cells, by `sizes`, each row lies in."""
    return 1.0 * (cells[:, None] == np.argsort(-sizes)[: min(_MOST_SUMS, np.count_nonzero(sizes))])


def _dense(array: Any, columns: Any) -> np.ndarray:
    if sparse.issparse(array):
        return sparse.csr_matrix(array)[:, columns].toarray()
    return np.atleast_2d(np.asarray(array, float))[:, columns]
