"""The voters and the solvers of the two-class votes in `pbjax.estimators`.

A voter's output lies in [−1, 1], and each voter also stands for its negation. Its signed weight is
its probability less that of its negation. The prior is uniform. The solvers take `Rows` whose data
is the rows × voters matrix of each voter's output times the label.
"""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from scipy import optimize

from pbjax import bounds
from pbjax._numerics.arrays import check_arguments, poison
from pbjax._numerics.checks import FINITE, POSITIVE, Domain, require
from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import capacity
from pbjax._rows import Rows
from pbjax.certificates import Bound, Evidence
from pbjax.models._encoding import Encoder, Inputs
from pbjax.models._fitting import pad_to
from pbjax.models._kernels import Kernel
from pbjax.posteriors import Categorical
from pbjax.problems import Problem

_THRESHOLDS, _MOST_STUMPS = 10, 2048
_OUTPUT = Domain("a voter's output, in [−1, 1]", lambda x: (x >= -1) & (x <= 1))


@dataclasses.dataclass(frozen=True)
class Precomputed:
    """Voters whose outputs are the columns of the table."""

    encoder: None = dataclasses.field(default=None, init=False)

    def __call__(self, inputs: Inputs) -> np.ndarray:
        if inputs.texts.size:
            raise ValueError("precomputed voters must be numbers in [−1, 1], and X holds text")
        require("X", inputs.numbers, _OUTPUT)
        return inputs.numbers


