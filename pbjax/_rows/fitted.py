"""Detecting that a fitted model was trained on rows that are said to be new to it.

A model may store its training rows, their means, or how many reached each leaf. Each test looks for
a match with the given rows that independent rows would hardly produce, even in a discrete table.
"""

import contextlib
import copy
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from importlib import metadata
from operator import gt, le
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse, special

from pbjax._numerics.trees import comes_from
from pbjax._rows import Rows, in_order
from pbjax._rows.repeats import suspected_copies
from pbjax._rows.splitting import BY_CONTENT, row_hashes

_HOLD_OUT = "certify it on new rows with pbjax.certify_holdout"
_BY_FUNCTION = "pass lambda X: model.predict(X) in its place, which is not checked"
_MOST_MEMBERS, _MOST_BAGS, _SPLITS_PER_TREE = 100, 10, 200
_UNLIKELY, _TOLERANCE = 1e-6, 1e-5
_MOST_SUMS, _MOST_SPARSE_COLUMNS, _LEAST_FULL_LEAVES = 64, 200, 25
_MOST_SPLITS, _COPIED_SPLITS = 3000, 0.02
_NEW_ROWS = "Pass only rows that it never saw, and split them off before any fitting"
_COPIES_TOGETHER = (
    "If rows were copied, the model saw no copy of one that counts. Only those that it stores "
    "could be left out, so pass a part of Rows.split, which knows the others."
)


def read_internal(model: Any, name: str, remedy: str = _HOLD_OUT) -> Any:
    """Read an attribute of scikit-learn's that a guard needs, or raise if this version lacks it."""
    if not hasattr(model, name):
        raise ValueError(
            f"this {type(model).__name__} of scikit-learn {metadata.version('scikit-learn')} has "
            f"no {name}, without which pbjax cannot check that a certificate would be valid. Fit "
            f"it again, upgrade pbjax, or {remedy}"
        )
    return getattr(model, name)


def has_categories(model: Any) -> bool:
    """Whether a tree or forest encodes categorical columns itself, as from scikit-learn 1.10 on."""
    is_asked = model.get_params(deep=False).get("categorical_features") is not None
    return is_asked and read_internal(model, "is_categorical_") is not None


def encode_categories(model: Any, X: Any) -> Any:
    """Encode the categorical columns of `X` as a tree or forest that has categories does."""
    return read_internal(model, "_preprocess_X", _BY_FUNCTION)(X, reset=False)


