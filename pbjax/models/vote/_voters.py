"""Voters of every kind, their votes on labelled rows, and `Vote`, which predicts and is saved."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import validate_data

from pbjax._numerics.checks import array_without_mask
from pbjax._numerics.reduction import blocks
from pbjax._rows import Rows, column, column_names, in_order, unpacked
from pbjax._rows.fitted import as_new_to
from pbjax.certificates import Certificate, require_labels
from pbjax.models._fitting import Fingerprints
from pbjax.models.vote._ensemble_members import KINDS, Members, is_tree_on_numbers
from pbjax.problems import WithCertificate
from pbjax.storage import Labels, RawArray, Stored, TableModel, Variants, require_match

HELD_OUT = (
    "No voter was trained, tuned or put on the list with these rows, but for the choices charged, "
    "and they were split off without looking at the data."
)
OUT_OF_BAG = (
    "Each voter depends on its own bag alone. The ensemble's settings, its seed and any "
    "preprocessing were fixed without these rows, but for the choices charged. The bags go by "
    "position, so the rows are in a random order, or the seed was drawn at random."
)
_ROWS_PER_BLOCK = 1 << 16


class ListedVoters:
    """Voters that were given as a list of fitted classifiers or functions."""

    def __init__(self, voters: Sequence[Any]) -> None:
        # An estimator is copied, so that fitting it again does not change the certified vote.
        self._predictors = [
            copy.deepcopy(predict)
            if isinstance(getattr(predict, "__self__", None), BaseEstimator)
            else predict
            for predict in (getattr(voter, "predict", voter) for voter in voters)
        ]
        if not voters or not all(map(callable, self._predictors)):
            raise TypeError("model must list at least one voter, each with predict or a function")

    def __len__(self) -> int:
        return len(self._predictors)

    def votes(self, X: Any) -> Iterator[np.ndarray]:
        """Yield each voter's labels for the rows of `X`."""
        for predict in self._predictors:
            names = _fitted_names(getattr(predict, "__self__", None))
            yield column("a prediction", predict(in_order(X, names)), _length(X))

    def plain_trees(self) -> list[tuple[Any, np.ndarray, None]]:
        """List (tree, class labels, None) per voter, or [] unless all are compatible trees."""
        owners: list[Any] = [getattr(predict, "__self__", None) for predict in self._predictors]
        trees = [
            tree
            for tree, predict in zip(owners, self._predictors, strict=True)
            if is_tree_on_numbers(tree) and predict == tree.predict
        ]
        layouts = {(t.n_features_in_, _fitted_names(t), t.classes_.dtype.kind) for t in trees}
        are_alike = len(trees) == len(self) and len(layouts) == 1
        return [(tree, tree.classes_, None) for tree in trees if are_alike]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class VoteColumns(BaseEstimator):
    """Voters that are given by their predictions, as the columns of X.

    Attributes:
        n_features_in_: The number of voters, under the name that `validate_data` reads.
        is_text: Whether the labels are text.
    """

    n_features_in_: int = dataclasses.field(metadata={"stored": "width"})
    feature_names_in_: tuple[str, ...] | None = dataclasses.field(metadata={"stored": "names"})
    is_text: bool

    @classmethod
    def of(cls, X: Any) -> Self:
        matrix = _matrix(X)
        return cls(matrix.shape[1], column_names(X), isinstance(matrix[0, 0], str))

    def __len__(self) -> int:
        return self.n_features_in_

    def votes(self, X: Any) -> Iterator[np.ndarray]:
        """Yield the columns of `X`, each checked as one voter's labels."""
        matrix = _matrix(X := in_order(X, self.feature_names_in_))
        validate_data(self, X, reset=False, skip_check_array=True)
        for k, labels in enumerate(matrix.T):
            labels = column(f"the vote of voter {k}", labels)
            kinds = set(map(type, labels if labels.dtype == object else labels[:1]))
            if any(issubclass(kind, str) != self.is_text for kind in kinds):
                wanted = "text" if self.is_text else "numbers"
                raise ValueError(f"the votes in column {k} must be {wanted}")
            yield np.array(labels.tolist()) if labels.dtype == object else labels


