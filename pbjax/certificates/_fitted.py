"""Looking inside fitted models of scikit-learn and pbjax, for signs of their training rows."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from importlib import metadata
from operator import gt, le
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pbjax._numerics.trees import comes_from
from pbjax._rows import in_order

_HOLD_OUT = "certify it on new rows with pbjax.certify_holdout"
_BY_FUNCTION = "pass lambda X: model.predict(X) in its place, which is not checked"
_MOST_MEMBERS, _MOST_BAGS, _MOST_SPLITS = 100, 10, 200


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
        for node in np.flatnonzero(tree.children_left >= 0)[:_MOST_SPLITS]:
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
        """Yield an ensemble's voters with all rows, and with their bags if the row counts match."""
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
