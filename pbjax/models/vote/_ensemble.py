"""Weights for a fitted ensemble that minimise a bound on the error of its vote."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from sklearn.base import BaseEstimator
from sklearn.utils import _safe_indexing

from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import blocks
from pbjax._rows import Counted, Rows, column, column_names, in_order, unpacked
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._baseline import beside_constant
from pbjax.certificates._calling import name_among
from pbjax.certificates._claim import PRODUCTS, Claim, Evidence, error_rate
from pbjax.certificates._holdout import require_labels
from pbjax.certificates._leaks import as_new_to
from pbjax.certificates._theorems import THEOREMS, Bound
from pbjax.models.vote._ensemble_members import KINDS, Members, PlainTree, is_tree_on_numbers
from pbjax.models.vote._moments import BOUNDS, Moments
from pbjax.models.vote._stored_voters import Fingerprints, StoredTrees
from pbjax.optimize import minimize
from pbjax.posteriors import Categorical
from pbjax.problems import WithCertificate
from pbjax.storage import (
    Stored,
    TableModel,
    Variants,
    require_match,
)

_ROWS_PER_BLOCK = 1 << 16
_OUT_OF_BAG = (
    "Each voter depends on its own bag alone. The ensemble's settings, its seed and any "
    "preprocessing were fixed without these rows, but for the choices charged. The bags go by "
    "position, so the rows are in a random order, or the seed was drawn at random."
)
_NONE_OUTSIDE = (
    "some voters have no row outside their bags: fit with bootstrap=True or a smaller "
    "max_samples, or pass rows that they never saw, with held_out=True"
)
_NO_COPIES_OUTSIDE = (
    "rows repeat as if they were copied, and some voters have no row whose copies are all outside "
    'their bags: fit on one copy of each, or pass groups="independent" if there are no copies'
)
HELD_OUT = (
    "No voter was trained, tuned or put on the list with these rows, but for the choices charged, "
    "and they were split off without looking at the data."
)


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
        for predict in self._predictors:
            names = getattr(getattr(predict, "__self__", None), "feature_names_in_", None)
            yield column("a prediction", predict(in_order(X, names)), rows_of(X))

    def plain_trees(self) -> list[PlainTree]:
        """The voters, if all are decision trees with the same columns and type of label."""
        owners = [getattr(predict, "__self__", None) for predict in self._predictors]
        trees = [
            PlainTree.of(tree, tree, tree.classes_)
            for tree, predict in zip(owners, self._predictors, strict=True)
            if tree is not None and is_tree_on_numbers(tree) and predict == tree.predict
        ]
        layouts = {(tree.width, tree.names, tree.labels.dtype.kind) for tree in trees}
        return trees if len(trees) == len(self) and len(layouts) == 1 else []


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Vote(WithCertificate, Stored, format="pbjax vote"):
    """A weighted majority vote, in which each voter names one class.

    `save(path)` stores voters that are decision trees. Others are code: call `save(path, X=X)` with
    enough rows to tell them apart, and `load(path, model=model, X=X)` to give them again.

    Attributes:
        weights: Those of the voters, in their order. They total 1.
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
        if _OUT_OF_BAG in self.certificate.assumptions:
            yield (
                "n counts only rows outside the bags of the voters. A smaller max_samples raises "
                "it, and certify_holdout on rows that the ensemble never saw is far tighter."
            )

    def predict(self, X: Any) -> np.ndarray:
        """The class with the most weight. A forest's own `predict` averages probabilities."""
        X = in_order(X, self.columns)
        if rows_of(X) <= _ROWS_PER_BLOCK:
            return self._winners(X)
        parts = blocks(rows_of(X), _ROWS_PER_BLOCK)
        return np.concatenate([self._winners(_safe_indexing(X, rows)) for rows in parts])

    def _winners(self, X: Any) -> np.ndarray:
        labels, totals = self._tallies(X, self.weights)
        return labels[totals.argmax(axis=0)]

    def _tallies(self, X: Any, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The classes that are named, and classes × rows of the weight that each gets."""
        tallies: dict[Any, np.ndarray] = {}
        for weight, labels in zip(weights, self._voters.votes(X), strict=True):
            named, codes = np.unique(labels, return_inverse=True)
            for code, label in enumerate(named.tolist()):
                tallies.setdefault(label, np.zeros(len(labels)))[codes == code] += weight
        return np.array([*tallies]), np.array([*tallies.values()])

    def _detach(self, *, X: Any = None) -> Self:
        if not isinstance(voters := self._voters, Members | ListedVoters):
            return self
        X = in_order(X, self.columns)
        if trees := voters.plain_trees():
            return dataclasses.replace(self, _voters=StoredTrees.of(trees))
        if X is None:
            raise ValueError(
                "only voters that are decision trees on numbers can be stored. For others, pass "
                "some rows as X=: the file then holds a fingerprint of each voter's votes on them, "
                "and load takes the voters and those rows again, as model= and X="
            )
        if (stored := Fingerprints.of(voters, X)) != Fingerprints.of(voters, X):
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
        if len(voters) != len(stored):
            raise ValueError(f"it has {len(stored)} voters, and model has {len(voters)}")
        is_same = np.equal(Fingerprints.of(voters, X).digests, stored.digests)
        if not is_same.all():
            raise ValueError(
                f"voter {is_same.argmin()} does not vote on X as the saved one did: pass the same "
                "voters in the same order, and the rows that were given to save"
            )
        return dataclasses.replace(self, _voters=voters)

    def _check_loaded(self) -> None:
        require_match(self.weights.shape == (len(self._voters),), "weights and voters")

    def _table_model(self) -> TableModel:
        voters = self._voters
        is_text = np.full(len(voters), voters.is_text) if hasattr(voters, "is_text") else None
        names = voters.feature_names_in_ or self.columns
        return TableModel(self, voters.n_features_in_, names, is_text)


def certify_ensemble(
    model: Any,
    X: Any,
    y: Any,
    *,
    delta: float = 0.05,
    bound: str | Bound = "tandem",
    held_out: bool = False,
    groups: Any = None,
    choices: Mapping[str, int] | None = None,
) -> Vote:
    """Weight the voters of an ensemble by minimising a bound on the error of their vote.

    Args:
        model: A fitted `RandomForestClassifier`, `ExtraTreesClassifier` or `BaggingClassifier`. Or
            a list of any fitted classifiers or functions, which implies `held_out`.
        X: The ensemble's training rows in their order, or with `held_out` rows that it never saw.
        y: Their labels, of two classes or many. It is None if `X` is a `Rows` of both.
        delta: The probability of failure.
        bound: `tandem`, `chebyshev_cantelli`, `first_order`, or for two classes `c_bound`, from
            `pbjax.bounds` or by name.
        held_out: Whether the rows are new to all voters. If not, each is measured out of its bag.
        groups: For each row, the subject that it belongs to. Each group then counts once. It needs
            `held_out`, and groups that no voter saw a row of. "independent" vouches instead that
            rows are equal only by chance, and needs neither.
        choices: Whatever was picked with these rows, such as `{"max_depth": 5, "bound": 2}`.

    Example:
        >>> from sklearn.datasets import load_breast_cancer
        >>> from sklearn.ensemble import RandomForestClassifier
        >>> X, y = load_breast_cancer(return_X_y=True)
        >>> forest = RandomForestClassifier(20, max_samples=0.3, random_state=0).fit(X, y)
        >>> certify_ensemble(forest, X, y).certificate.bound < 0.4
        True
    """
    bound = name_among(bound, BOUNDS)
    ledger = Ledger.of(delta, choices=choices)
    voters = voters_of(model)
    X, y, given = unpacked(X, y, groups)
    y, columns = column("y", y, rows_of(X)), columns_of(model, X)
    X = in_order(X, columns)
    rows = given or Rows.labelled(X, y, groups=groups)
    if isinstance(voters, Members) and not held_out:
        if rows.groups is not None:
            raise ValueError(
                "the bags were drawn row by row, so they part the rows of a group: pass groups "
                "that the ensemble never saw, with held_out=True"
            )
        (votes, unseen), classes, origin = voters.out_of_bag(X, y), len(voters.classes), _OUT_OF_BAG
        mistakes = votes != np.searchsorted(voters.classes, y)[:, None]
    else:
        (mistakes, votes, classes), unseen, origin = _on_new_rows(voters, X, y), None, HELD_OUT
        rows = as_new_to(model if isinstance(model, list | tuple) else [model], X, y, rows)
    theorem = THEOREMS[bound]
    if "disagreement" in theorem.statistics and classes > 2:
        raise ValueError(f"{bound} is for two classes, and there are {classes}")

    def measured(counted: Counted) -> tuple[Claim, Moments]:
        own = counted.rows
        moments = Moments.of(
            mistakes[own],
            unseen=None if unseen is None else _outside_bags(unseen, rows, counted),
            votes=votes[own] if classes > 2 else None,
            groups=counted.groups,
        )
        claim = moments._claim(bound).but(assumptions=(*rows.assumptions, origin, *theorem.further))
        if not (moments.pairs if theorem.statistics else claim.n):
            raise ValueError(_NONE_OUTSIDE if len(own) == len(rows) else _NO_COPIES_OUTSIDE)
        if counted.groups is not None:
            claim = claim.but(quantity=error_rate("per group"), rounding=PRODUCTS)
        return claim, moments

    cases = {counted.n: measured(counted) for counted in rows.countings}

    def evidence(moments: Moments, posterior: Categorical) -> Evidence:
        return moments._evidence(theorem, posterior.weights, posterior.kl(prior))

    def objective(posterior: Categorical) -> Array:
        pairs, delta = cases.values(), ledger.delta()
        return jnp.array([c.objective(evidence(each, posterior), delta) for c, each in pairs]).max()

    def certify(posterior: Categorical, counted: Counted) -> Certificate:
        claim, moments = cases[counted.n]
        if "grid" in theorem.fixed:  # training is smooth without it
            claim = claim.but(bound=partial(claim.bound, grid=True))
        return claim.certify(evidence(moments, posterior), ledger)

    with float64():
        prior = Categorical.uniform(len(voters))
        posterior = minimize(objective, prior, steps=300, tol=1e-5).params
        trained, untrained = (rows.certified(partial(certify, each)) for each in (posterior, prior))
        if untrained.bound < trained.bound:
            posterior, trained = prior, untrained
        weights = np.asarray(posterior.weights)
    trained = beside_constant(trained, y, rows.weights)
    return Vote(weights, trained, untrained.bound, voters, columns=columns)


def _outside_bags(unseen: np.ndarray, rows: Rows, counted: Counted) -> np.ndarray:
    """Counted rows × voters. An original is outside a bag only if all of its copies are.

    Bags go by position, so if the number of copies does not depend on a draw, neither does this.
    """
    if rows.copies is None or counted.n == len(rows):
        return unseen
    draws = np.unique(rows.copies, return_inverse=True)[1]
    outside = np.ones((counted.n, unseen.shape[1]), bool)
    np.logical_and.at(outside, draws, unseen)
    return outside[draws[counted.rows]]


def columns_of(model: Any, X: Any) -> tuple[str, ...] | None:
    """The names of the columns that an ensemble was fitted on, or else those of `X`."""
    names = getattr(model, "feature_names_in_", None)
    return column_names(X) if names is None else tuple(names)


def voters_of(model: Any) -> Members | ListedVoters:
    """Those of an ensemble, or of a list."""
    if not isinstance(model, (list, tuple, *KINDS)):
        raise TypeError(
            "model must be a random forest, extra-trees or bagging classifier, or a list of voters "
            f"with rows that they never saw; got {type(model).__name__}. A pipeline, a search or "
            "boosting lets every voter depend on all rows: certify it with pbjax.certify_holdout"
        )
    return ListedVoters(model) if isinstance(model, list | tuple) else Members(model)


def _on_new_rows(
    voters: Members | ListedVoters, X: Any, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """Rows × voters of mistakes and of numbered votes, and how many classes occur or are named."""
    mistakes = np.empty((len(voters), len(y)), bool)
    votes, numbers = np.empty(mistakes.shape, np.int32), dict[Any, int]()
    for k, labels in enumerate(voters.votes(X)):
        require_labels(labels, y)
        named, places = np.unique(labels, return_inverse=True)
        own = np.array([numbers.setdefault(label, len(numbers)) for label in named.tolist()])
        mistakes[k], votes[k] = labels != y, own[places]
    return mistakes.T, votes.T, len({*numbers, *y.tolist()})


def rows_of(X: Any) -> int:
    return X.shape[0] if hasattr(X, "shape") else len(X)
