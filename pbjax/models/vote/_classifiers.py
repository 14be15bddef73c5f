"""The voters and the weights of the vote classifiers in `pbjax.estimators`.

A voter's output lies in [−1, 1], and each voter also stands for its negation. Its signed weight is
its probability less that of its negation. The prior is uniform.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import optimize

from pbjax import bounds
from pbjax._numerics.checks import Domain, require
from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import capacity
from pbjax.certificates._claim import Claim, Evidence
from pbjax.certificates._theorems import Bound
from pbjax.models._encoding import Encoder, Inputs
from pbjax.models._fitting import pad_to
from pbjax.models.linear._kernels import Kernel
from pbjax.optimize import minimize
from pbjax.posteriors import Categorical

# Each loss as a function of the margin over γ, and the bound on its mean.
LOSSES: dict[str, tuple[Callable[[Any], Any], Bound]] = {
    "exponential": (lambda scaled: np.e**-scaled, bounds.exponential_loss),
    "quadratic": (lambda scaled: (1 - scaled) ** 2, bounds.quadratic_loss),
}
_THRESHOLDS, _MOST_STUMPS = 10, 2048
_OUTPUT = Domain("a voter's output, in [−1, 1]", lambda x: (x >= -1) & (x <= 1))


class Voters(Protocol):
    """Gives the rows × voters matrix of outputs."""

    @property
    def encoder(self) -> Encoder | None: ...

    def __call__(self, inputs: Inputs) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class Precomputed:
    """The columns themselves."""

    encoder: None = dataclasses.field(default=None, init=False)

    def __call__(self, inputs: Inputs) -> np.ndarray:
        if inputs.texts.size:
            raise ValueError("precomputed voters must be numbers in [−1, 1], and X holds text")
        require("X", inputs.numbers, _OUTPUT)
        return inputs.numbers


@dataclasses.dataclass(frozen=True)
class Stumps:
    """+1 where an encoded column exceeds a threshold, and else −1. One voter always says +1."""

    encoder: Encoder
    columns: np.ndarray
    thresholds: np.ndarray

    @classmethod
    def learn(cls, seen: Inputs) -> Self:
        """Cut each column between the values at its quantiles."""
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
    """2κ − 1 for the RBF kernel κ to each landmark, which is an example, and a constant +1."""

    encoder: Encoder
    kernel: Kernel
    landmarks: np.ndarray

    def __call__(self, inputs: Inputs) -> np.ndarray:
        return np.c_[
            2 * self.kernel(self.encoder(inputs), self.landmarks) - 1, np.ones(len(inputs))
        ]


class MarginLoss(NamedTuple):
    """A convex loss of the margin, which is never below the vote's error.

    Attributes:
        name: One of `LOSSES`.
        gamma: The margin's unit.
        size: The number of examples from which a voter is built.
    """

    name: str
    gamma: Any
    size: int = 0

    def __call__(self, margins: Any) -> Any:
        return LOSSES[self.name][0](margins / self.gamma)

    @property
    def bound(self) -> Bound:
        """The bound on this loss's true mean."""
        size = {"size": self.size} if self.size else {}
        return functools.partial(LOSSES[self.name][1], gamma=self.gamma, **size)


def boost(
    signed: np.ndarray, shares: np.ndarray, loss: MarginLoss, delta: float, c: float | None
) -> tuple[np.ndarray, float]:
    """The signed weights that minimise c·Σ loss + KL, or without `c` the bound, and their KL.

    `signed` is the rows × voters matrix of each voter's output times the label, and `shares`
    is each row's part of its group.
    """
    n, voters = signed.shape
    tall, wide = capacity(n, 512), capacity(voters, 128)
    with float64():
        weights, kl = _descend(
            pad_to(signed, tall, wide),
            shares=pad_to(shares, tall),
            is_voter=np.arange(wide) < voters,
            gamma=float(loss.gamma),
            delta=delta,
            c=c,
            name=loss.name,
            size=loss.size,
        )
        return np.asarray(weights)[:voters], float(kl)


@jax.jit(static_argnames=("name", "size"))
def _descend(
    signed: Array,
    shares: Array,
    is_voter: Array,
    gamma: Array,
    delta: Array,
    c: Array | None,
    name: str,
    size: int,
) -> tuple[Array, Array]:
    """`boost` on padded arrays. The first row of logits is for the voters, the second negated."""
    loss, start = MarginLoss(name, gamma, size), jnp.zeros((2, len(is_voter)))
    n: Any = shares.sum()

    def categorical(logits: Array) -> Categorical:
        return Categorical(jnp.where(is_voter, logits, -jnp.inf).ravel())

    def weights_and_kl(logits: Array) -> tuple[Array, Array]:
        posterior = categorical(logits)
        positive, negative = posterior.weights.reshape(logits.shape)
        return positive - negative, posterior.kl(categorical(start))

    def objective(logits: Array) -> Array:
        weights, kl = weights_and_kl(logits)
        risk = shares @ loss(signed @ weights) / n
        if c is None:
            return Claim(n=n, bound=loss.bound).objective(Evidence(risk, kl), delta)
        return risk + kl / (c * n)

    return weights_and_kl(minimize(objective, start, steps=300, tol=1e-3).params)


class AlignedWeights:
    """Finds aligned posteriors, whose signed weights lie within ±1/voters.

    Those limits are met exactly at the optimum, so the solver is SciPy's, which knows of them.
    """

    def __init__(self, signed: np.ndarray, weights: np.ndarray) -> None:
        self._voters = signed.shape[1]
        self._gram = (weights * signed.T) @ signed / self._voters**2
        self._means = weights @ signed / self._voters
        self._latest = np.zeros(self._voters)
        self.largest_margin = float(abs(self._means).sum())

    def towards(self, target: float) -> np.ndarray:
        """The weights whose margins lie nearest to `target`, in mean square."""

        def cost(v: np.ndarray) -> tuple[float, np.ndarray]:
            slope = (self._gram @ v - target * self._means) * scale
            return v @ (slope - target * self._means * scale) / 2, slope

        scale = self._voters / (target * self.largest_margin or 1)
        options = {"maxiter": 1000, "ftol": 1e-12, "gtol": 1e-8}
        box = optimize.Bounds(-1, 1)
        found = optimize.minimize(cost, self._latest, jac=True, bounds=box, options=options)
        self._latest = np.clip(found.x, -1, 1)
        return self._latest / self._voters

    def with_margin(self, margin: float) -> np.ndarray:
        """MinCq: the least mean squared margin at this mean margin. `target` is its multiplier."""
        if margin > self.largest_margin:
            raise ValueError(f"margin must be at most {self.largest_margin:.4g} for these voters")

        def excess(log_target: float) -> float:
            return self._voters * self._means @ self.towards(np.exp(log_target)) - margin

        ends = np.log(margin) - 1, np.log(margin) + 12
        if excess(ends[1]) <= 0:
            return np.sign(self._means) / self._voters
        return self.towards(np.exp(optimize.brentq(excess, *ends, xtol=1e-7)))

    def kl(self, weights: np.ndarray) -> float:
        """The KL of these weights, which a certificate shows although its bound has none."""
        wide = capacity(self._voters, 128)
        prior = pad_to(np.full((self._voters, 2), 1 / self._voters), wide)
        posterior = np.maximum(0, prior + pad_to(np.outer(weights, [1, -1]), wide))
        with float64():
            return float(_kl_of_weights(posterior.ravel(), prior.ravel()))


@jax.jit
def _kl_of_weights(posterior: Array, prior: Array) -> Array:
    return Categorical.from_weights(posterior).kl(Categorical.from_weights(prior))
