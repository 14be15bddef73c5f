"""How often voters err, alone and in pairs, and the bounds that follow for any weights."""

import dataclasses
import functools
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pbjax._numerics.arrays import floats
from pbjax._numerics.checks import one_of
from pbjax._numerics.reduction import blocks
from pbjax._rows.groups import number_groups
from pbjax.certificates._calling import as_function, evaluate
from pbjax.certificates._claim import ERROR_RATE, Claim, Evidence
from pbjax.certificates._theorems import THEOREMS, Theorem
from pbjax.predictors import Predictor

# The bounds that hold for any weights, and take a rate of errors.
BOUNDS = tuple(
    name
    for name, theorem in THEOREMS.items()
    if theorem.predictor == "vote" and theorem.bounded_risk and theorem.kl_argument
)
_ROWS_PER_PRODUCT = 8192  # few enough that float32 counts them exactly


@dataclasses.dataclass(frozen=True, eq=False)
class Moments:
    """All that the bounds on a vote need to know about its voters.

    Attributes:
        risks: Each voter's error rate.
        tandem: For each pair, how often both err.
        disagreement: For each pair, how often just one errs. With two classes, they then disagree.
        n: The fewest rows, or groups, on which a voter was measured.
        pairs: The fewest on which a pair was.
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
        """Count by matrix products.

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
        claim = self._claim(name)
        evidence = self._evidence(claim.theorem, weights, kl)
        return evaluate(claim.bound, evidence.risk, kl, claim.n, delta, evidence.statistics)

    def _claim(self, name: str) -> Claim:
        """The claim about the vote's error rate, as yet without assumptions."""
        one_of("bound", name, BOUNDS)
        bound, theorem = as_function(name), THEOREMS[name]
        return Claim(
            n=self.pairs if theorem.risk_of_pairs else self.n,
            bound=functools.partial(bound, pairs=self.pairs) if theorem.statistics else bound,
            predictor=Predictor("vote"),
            quantity=ERROR_RATE,
        )

    def _evidence(self, theorem: Theorem, weights: ArrayLike, kl: ArrayLike) -> Evidence:
        """The weighted means of the rates that a theorem takes."""
        (w,) = floats(weights)

        def mean(rates: np.ndarray) -> Array:
            total = jnp.asarray(rates, w.dtype)
            for _ in rates.shape:
                total = jnp.matmul(total, w, precision="highest")
            return jnp.minimum(total, 1)

        of_pairs = {"tandem": self.tandem, "disagreement": self.disagreement}
        statistics = {name: mean(of_pairs[name]) for name in theorem.statistics}
        of_pair = self.tandem if self.same_error is None else (self.tandem + self.same_error) / 2
        return Evidence(mean(of_pair if theorem.risk_of_pairs else self.risks), kl, statistics)
