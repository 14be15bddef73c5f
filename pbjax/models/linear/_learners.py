"""Every learner of `svm_grid`, trained for every width, cost and intercept."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import numpy as np

from pbjax.models.linear import _duals, _minimisers
from pbjax.models.linear._gram import Gram

PRIOR_LEARNERS = ("prior-svm", "eta-prior-svm")
MINIMISERS = ("probit", "kl")
LEARNERS = ("svm", *PRIOR_LEARNERS, *MINIMISERS)


@dataclasses.dataclass(frozen=True)
class Functions:
    """f(x) = Σⱼ coefficients[j]·κ(xⱼ, x) + bias, stacked by width, cost and intercept β.

    As a weight vector, f has one more coordinate, bias/β, against the constant feature β.

    Attributes:
        scores: f on every training row.
        rounding: How far rounding may have lowered the squared norm.
    """

    coefficients: np.ndarray
    bias: np.ndarray
    scores: np.ndarray
    rounding: np.ndarray
    intercepts: np.ndarray

    def dot(self, other: "Functions") -> np.ndarray:
        """The inner products of the weight vectors."""
        kernel_part = np.sum(self.coefficients * (other.scores - other.bias[..., None]), axis=-1)
        return kernel_part + self.bias * other.bias / self.intercepts**2

    @functools.cached_property
    def norms(self) -> np.ndarray:
        """The lengths of the weight vectors, rounded up. A length of 0 is given as 1."""
        squares = np.maximum(self.dot(self), 0) + self.rounding
        return np.sqrt(np.where(squares > 0, squares, 1))

    def cosines(self, other: "Functions") -> np.ndarray:
        return np.clip(self.dot(other) / (self.norms * other.norms), -1, 1)


@dataclasses.dataclass(frozen=True)
class Learner:
    """A learner and its lists, on rows in random order. The first `cut` may make a prior."""

    name: str
    grams: Mapping[float, Gram]
    y: np.ndarray
    cut: int
    costs: np.ndarray
    intercepts: np.ndarray
    restarts: int
    landmarks: int
    seed: int

    @functools.cached_property
    def posteriors(self) -> Functions:
        """The solutions on all rows."""
        if self.name in PRIOR_LEARNERS:
            return self._stacked(self._from_prior)
        return self._stacked(functools.partial(self._plain, len(self.y)))

    @functools.cached_property
    def priors(self) -> Functions:
        """The solutions on the first rows alone."""
        return self._stacked(functools.partial(self._plain, self.cut))

    @functools.cached_property
    def means(self) -> Functions:
        """The sample mean of y·φ(x)."""
        weights, bias = self.y / len(self.y), self.intercepts**2 * self.y.mean()
        return self._stacked(lambda *_: (weights[None, None], bias[None]))

    def _stacked(self, train: Callable[[int, Gram], tuple[np.ndarray, np.ndarray]]) -> Functions:
        coefficients, biases, scores, roundings = [], [], [], []
        for width, gram in enumerate(self.grams.values()):
            alpha, bias = train(width, gram)
            products = gram.times(alpha.reshape(-1, len(gram)).T).T.reshape(alpha.shape)
            coefficients.append(alpha)
            biases.append(bias)
            scores.append(products + bias[..., None])
            roundings.append(gram.rounding(np.moveaxis(alpha, -1, 0)))
        shape = len(self.grams), len(self.costs), len(self.intercepts)
        return Functions(
            np.broadcast_to(coefficients, (*shape, len(self.y))),
            np.broadcast_to(biases, shape),
            np.broadcast_to(scores, (*shape, len(self.y))),
            np.broadcast_to(roundings, shape),
            self.intercepts,
        )

    def _plain(self, rows: int, _: int, gram: Gram) -> tuple[np.ndarray, np.ndarray]:
        y, first = self.y[:rows], np.arange(rows)
        if self.name in MINIMISERS:
            costs, rng = (
                self.costs if self.name == "probit" else None,
                np.random.default_rng(self.seed),
            )
            return _minimisers.descend(
                gram, y, costs, self.intercepts, self.restarts, self.landmarks, rng
            )
        matrix = gram(first, first)
        alphas, biases = zip(*(_duals.svm(matrix, y, C) for C in self.costs), strict=True)
        return np.pad(alphas, [(0, 0), (0, len(gram) - rows)])[:, None], np.array(biases)[:, None]

    def _from_prior(self, width: int, gram: Gram) -> tuple[np.ndarray, np.ndarray]:
        """The prior's function, scaled, plus a correction learned from the other rows."""
        rest, priors = np.arange(self.cut, len(self.y)), self.priors
        y, matrix = self.y[rest], gram(rest, rest)
        coefficients, bias = priors.coefficients[width].copy(), priors.bias[width].copy()
        for at in np.ndindex(bias.shape):
            C, constant = self.costs[at[0]], self.intercepts[at[1]] ** 2
            g = priors.scores[width][at][rest]
            if self.name == "prior-svm":
                alpha, scale = _duals.prior_svm(matrix + constant, y, g, 1.0, C), 1.0
            else:
                alpha, scale = _duals.eta_prior_svm(matrix + constant, y, g, C)
            coefficients[at] *= scale
            coefficients[at][rest] += alpha
            bias[at] = scale * bias[at] + constant * alpha.sum()
        return coefficients, bias
