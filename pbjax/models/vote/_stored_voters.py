"""Voters in a file: decision trees as arrays, and any others by a fingerprint."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from pbjax._rows import in_order
from pbjax.models.vote._ensemble_members import PlainTree
from pbjax.storage import (
    Labels,
    RawArray,
    require_match,
)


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
        n_features_in_: The number of columns. It and their names are what `validate_data` reads.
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
    def of(cls, trees: Sequence[PlainTree]) -> Self:
        nodes = [tree.nodes for tree in trees]
        sizes = [each.node_count for each in nodes]
        roots = np.cumsum([0, *sizes[:-1]])
        children = np.concatenate([np.c_[t.children_left, t.children_right] for t in nodes])
        votes = [tree.labels[tree.nodes.value[:, 0].argmax(axis=1)] for tree in trees]
        classes, answers = np.unique(np.concatenate(votes), return_inverse=True)
        return cls(
            roots=roots,
            children=np.where(children < 0, -1, children + np.repeat(roots, sizes)[:, None]),
            columns=np.concatenate([t.columns[np.maximum(t.nodes.feature, 0)] for t in trees]),
            thresholds=np.concatenate([each.threshold for each in nodes]),
            missing_left=np.concatenate([each.missing_go_to_left for each in nodes]).astype(bool),
            answers=answers,
            classes=classes,
            n_features_in_=trees[0].width,
            feature_names_in_=trees[0].names,
        )

    def __len__(self) -> int:
        return len(self.roots)

    def votes(self, X: Any) -> Iterator[np.ndarray]:
        """Each tree's label for every row."""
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
        if self.children.dtype.kind != "i" or any(
            x.dtype.kind != "i" or x.min() < 0 for x in indices
        ):
            raise ValueError("its nodes are not numbered by whole numbers")
        is_later = (self.children > np.arange(size)[:, None]) & (self.children < size)
        is_sound = is_later.all(axis=1) | (self.children == -1).all(axis=1)
        if self.children.shape != (size, 2) or not is_sound.all() or np.any(self.roots >= size):
            raise ValueError("its nodes do not form trees")
        if self.columns.max() >= self.n_features_in_ or self.answers.max() >= len(self.classes):
            raise ValueError("a node has an unknown column or class")
        require_match(names is None or len(names) == self.n_features_in_, "columns and names")


@dataclasses.dataclass(frozen=True)
class Fingerprints:
    """Stands for voters that cannot be stored: a digest of each one's votes on some rows."""

    digests: tuple[str, ...]

    @classmethod
    def of(cls, voters: Any, X: Any) -> Self:
        texts = (json.dumps(votes.tolist(), default=str) for votes in voters.votes(X))
        return cls(tuple(hashlib.sha256(text.encode()).hexdigest() for text in texts))

    def __len__(self) -> int:
        return len(self.digests)
