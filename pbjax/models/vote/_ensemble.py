"""Weights for an ensemble: from how often its voters err alone and in pairs, and aligned ones."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pbjax import bounds
from pbjax._numerics.arrays import check_arguments, floats, poison
from pbjax._numerics.checks import FINITE, POSITIVE, one_of
from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import blocks
from pbjax._rows import Counted, Rows
from pbjax._rows.repeats import number_groups
from pbjax.certificates import Bound, Evidence, Ledger, beside_constant, error_rate, name_among
from pbjax.models.vote._ensemble_members import Members
from pbjax.models.vote._voters import (
    HELD_OUT,
    OUT_OF_BAG,
    Vote,
    held_out_votes,
    labelled_rows,
    voters_of,
)
from pbjax.posteriors import Categorical
from pbjax.problems import Certified, Problem

# Each bound, and the statistic of pairs of voters that it takes beside its risk.
_BOUNDS = {
    "c_bound": "disagreement",
    "chebyshev_cantelli": "tandem",
    "first_order": None,
    "tandem": None,
}
_ROWS_PER_PRODUCT = 8192  # few enough that float32 counts them exactly
_NONE_OUTSIDE = (
    "some voters have no row outside their bags: fit with bootstrap=True or a smaller "
    "max_samples, or pass rows that they never saw, with held_out=True"
)
_NO_COPIES_OUTSIDE = (
    "rows repeat as if they were copied, and some voters have no row whose copies are all outside "
    'their bags: fit on one copy of each, or pass groups="independent" if there are no copies'
)


@dataclasses.dataclass(frozen=True, eq=False)
class Moments:
    """The voters' single and pairwise error rates, from which majority-vote bounds follow.

    Attributes:
        risks: Each voter's error rate.
        tandem: For each pair, how often both err.
        disagreement: For each pair, how often just one errs. With two classes, they then disagree.
        n: The fewest rows, or groups, on which a voter was measured.
        pairs: The fewest rows, or groups, on which a pair of voters was measured.
        same_error: For each pair, how often both name the same wrong class, if that is known.
    """

    risks: np.ndarray
    tandem: np.ndarray
    disagreement: np.ndarray
    n: int
    pairs: int
    same_error: np.ndarray | None = dataclasses.field(default=None, kw_only=True)

    @classmethod
    def of(
        cls, mistakes: Any, *, unseen: Any = None, votes: Any = None, groups: Any = None
    ) -> Self:
        """Count how often each voter, and each pair of voters, errs.

        Args:
            mistakes: The rows × voters matrix that is true where a voter errs.
            unseen: Where a voter was built without the row. By default that is everywhere.
            votes: The class that each voter names on each row. With more than two classes it
                tightens `tandem`.
            groups: For each row, its subject. Each group then counts once, and no voter saw any.
        """
        if groups is not None and unseen is not None:
            raise ValueError("groups need rows that no voter saw, so they do not go with unseen")
        mistakes = np.asarray(mistakes)
        unseen = np.broadcast_to(True, mistakes.shape) if unseen is None else np.asarray(unseen)
        if mistakes.ndim != 2 or not mistakes.size or unseen.shape != mistakes.shape:
            raise ValueError(f"mistakes and unseen must be rows × voters, got {mistakes.shape}")
        if mistakes.dtype != bool or unseen.dtype != bool:
            raise TypeError("mistakes and unseen must hold booleans")
        if votes is not None and (votes := np.asarray(votes)).shape != mistakes.shape:
            raise ValueError(f"votes must be of the shape {mistakes.shape}, got {votes.shape}")
        groups = number_groups(groups, len(mistakes))
        numbers = np.arange(len(mistakes)) if groups is None else groups
        # A row's weight is the square of this. Without groups, float32 counts exactly.
        roots = np.bincount(numbers)[numbers, None] ** -0.5
        roots = roots.astype(np.float32) if groups is None else roots
        shared, both, alike, same = np.zeros((4, mistakes.shape[1], mistakes.shape[1]))
        for rows in blocks(len(mistakes), _ROWS_PER_PRODUCT):
            present = roots[rows] * unseen[rows]
            wrong = present * mistakes[rows]
            for total, x in ((shared, present), (both, wrong), (alike, present - 2 * wrong)):
                total += x.T @ x
            for label in () if votes is None else np.unique(votes[rows][wrong > 0]):
                named = wrong * (votes[rows] == label)
                named = named[named.any(axis=1)]
                same += named.T @ named
        sizes = np.maximum(shared, 1)
        return cls(
            risks=np.diag(both / sizes),
            tandem=both / sizes,
            disagreement=np.maximum(shared - alike, 0) / (2 * sizes),
            n=round(np.diag(shared).min()),
            pairs=round(shared.min()),
            same_error=None if votes is None else same / sizes,
        )

    def bound(self, name: str, weights: ArrayLike, kl: ArrayLike, delta: ArrayLike) -> Array:
        """A bound on the error of the vote, which is differentiable in `weights` and `kl`."""
        one_of("bound", name, _BOUNDS)
        (bound, n), evidence = self._inequality(name), self._evidence(name, weights)
        return bound(evidence.risk, *evidence.statistics.values(), kl, n, delta)

    def _inequality(self, name: str) -> tuple[Bound, int]:
        """Return the named majority-vote bound as a function, and the sample size to give it."""
        options = {"pairs": self.pairs} if _BOUNDS[name] else {}
        return partial(getattr(bounds, name), **options), self.pairs if name == "tandem" else self.n

    def _evidence(self, name: str, weights: ArrayLike) -> Evidence:
        """The risk and any statistic that a named bound takes, averaged with these weights."""
        (w,) = floats(weights)

        def mean(rates: np.ndarray) -> Array:
            total = jnp.asarray(rates, w.dtype)
            for _ in rates.shape:
                total = jnp.matmul(total, w, precision="highest")
            return jnp.minimum(total, 1)

        of_pairs = self.tandem if self.same_error is None else (self.tandem + self.same_error) / 2
        statistics = {key: mean(getattr(self, key))} if (key := _BOUNDS[name]) else {}
        return Evidence(mean(of_pairs if name == "tandem" else self.risks), statistics=statistics)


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
    name, ledger = name_among(bound, _BOUNDS), Ledger.of(delta, choices=choices)
    voters = voters_of(model)
    X, y, rows, columns = labelled_rows(model, X, y, groups)
    if isinstance(voters, Members) and not held_out:
        if rows.groups is not None:
            raise ValueError(
                "the bags were drawn row by row, so they part the rows of a group: pass groups "
                "that the ensemble never saw, with held_out=True"
            )
        (votes, unseen), truth = voters.out_of_bag(X, y), np.searchsorted(voters.classes, y)
    else:
        rows, _ = held_out_votes(model, voters, X, y, rows)
        (votes, truth), unseen = rows.data, None
    classes = max(int(votes.max()), int(truth.max())) + 1
    if name == "c_bound" and classes > 2:
        raise ValueError(f"c_bound is for two classes, and there are {classes}")
    moments = {
        counted.n: Moments.of(
            (votes != truth[:, None])[counted.rows],
            unseen=None if unseen is None else _outside_bags(unseen, rows, counted),
            votes=votes[counted.rows] if classes > 2 else None,
            groups=counted.groups,
        )
        for counted in rows.countings
    }

    def problem(counted: Counted, **options: Any) -> Problem:
        """Build the `Problem` that bounds the majority vote's error from the rows in `counted`.

        Its sample size is the fewest rows or groups on which any voter, or for the tandem bound any
        pair of voters, was measured. Unless the rows are held out, only out-of-bag ones count.
        """
        own = moments[counted.n]
        if not (own.n if name == "first_order" else own.pairs):
            raise ValueError(_NO_COPIES_OUTSIDE if moments[rows.n].pairs else _NONE_OUTSIDE)
        inequality, n = own._inequality(name)
        return Problem.from_statistics(
            lambda posterior: own._evidence(name, posterior.weights),
            prior,
            n=n,
            bound=partial(inequality, **options),
            delta=ledger,
            quantity=error_rate("" if rows.groups is None else "per group"),
            assumptions=[*rows.assumptions, HELD_OUT if unseen is None else OUT_OF_BAG],
        )

    def certified(posterior: Categorical) -> Certified:
        options = {"grid": True} if name == "tandem" else {}  # tighter, but not smooth
        certificate = rows.certified(lambda counted: problem(counted, **options).certify(posterior))
        return Certified(certificate=certificate, posterior=posterior)

    with float64():
        prior = Categorical.uniform(len(voters))
        trained = problem(rows.countings[-1]).train(prior, steps=300, tol=1e-5).params
        found = certified(trained).unless(untrained := certified(prior))
        weights = np.asarray(found.posterior.weights)
    certificate = beside_constant(found.certificate, y, rows.weights)
    return Vote(weights, certificate, untrained.certificate.bound, voters, columns=columns)


def _outside_bags(unseen: np.ndarray, rows: Rows, counted: Counted) -> np.ndarray:
    """Return the out-of-bag mask, counted rows × voters, when duplicate rows count as one.

    A row is out of a voter's bag only if all its duplicates are. Bags are drawn by position, so
    the mask depends on a row's content only through its number of duplicates.
    """
    if rows.copies is None or counted.n == len(rows):
        return unseen
    draws = np.unique(rows.copies, return_inverse=True)[1]
    outside = np.ones((counted.n, unseen.shape[1]), bool)
    np.logical_and.at(outside, draws, unseen)
    return outside[draws[counted.rows]]


def align(weights: ArrayLike, *, prior: ArrayLike | None = None) -> Array:
    """The aligned posterior whose vote is that of these weights, with the largest margins.

    A posterior is aligned if it gives each voter and its negation together what the prior gives
    them. Then `bounds.aligned` and `bounds.aligned_c_bound` hold with no KL. The price is that
    every margin shrinks, by the factor that brings the heaviest voter down to its prior weight.

    Args:
        weights: Each voter's weight, less any weight on its negation. Only their ratios count.
        prior: The prior's weight on each voter and its negation together, fixed without the data.
            By default all are equal.

    Returns:
        Two rows, which total 1: the weights on the voters, and those on their negations.

    Example:
        >>> print(align([0.8, -0.2]))
        [[0.5    0.1875]
         [0.     0.3125]]
    """
    (weights, pairs), valid = check_arguments(
        weights=(weights, FINITE), prior=(1.0 if prior is None else prior, POSITIVE)
    )
    is_vector = weights.ndim == 1 and weights.size
    if not is_vector or (prior is not None and pairs.shape != weights.shape):
        raise ValueError(
            "weights and any prior need one number for each voter, got shapes "
            f"{weights.shape} and {pairs.shape}"
        )
    pairs = _over_largest(jnp.broadcast_to(pairs, weights.shape))
    pairs, leaning = pairs / pairs.sum(), _over_largest(_over_largest(weights) / pairs)
    return poison(pairs * jnp.stack([1 + leaning, 1 - leaning]).clip(0) / 2, valid.all())


def _over_largest(x: Array) -> Array:
    """Divide `x` by its largest absolute value, in two steps since XLA flushes 1/huge to 0."""
    largest = abs(x).max()
    x = x / jnp.sqrt(jnp.where(largest > 0, largest, 1))
    return x / jnp.where(largest > 0, abs(x).max(), 1)