class Part(NamedTuple):
    """A model or a component of one, with the rows under test as that component receives them.

    Attributes:
        positions: The index of each row of `X` among all the rows under test.
    """

    model: Any
    X: Any
    positions: np.ndarray

    def read(self) -> "Part | None":
        """Apply the model's own preprocessing to `X`. None if the model cannot be inspected."""
        part = self._replace(model=getattr(self.model, "__self__", self.model))  # a bound method
        model, X, _ = part
        if comes_from(model, "pbjax", "TableEstimator"):
            X = model._inputs(X) if hasattr(model, "n_features_in_") else None
        elif comes_from(model, "pbjax", "KernelMachine"):
            X = as_numbers(X) - model.centre
        elif comes_from(X, "pbjax", "Inputs") and comes_from(model, "pbjax"):
            X = model.encoder(X) if getattr(model, "encoder", None) else X
        elif comes_from(model, "pbjax"):
            X = in_order(X, getattr(model, "columns", None))
        elif not comes_from(model, "sklearn"):
            return None
        elif getattr(X, "ndim", 0) == 2 and part._width() not in (None, X.shape[1]):
            return None  # a subclass, or a wrapper such as a stack, makes other columns first
        elif part._is("BaseDecisionTree", "BaseForest") and part._width() and has_categories(model):
            X = encode_categories(model, X)
        return None if X is None else part._replace(X=X)

    def get(self, name: str) -> Any:
        """An attribute from the model's own `__dict__`, so never a component's, or None."""
        return getattr(self.model, "__dict__", {}).get(name)

    def arrays(self) -> list[Any]:
        """The numerical vectors and matrices among the model's attributes."""
        found = (x for x in self._attributes() if getattr(x, "ndim", 0) in (1, 2))
        return [x for x in found if getattr(getattr(x, "dtype", None), "kind", "O") in "biuf"]

    def leaves(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield three arrays for each decision tree that the model itself holds.

        They are the leaf that each row reaches, the number of training rows in each leaf, and each
        row's signed distance from the root's threshold. The last is empty where it is not known.
        """
        model = self.model
        if self._is("BaseDecisionTree") and self._width():
            tree = read_internal(model, "tree_", _BY_FUNCTION)
            if (X := as_numbers(self.X, np.float32)) is not None and X.shape[1] == tree.n_features:
                first = np.empty(0) if sparse.issparse(X) else X[:, max(0, tree.feature[0])]
                grown = tree.n_node_samples * (tree.children_left < 0)
                yield tree.apply(X), grown, first.astype(float) - tree.threshold[0]
        elif self._is("BaseHistGradientBoosting") and self._width():
            rounds = read_internal(model, "_predictors", _BY_FUNCTION)
            for tree in [tree for trees in rounds for tree in trees][:_MOST_MEMBERS]:
                # A model of this tree alone, whose values are the numbers of its nodes.
                alone, numbered = copy.copy(model), copy.deepcopy(tree)
                numbered.nodes["value"] = np.arange(len(tree.nodes))
                alone._predictors, alone._baseline_prediction = [[numbered]], np.zeros((1, 1))
                ends = read_internal(alone, "_raw_predict", _BY_FUNCTION)(self.X)[:, 0]
                grown = tree.nodes["count"].astype(int) * tree.nodes["is_leaf"]
                yield ends.astype(int), grown, np.empty(0)

    def splits(self, rows: np.ndarray) -> Iterator[tuple[bool, float]]:
        """Test whether a tree's thresholds lie halfway between rows, as they do for training rows.

        For each split on a column with hardly any ties, yield whether its threshold is the midpoint
        of the nearest two `rows` (a mask), and the probability of that for unseen rows.
        """
        if not (self._is("BaseDecisionTree") and self._width()):
            return
        X, tree = as_numbers(self.X, np.float32), self.model.tree_
        if X is None or sparse.issparse(X) or X.shape[1] != tree.n_features or rows.sum() < 2:
            return
        X = np.ascontiguousarray(X[rows])
        paths, gaps = tree.decision_path(X).tocsc(), {}
        for node in np.flatnonzero(tree.children_left >= 0)[:_SPLITS_PER_TREE]:
            if (k := tree.feature[node]) not in gaps:
                gaps[k] = np.diff(np.unique(X[np.isfinite(X[:, k]), k]).astype(float))
            values = X[paths.indices[paths.indptr[node] : paths.indptr[node + 1]], k].astype(float)
            below, above = (values[test(values, tree.threshold[node])] for test in (le, gt))
            if len(gaps[k]) > 0.95 * len(X) and len(below) and len(above):
                low, high = below.max(), above.min()
                yield low / 2 + high / 2 == tree.threshold[node], gaps[k].min() / (high - low)

    def inside(self) -> Iterator[Iterable["Part"]]:
        """Yield the model's components, in groups that may have been fitted on the same rows."""
        model, X, positions = self
        if self._is("Pipeline"):
            for _, step in model.steps[:-1]:
                yield [Part(step, X, positions)]
                try:  # a step that resamples the training rows has no transform
                    X = step.transform(X) if hasattr(step, "transform") else X
                except (AttributeError, TypeError, ValueError):  # an unfitted template
                    return
            yield [Part(model.steps[-1][1], X, positions)]
        elif self._is("ColumnTransformer"):
            from sklearn.utils import _safe_indexing

            for _, step, own in getattr(model, "transformers_", ()):
                with contextlib.suppress(ValueError):  # columns that it drops may be absent
                    yield [Part(step, _safe_indexing(X, own, axis=1), positions)]
        elif self._is("BaseForest", "BaseBagging") and hasattr(model, "estimators_"):
            yield from self._bagged()
        else:
            for value in self._attributes():
                yield [Part(member, X, positions) for member in _members(value)]
            if self._is("_BaseStacking") and hasattr(model, "final_estimator_"):
                yield [Part(model.final_estimator_, model.transform(X), positions)]

    def _bagged(self) -> Iterator[Iterator["Part"]]:
        """Yield a bagged ensemble's members, paired with all rows and then with their own bags.

        The bags (bootstrap samples) are used only if there are as many rows as in training.
        """
        model, X = self.model, as_numbers(self.X)
        X = np.asarray(self.X) if X is None else X
        every = [slice(None)] * _MOST_MEMBERS
        columns, ways = getattr(model, "estimators_features_", every), [every]
        if X.shape[0] == read_internal(model, "_n_samples", _BY_FUNCTION):
            bags = model.estimators_samples_[:_MOST_BAGS]
            ways += [bags, [np.unique(bag) for bag in bags]]
        for bags in ways:
            voters = zip(model.estimators_, bags, columns, strict=False)
            yield (Part(voter, X[bag][:, own], self.positions[bag]) for voter, bag, own in voters)

    def _attributes(self) -> list[Any]:
        model = self.model
        return list(model if isinstance(model, tuple) else getattr(model, "__dict__", {}).values())

    def _width(self) -> int | None:
        """The number of columns that the model requires, or None if that is unknown or free."""
        return None if self._is("ColumnTransformer") else self.get("n_features_in_")

    def _is(self, *kinds: str) -> bool:
        return any(comes_from(self.model, "sklearn", kind) for kind in kinds)


def as_numbers(X: Any, dtype: type = np.float64) -> Any:
    """Convert `X` to a dense or sparse matrix, or return None if it is not a table of numbers."""
    if comes_from(X, "pbjax", "Inputs"):
        return None
    try:
        with np.errstate(over="ignore"):
            rows = sparse.csr_matrix(X, dtype=dtype) if sparse.issparse(X) else np.asarray(X, dtype)
    except (TypeError, ValueError):
        return None
    return rows if rows.ndim == 2 else None


def _members(value: Any) -> list[Any]:
    """The entries of a list or of an array of objects, or else the value itself."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.ravel().tolist()
    return list(value[:_MOST_MEMBERS]) if type(value) in (list, tuple) else [value]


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
    """A leakage check that raises if models were fitted on given rows, and marks stored rows."""

    def __init__(self, y: np.ndarray, rows: Rows, remedy: str) -> None:
        self._y, self._remedy = y, remedy
        self._splits: set[tuple[bool, float]] = set()  # trees that share a split count it once
        self.is_stored = np.zeros(len(y), bool)
        self.is_original = ~self.is_stored if rows.is_original is None else rows.is_original

    def of(self, parts: Iterable[Part], outer: tuple[int, ...] = ()) -> list[_Tree | None]:
        """Raise if these model components, singly or together, seem trained on the given rows.

        Return a `_Tree` for each decision tree in them, or None where leaf counts rule that out.
        """
        trees: list[_Tree | None] = []
        model = None
        for part in filter(None, map(Part.read, parts)):
            if id(part.model) in outer:  # it refers to itself
                continue
            own, model = [_tree(part.positions, *leaves) for leaves in part.leaves()], part.model
            self._arrays(part)
            self._midpoints(part)
            self._medians(part)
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

    def _medians(self, part: Part) -> None:
        """Raise if one of our estimators centres every continuous column on a given row's value."""
        if not (comes_from(part.model, "pbjax", "TableEstimator") and part.model._encoder()):
            return
        chances = set()  # columns that are equal count once
        for values, centre in zip(part.X.numbers.T, part.model._encoder().centre, strict=True):
            if len(gaps := np.diff(np.unique(values[np.isfinite(values)]))) > 0.95 * len(values):
                chances.add(gaps.min() / np.median(gaps) if centre in values else math.inf)
        is_evident = math.inf not in chances and math.prod(chances) < _UNLIKELY
        self._refuse_if(is_evident, part.model, "is centred on their medians")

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
        """Raise if the model's array `kept` stores the rows `X`. If only a few, mark as copies."""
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
    """Return a `_Tree` of how given rows fill a tree's leaves, or None if it rules out a leak.

    It does so if some leaves get more rows than in training (`grown`), and others fewer.
    """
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
    """The chance that unseen rows would put a tree's first threshold midway between two of them.

    `heights` are the tested rows' signed distances from it. The result is 1 unless the threshold
    lies exactly halfway between two rows that have no ties.
    """
    values, counts = np.unique(heights[np.isfinite(heights)], return_counts=True)
    near = np.argsort(abs(values))[:2]
    if len(near) < 2 or values[near].sum() or counts[near].max() > 1:
        return 1
    return float(np.diff(values).min() / np.ptp(values[near]))


def _are_leaves_full(trees: list[_Tree]) -> bool:
    """Whether the tested rows nearly match many leaves' training counts, a sign of a data leak.

    In each of `trees`, the leaves get only too few rows, or only too many. Unseen rows would cross
    a count about as often as they come within a standard deviation of it, though less often if
    their total differs from the tree's. Leaves of several trees with the same first row count once.
    """
    firsts, ratios = set(), []
    for tree in trees:
        leaves, first = np.unique(tree.ends, return_index=True)
        is_near = tree.surplus[leaves] ** 2 < tree.grown[leaves]
        firsts.update(tree.positions[first[is_near]].tolist())
        ratios.append(len(tree.ends) / tree.grown.sum())
    return len(firsts) >= _LEAST_FULL_LEAVES * max(*ratios, 1 / min(ratios) ** 2)


def _are_means(kept: np.ndarray, X: np.ndarray, labels: np.ndarray) -> bool:
    """Whether `kept` matches the means or sums of `X`, overall or by class, beyond chance."""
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
    """Whether it is too unlikely to be chance that each column sum of `terms` hit an exact target.

    The sums are integers over independent rows, taken as normal with the variance that the other
    columns leave unexplained. Their probability is multiplied by `chance`, that of other evidence.
    """
    spreads = np.diag(linalg.qr(terms - terms.mean(axis=0), mode="raw", pivoting=True)[1])
    return chance * np.prod(1 / np.maximum(1, math.sqrt(2 * math.pi) * abs(spreads))) < _UNLIKELY


def _indicators(cells: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """One-hot encode the rows' categories `cells`, keeping only the largest few by `sizes`."""
    return 1.0 * (cells[:, None] == np.argsort(-sizes)[: min(_MOST_SUMS, np.count_nonzero(sizes))])


def _dense(array: Any, columns: Any) -> np.ndarray:
    if sparse.issparse(array):
        return sparse.csr_matrix(array)[:, columns].toarray()
    return np.atleast_2d(np.asarray(array, float))[:, columns]