def _matrix(X: Any) -> np.ndarray:
    matrix = np.array(X, object) if isinstance(X, list | tuple) else array_without_mask("X", X)
    if matrix.ndim != 2 or not matrix.size:
        raise ValueError(f"X must hold the votes as rows × voters, got shape {matrix.shape}")
    return matrix


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class StoredTrees(BaseEstimator):
    """Decision trees, with the nodes of all of them in one list. They vote as scikit-learn's do.

    Attributes:
        roots: Each tree's first node.
        children: For each node, its left and its right child. Both come after it. A leaf has −1.
        columns: The column that a node tests.
        thresholds: A row goes left if that value, as float32, is at most this.
        missing_left: Whether it goes left if the value is missing.
        answers: A leaf's label, as a position in `classes`.
        n_features_in_: The number of columns, under the name that `validate_data` reads.
    """

    roots: np.ndarray
    children: np.ndarray
    columns: np.ndarray
    thresholds: RawArray  # infinite where a node only parts the missing values from the others
    missing_left: np.ndarray
    answers: np.ndarray
    classes: Labels
    n_features_in_: int = dataclasses.field(metadata={"stored": "width"})
    feature_names_in_: tuple[str, ...] | None = dataclasses.field(metadata={"stored": "names"})

    @classmethod
    def of(cls, voters: Members | ListedVoters) -> Self:
        """Copy the nodes of an ensemble of scikit-learn decision trees into flat arrays."""
        trees, labels, subsets = zip(*voters.plain_trees(), strict=True)
        nodes, reader = [tree.tree_ for tree in trees], getattr(voters, "model", trees[0])
        sizes = [each.node_count for each in nodes]
        roots = np.cumsum([0, *sizes[:-1]])
        children = np.concatenate([np.c_[t.children_left, t.children_right] for t in nodes])
        votes, columns = [], []
        for each, own, subset in zip(nodes, labels, subsets, strict=True):
            votes.append(own[each.value[:, 0].argmax(axis=1)])
            columns.append(each.feature.clip(0) if subset is None else subset[each.feature.clip(0)])
        classes, answers = np.unique(np.concatenate(votes), return_inverse=True)
        return cls(
            roots=roots,
            children=np.where(children < 0, -1, children + np.repeat(roots, sizes)[:, None]),
            columns=np.concatenate(columns),
            thresholds=np.concatenate([each.threshold for each in nodes]),
            missing_left=np.concatenate([each.missing_go_to_left for each in nodes]).astype(bool),
            answers=answers,
            classes=classes,
            n_features_in_=reader.n_features_in_,
            feature_names_in_=_fitted_names(reader),
        )

    def __len__(self) -> int:
        return len(self.roots)

    def votes(self, X: Any) -> Iterator[np.ndarray]:
        """Yield each tree's labels for the rows of `X`."""
        options = {"accept_sparse": "csr", "dtype": np.float32, "ensure_all_finite": "allow-nan"}
        X = validate_data(self, in_order(X, self.feature_names_in_), reset=False, **options)
        for root in self.roots:
            places, rows = np.full(X.shape[0], root), np.arange(X.shape[0])
            while len(rows := rows[self.children[places[rows], 0] >= 0]):
                nodes = places[rows]
                values = np.asarray(X[rows, self.columns[nodes]], np.float64).ravel()
                is_below = values <= self.thresholds[nodes]
                goes_left = np.where(np.isnan(values), self.missing_left[nodes], is_below)
                places[rows] = self.children[nodes, 1 - goes_left]
            yield self.classes[self.answers[places]]

    def _check_loaded(self) -> None:
        """Raise unless every walk from a root stays within the arrays, and ends."""
        size, names = len(self.children), self.feature_names_in_
        by_node = self.columns, self.thresholds, self.missing_left, self.answers
        require_match(all(array.shape == (size,) for array in by_node), "arrays of nodes")
        indices = self.roots, self.columns, self.answers
        are_whole = all(x.dtype.kind == "i" for x in (self.children, *indices))
        if not are_whole or any(x.min() < 0 for x in indices):
            raise ValueError("its nodes are not numbered by whole numbers")
        is_later = (self.children > np.arange(size)[:, None]) & (self.children < size)
        is_sound = is_later.all(axis=1) | (self.children == -1).all(axis=1)
        if self.children.shape != (size, 2) or not is_sound.all() or np.any(self.roots >= size):
            raise ValueError("its nodes do not form trees")
        if self.columns.max() >= self.n_features_in_ or self.answers.max() >= len(self.classes):
            raise ValueError("a node has an unknown column or class")
        require_match(names is None or len(names) == self.n_features_in_, "columns and names")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Vote(WithCertificate, Stored, format="pbjax vote"):
    """A weighted majority vote, in which each voter names one class.

    `save(path)` stores voters that are decision trees. Others are code: call `save(path, X=X)` with
    enough rows to tell them apart, and `load(path, model=model, X=X)` to give them again.

    Attributes:
        weights: Each voter's weight, in the voters' order. They total 1.
        certificate: The guarantee about `predict`.
        untrained_bound: The bound that equal weights would have had.
        columns: The names of the columns, by which `predict` matches them, or None.
    """

    weights: np.ndarray
    certificate: Certificate
    untrained_bound: float
    _voters: Annotated[Any, Variants(trees=StoredTrees, fingerprints=Fingerprints)]
    columns: tuple[str, ...] | None = dataclasses.field(default=None, kw_only=True)

    def _remarks(self) -> Iterator[str]:
        if OUT_OF_BAG in self.certificate.assumptions:
            yield (
                "n counts only rows outside the bags of the voters. A smaller max_samples raises "
                "it, and certify_holdout on rows that the ensemble never saw is far tighter."
            )

    def predict(self, X: Any) -> np.ndarray:
        """Predict by weighted majority vote. A forest's own `predict` averages probabilities."""
        X = in_order(X, self.columns)
        parts = [*blocks(_length(X), _ROWS_PER_BLOCK)]
        if len(parts) > 1:
            return np.concatenate([self.predict(_safe_indexing(X, rows)) for rows in parts])
        tallies: dict[Any, np.ndarray] = {}
        for weight, labels in zip(self.weights, self._voters.votes(X), strict=True):
            named, codes = np.unique(labels, return_inverse=True)
            for code, label in enumerate(named.tolist()):
                tallies.setdefault(label, np.zeros(len(labels)))[codes == code] += weight
        order = np.argsort(labels := np.array([*tallies]))  # or a tie would turn on the other rows
        return self._winners(labels[order], np.array([*tallies.values()])[order])

    def _winners(self, labels: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """Pick each row's label, given classes × rows of the weight that each label received."""
        return labels[shares.argmax(axis=0)]

    def _detach(self, *, X: Any = None) -> Self:
        if not isinstance(voters := self._voters, Members | ListedVoters):
            return self
        X = in_order(X, self.columns)
        if voters.plain_trees():
            return dataclasses.replace(self, _voters=StoredTrees.of(voters))
        if X is None:
            raise ValueError(
                "only voters that are decision trees on numbers can be stored. For others, pass "
                "some rows as X=: the file then holds a fingerprint of each voter's votes on them, "
                "and load takes the voters and those rows again, as model= and X="
            )
        if (stored := Fingerprints.of(voters.votes(X))) != Fingerprints.of(voters.votes(X)):
            raise ValueError("a voter's votes on X change from call to call: it has no fingerprint")
        return dataclasses.replace(self, _voters=stored)

    def _attach(self, *, model: Any = None, X: Any = None) -> Self:
        if not isinstance(stored := self._voters, Fingerprints):
            if model is not None or X is not None:
                raise ValueError("it holds all that it needs, so load takes neither model nor X")
            return self
        if model is None or X is None:
            raise ValueError(
                "it does not hold its voters: in Python, pass load the model= that was certified, "
                "and the rows X= that were given to save"
            )
        voters, X = voters_of(model), in_order(X, self.columns)
        if len(voters) != len(stored.digests):
            raise ValueError(f"it has {len(stored.digests)} voters, and model has {len(voters)}")
        is_same = np.equal(Fingerprints.of(voters.votes(X)).digests, stored.digests)
        if not is_same.all():
            raise ValueError(
                f"voter {is_same.argmin()} does not vote on X as the saved one did: pass the same "
                "voters in the same order, and the rows that were given to save"
            )
        return dataclasses.replace(self, _voters=voters)

    def _check_loaded(self) -> None:
        voters = getattr(self._voters, "digests", self._voters)
        require_match(self.weights.shape == (len(voters),), "weights and voters")

    def _table_model(self) -> TableModel:
        voters = self._voters
        is_text = np.full(len(voters), voters.is_text) if hasattr(voters, "is_text") else None
        names = voters.feature_names_in_ or self.columns
        return TableModel(self, voters.n_features_in_, names, is_text)


def voters_of(model: Any) -> Members | ListedVoters:
    """The voters of an ensemble or of a list. Raises for any other model."""
    if not isinstance(model, (list, tuple, *KINDS)):
        raise TypeError(
            "model must be a random forest, extra-trees or bagging classifier, or a list of voters "
            f"with rows that they never saw; got {type(model).__name__}. A pipeline, a search or "
            "boosting lets every voter depend on all rows: certify it with pbjax.certify_holdout"
        )
    return ListedVoters(model) if isinstance(model, list | tuple) else Members(model)


def labelled_rows(
    model: Any, X: Any, y: Any, groups: Any
) -> tuple[Any, np.ndarray, Rows, tuple[str, ...] | None]:
    """Check a public call's data, and return its inputs, labels, `Rows` and column names."""
    X, y, rows = unpacked(X, y, groups)
    is_precomputed = isinstance(model, str)
    if not len(y := column("y", y, _length(_matrix(X) if is_precomputed else X))):
        raise ValueError("y is empty: the bound needs at least one row")
    X = in_order(X, columns := _fitted_names(model) or column_names(X))
    # Rows that get the same precomputed votes need not be copies of each other.
    compared = np.arange(len(y)) if is_precomputed else X
    return X, y, rows or Rows.labelled(compared, y, groups=groups), columns


def held_out_votes(
    model: Any, voters: Any, X: Any, y: np.ndarray, rows: Rows
) -> tuple[Rows, list[Any]]:
    """Collect the votes on rows that should be new to `model`, and raise if they are not.

    Returns:
        The rows as `(votes, y)`, with the classes numbered from 0, and the labels that were voted.
    """
    numbers: dict[Any, int] = {}

    def numbered(labels: np.ndarray) -> np.ndarray:
        require_labels(labels, y)
        named, places = np.unique(labels, return_inverse=True)
        codes = [numbers.setdefault(label, len(numbers)) for label in named.tolist()]
        return np.array(codes, np.int32)[places]

    votes, named = np.column_stack([*map(numbered, voters.votes(X))]), [*numbers]
    if not isinstance(model, str):
        rows = as_new_to(model if isinstance(model, list | tuple) else [model], X, y, rows)
    return rows.with_data((votes, numbered(y)), checked=False), named


def _length(X: Any) -> int:
    return X.shape[0] if hasattr(X, "shape") else len(X)


def _fitted_names(model: Any) -> tuple[str, ...] | None:
    names = getattr(model, "feature_names_in_", None)
    return None if names is None else tuple(names) or None