@dataclasses.dataclass(frozen=True)
class Stumps:
    """Decision stumps: +1 where a column exceeds a threshold, else −1, and a constant voter."""

    encoder: Encoder
    columns: np.ndarray
    thresholds: np.ndarray

    @classmethod
    def learn(cls, seen: Inputs) -> Self:
        """Build stumps with thresholds near the quantiles of each encoded column of `seen`."""
        encoder = Encoder.learn(seen, "standard")
        points = encoder(seen)
        each = int(np.clip((_MOST_STUMPS - 1) // max(1, points.shape[1]), 1, _THRESHOLDS))
        levels, stumps = np.arange(1, each + 1) / (each + 1), []
        for k, values in enumerate(points.T):
            distinct = np.unique(values)
            places = np.searchsorted(distinct, np.quantile(values, levels, method="lower"))
            places = np.unique(np.minimum(places, len(distinct) - 2))
            stumps += [(k, distinct[j : j + 2].mean()) for j in places if j >= 0]
        columns, thresholds = np.reshape(stumps, (-1, 2)).T
        return cls(encoder, columns.astype(int), thresholds)

    def __call__(self, inputs: Inputs) -> np.ndarray:
        above = self.encoder(inputs)[:, self.columns] > self.thresholds
        return np.c_[np.where(above, 1.0, -1.0), np.ones(len(inputs))]


@dataclasses.dataclass(frozen=True)
class Similarities:
    """Kernel voters: 2κ − 1 for the RBF kernel κ to each landmark example, and a constant +1."""

    encoder: Encoder
    kernel: Kernel
    landmarks: np.ndarray

    def __call__(self, inputs: Inputs) -> np.ndarray:
        return np.c_[
            2 * self.kernel(self.encoder(inputs), self.landmarks) - 1, np.ones(len(inputs))
        ]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MarginLoss:
    """A convex loss of the margin, which is never below the vote's error.

    Attributes:
        name: "exponential" or "quadratic".
        gamma: The γ in exp(−margin/γ) or (1 − margin/γ)².
        size: How many training examples each voter is built from, as in sample compression.
    """

    name: str = dataclasses.field(metadata={"static": True})
    gamma: Any
    size: int = dataclasses.field(default=0, metadata={"static": True})

    def __call__(self, margins: Any) -> Any:
        scaled = margins / self.gamma
        return (1 - scaled) ** 2 if self.name == "quadratic" else np.e**-scaled

    @property
    def bound(self) -> Bound:
        """The PAC-Bayes bound on this margin loss's true mean, as a function with γ filled in."""
        bound = getattr(bounds, f"{self.name}_loss")
        return functools.partial(
            bound, gamma=self.gamma, **{"size": self.size} if self.size else {}
        )


def boost(rows: Rows, loss: MarginLoss, delta: float, c: float | None) -> tuple[np.ndarray, float]:
    """Learn a vote over voters and their negations. Return each voter's net weight, and the KL.

    It minimises c·Σ loss + KL, or without `c` the loss's bound. `rows` hold label × voter output.
    """
    voters = rows.data.shape[1]
    tall, wide = capacity(len(rows), 512), capacity(voters, 128)  # like tables share compiled code
    padded = pad_to(rows.data, tall, wide), pad_to(rows.weights, tall), np.arange(wide) < voters
    with float64():
        weights, kl = _boost_padded(*padded, float(rows.n), loss, delta, c)
    return np.asarray(weights)[:voters], float(kl)


@jax.jit
def _boost_padded(
    signed: Array, shares: Array, is_voter: Array, n: Any, loss: MarginLoss, delta: Any, c: Any
) -> tuple[Array, Array]:
    def posterior_at(logits: Array) -> Categorical:
        return Categorical(jnp.where(is_voter, logits, -jnp.inf).ravel())

    def weights(posterior: Categorical) -> Array:
        return jnp.subtract(*posterior.weights.reshape(2, -1))

    problem = Problem.from_statistics(
        lambda posterior: Evidence(shares @ loss(signed @ weights(posterior))),
        posterior_at(start := jnp.zeros((2, len(is_voter)))),
        n=n,
        delta=delta,
        bound=loss.bound if c is None else lambda risk, kl, n, delta: risk + kl / (c * n),
    )
    posterior = problem.train(start, coordinates=posterior_at, steps=300, tol=1e-3).params
    return weights(posterior), posterior.kl(problem.prior)


class AlignedWeights:
    """Solves for vote weights within ±1/(number of voters), whose bound needs no KL (see `align`).

    The optimum lies on those limits, so the solver is SciPy's L-BFGS-B, which enforces them.
    """

    def __init__(self, rows: Rows) -> None:
        signed, weights, self._voters = rows.data, rows.weights, rows.data.shape[1]
        self._gram = (weights * signed.T) @ signed / self._voters**2
        self._means = weights @ signed / self._voters
        self._latest = np.zeros(self._voters)
        self.largest_margin = float(abs(self._means).sum())

    def towards(self, target: float) -> np.ndarray:
        """Find the voters' signed weights that minimise the mean of (margin − `target`)².

        Each weight stays within ±1/(number of voters). The search starts from the last solution.
        """

        def cost(v: np.ndarray) -> tuple[float, np.ndarray]:
            gradient = (self._gram @ v - target * self._means) * scale
            return v @ (gradient - target * self._means * scale) / 2, gradient

        scale = self._voters / (target * self.largest_margin or 1)
        options = {"maxiter": 1000, "ftol": 1e-12, "gtol": 1e-8}
        box = optimize.Bounds(-1, 1)
        found = optimize.minimize(cost, self._latest, jac=True, bounds=box, options=options)
        self._latest = np.clip(found.x, -1, 1)
        return self._latest / self._voters

    def with_margin(self, margin: float) -> np.ndarray:
        """MinCq's weights, which have the least mean squared margin at this mean margin."""
        if margin > self.largest_margin:
            raise ValueError(f"margin must be at most {self.largest_margin:.4g} for these voters")

        def excess(log_target: float) -> float:
            return self._voters * self._means @ self.towards(np.exp(log_target)) - margin

        ends = np.log(margin) - 1, np.log(margin) + 12
        if excess(ends[1]) <= 0:
            return np.sign(self._means) / self._voters
        return self.towards(np.exp(optimize.brentq(excess, *ends, xtol=1e-7)))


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
