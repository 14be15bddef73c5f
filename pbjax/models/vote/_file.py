"""The files of votes. Decision trees are stored as arrays, and other voters by a fingerprint."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from pbjax._numerics.checks import NON_NEGATIVE, UNIT, Domain, one_of
from pbjax._rows import in_order
from pbjax.certificates import Certificate
from pbjax.models import _model_file as file
from pbjax.models.vote._dirichlet import DirichletVote, VoteColumns, require_among
from pbjax.models.vote._ensemble import Vote, voters_of
from pbjax.models.vote._ensemble_members import PlainTree
from pbjax.posteriors import Dirichlet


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
    thresholds: np.ndarray
    missing_left: np.ndarray
    answers: np.ndarray
    classes: np.ndarray
    n_features_in_: int
    feature_names_in_: tuple[str, ...] | None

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

    def check(self) -> None:
        """Raise unless every walk from a root stays within the arrays, and ends."""
        size, names = len(self.children), self.feature_names_in_
        is_later = (self.children > np.arange(size)[:, None]) & (self.children < size)
        is_sound = is_later.all(axis=1) | (self.children == -1).all(axis=1)
        if self.children.shape[1] != 2 or not is_sound.all() or np.any(self.roots >= size):
            raise ValueError("its nodes do not form trees")
        if self.columns.max() >= self.n_features_in_ or self.answers.max() >= len(self.classes):
            raise ValueError("a node has an unknown column or class")
        if names is not None and len(names) != self.n_features_in_:
            raise ValueError("its columns and their names do not match")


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


def _detach(vote: Any, X: Any) -> Vote:
    voters = vote._voters
    if isinstance(voters, StoredTrees | VoteColumns):
        return vote
    X = in_order(X, vote.columns)
    if trees := voters.plain_trees():
        stored: Any = StoredTrees.of(trees)
    elif X is None:
        raise ValueError(
            "only voters that are decision trees on numbers can be stored. For others, pass some "
            "rows as X=: the file then holds a fingerprint of each voter's votes on them, and load "
            "takes the voters and those rows again, as model= and X="
        )
    elif (stored := Fingerprints.of(voters, X)) != Fingerprints.of(voters, X):
        raise ValueError("a voter's votes on X change from call to call, so it has no fingerprint")
    return dataclasses.replace(vote, _voters=stored)


def _attach(vote: Any, model: Any, X: Any) -> Vote:
    stored = vote._voters
    if isinstance(stored, StoredTrees | VoteColumns):
        if model is not None or X is not None:
            raise ValueError("it holds all that it needs, so load takes neither model nor X")
        return vote
    if model is None or X is None:
        raise ValueError(
            "it does not hold its voters: in Python, pass load the model= that was certified, and "
            "the rows X= that were given to save"
        )
    voters, X = voters_of(model), in_order(X, vote.columns)
    if len(voters) != len(stored):
        raise ValueError(f"it has {len(stored)} voters, and model has {len(voters)}")
    is_same = np.equal(Fingerprints.of(voters, X).digests, stored.digests)
    if not is_same.all():
        raise ValueError(
            f"voter {is_same.argmin()} does not vote on X as the saved one did: pass the same "
            "voters in the same order, and the rows that were given to save"
        )
    return dataclasses.replace(vote, _voters=voters)


def _check(vote: Any) -> None:
    file.require_distributions("weights", vote.weights)
    if len(vote.weights) != len(vote._voters):
        raise ValueError("its weights and voters do not match")


def _for_tables(vote: Any) -> file.TableModel:
    voters = vote._voters
    is_text = np.full(len(voters), voters.is_text) if isinstance(voters, VoteColumns) else None
    names = voters.feature_names_in_ or vote.columns
    return file.TableModel(vote, voters.n_features_in_, names, is_text)


def _check_columns(voters: VoteColumns) -> None:
    if voters.feature_names_in_ is not None and len(voters.feature_names_in_) != len(voters):
        raise ValueError("its columns and their names do not match")


def require_certified(posterior: Dirichlet, certificate: Certificate) -> None:
    """Raise unless the certificate is of a Dirichlet vote, with this total concentration if any."""
    one_of("the certificate's predictor", certificate.predictor, ("gibbs", "vote"))
    total = np.exp(posterior.log_concentration).sum()
    if not math.isclose(certificate.statistics.get("concentration", total), total, rel_tol=1e-6):
        raise ValueError("its concentrations and its certificate do not match")


def _check_dirichlet(vote: DirichletVote) -> None:
    _check(vote)
    require_certified(vote.posterior, vote.certificate)
    certified = vote.certificate.parameters.get("classes", 2)
    if certified != 2 and (vote._classes is None or certified != len(vote._classes)):
        raise ValueError("its classes and its certificate do not match")
    if isinstance(vote._voters, StoredTrees):
        require_among(vote._voters.classes.tolist(), vote._classes)


_TREES = file.record(
    StoredTrees,
    {
        "roots": file.array("trees", of=int, domain=NON_NEGATIVE),
        "children": file.array("nodes", "sides", of=int),
        "columns": file.array("nodes", of=int, domain=NON_NEGATIVE),
        # A node that only parts the missing values from the others has an infinite one.
        "thresholds": file.array("nodes", domain=Domain("a number", lambda x: ~np.isnan(x))),
        "missing_left": file.array("nodes", of=bool),
        "answers": file.array("nodes", of=int, domain=NON_NEGATIVE),
        "classes": file.labels(),
        "width": file.COUNT,
        "names": file.optional(file.sequence(file.TEXT)),
    },
    attributes={"width": "n_features_in_", "names": "feature_names_in_"},
    check=StoredTrees.check,
)
FINGERPRINTS = file.record(Fingerprints, {"digests": file.sequence(file.TEXT)})
_VOTERS = {"trees": (StoredTrees, _TREES), "fingerprints": (Fingerprints, FINGERPRINTS)}
_VOTE = file.record(
    Vote,
    {
        "certificate": file.CERTIFICATE,
        "untrained_bound": file.BOUND,
        "weights": file.array("voters", domain=UNIT),
        "voters": file.either(_VOTERS),
        "columns": file.COLUMNS,
    },
    attributes={"voters": "_voters"},
    check=_check,
)
file.store_as(Vote, "pbjax vote", _VOTE, for_tables=_for_tables, detach=_detach, attach=_attach)

_LOGARITHM = Domain("finite and below 300", lambda x: (x > -np.inf) & (x < 300))
DIRICHLET = file.record(Dirichlet, {"log_concentration": file.array("voters", domain=_LOGARITHM)})
_COLUMNS = file.record(
    VoteColumns,
    {
        "width": file.COUNT,
        "names": file.optional(file.sequence(file.TEXT)),
        "is_text": file.exactly(bool),
    },
    attributes={"width": "n_features_in_", "names": "feature_names_in_"},
    check=_check_columns,
)
_DIRICHLET_VOTE = file.record(
    DirichletVote._of,
    {
        "certificate": file.CERTIFICATE,
        "untrained_bound": file.BOUND,
        "posterior": DIRICHLET,
        "classes": file.optional(file.labels()),
        "voters": file.either(_VOTERS | {"precomputed": (VoteColumns, _COLUMNS)}),
        "columns": file.COLUMNS,
    },
    attributes={"classes": "_classes", "voters": "_voters"},
    check=_check_dirichlet,
)
file.store_as(
    DirichletVote,
    "pbjax dirichlet vote",
    _DIRICHLET_VOTE,
    for_tables=_for_tables,
    detach=_detach,
    attach=_attach,
)
