"""Every learner of `svm_grid`, trained for every width, cost and intercept.

libsvm solves the SVM, the prior-SVM and the η-prior SVM. Its classifier asks every row for a margin
of 1. Its regressor takes a target for each row, and with a tube so wide that only one wall is ever
touched, it asks each row for a margin of its own. That covers both priors. Any solution gives a
valid certificate, so the iterations are capped.

The other two learners minimise a bound: Catoni's, which gives the probit SVM, and the kl bound.
"""

import dataclasses
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import linalg
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVC, SVR

from pbjax._jaxpr.compilation import jit_by_size
from pbjax._rows import Rows
from pbjax.certificates import Claim, Evidence
from pbjax.models.linear._expansion import AnyKernel, Basis, Expansion, KernelList
from pbjax.models.linear._losses import margin_losses
from pbjax.optimize import minimize

PRIOR_LEARNERS = ("prior-svm", "eta-prior-svm")
MINIMISERS = ("probit", "kl")
LEARNERS = ("svm", *PRIOR_LEARNERS, *MINIMISERS)
_DELTA = 0.05  # it barely moves the minimiser, and any posterior may be certified at any δ
_TUBE, _TOLERANCE = 1e7, 1e-3
_SMALLEST_SCORE = 1e-3


class Solutions:
    """Trained weight vectors, in arrays indexed by kernel width, cost C and intercept.

    Attributes:
        expansions: For each width, an expansion whose functions run over the costs and intercepts.
        norms: The length of each vector, rounded up. A length of 0 is given as 1.
    """

    def __init__(self, expansions: list[Expansion], points: np.ndarray) -> None:
        squares = np.array([f.squared_norms() for f in expansions])
        self.expansions, self._points = expansions, points
        self.norms = np.sqrt(np.where(squares > 0, squares, 1))

    @functools.cached_property
    def unit_scores(self) -> np.ndarray:
        """Each SVM's score on each row (the last axis), with weights and features of norm 1."""
        scores = np.array([f.scores(self._points, standard=True) for f in self.expansions])
        return np.moveaxis(scores, 1, -1) / self.norms[..., None]

    def cosines(self, other: "Solutions") -> np.ndarray:
        """The cosine of the angle between each vector and the corresponding one of `other`."""
        products = [f.inner(g) for f, g in zip(self.expansions, other.expansions, strict=True)]
        return np.clip(np.array(products) / (self.norms * other.norms), -1, 1)


@dataclasses.dataclass(frozen=True)
class Learner:
    """The trainer of `svm_grid`, which holds its arguments and caches the weight vectors.

    Attributes:
        rows: The kernels' points and their labels, −1 or +1, in a random order.
        cut: The number of rows, from the first, that a learned prior is trained on.
    """

    name: str
    kernels: KernelList
    rows: Rows
    cut: int
    costs: np.ndarray
    intercepts: np.ndarray
    restarts: int
    landmarks: int
    seed: int

    @functools.cached_property
    def posteriors(self) -> Solutions:
        """The weight vectors trained on all rows, which give the posterior means' directions."""
        if self.name in PRIOR_LEARNERS:
            return Solutions([*map(self._from_prior, self.priors.expansions)], self.rows.data[0])
        return self._trained(self.rows)

    @functools.cached_property
    def priors(self) -> Solutions:
        """The weight vectors trained only on the rows that are set aside for the prior."""
        return self._trained(self.rows.examples(0, self.cut))

    def means(self, points: np.ndarray, y: np.ndarray) -> Solutions:
        """The mean of y·φ(x) over these rows, as a weight vector for each width and intercept."""
        parts = points, y[:, None, None] / len(y), self.intercepts**2 * y.mean(), self.intercepts
        return Solutions([Expansion(k, *parts) for k in self.kernels.by_width.values()], points)

    def _trained(self, rows: Rows) -> Solutions:
        train = self._minimisers if self.name in MINIMISERS else self._svms
        expansions = [train(kernel, *rows.data) for kernel in self.kernels.by_width.values()]
        return Solutions(expansions, self.rows.data[0])

    def _svms(self, kernel: AnyKernel, points: np.ndarray, y: np.ndarray) -> Expansion:
        """The usual SVM for each cost. Its bias is not penalised, so it suits every intercept."""
        gram = kernel(points, points)
        alphas, biases = zip(*(svm(gram, y, C) for C in self.costs), strict=True)
        coefficients = np.transpose(alphas)[..., None].repeat(len(self.intercepts), axis=-1)
        return Expansion(kernel, points, coefficients, np.array(biases)[:, None], self.intercepts)

    def _from_prior(self, prior: Expansion) -> Expansion:
        """Train SVMs regularised towards `prior` (or a multiple), on rows that it never saw."""
        points, y = self.rows.examples(self.cut).data
        gram, scores = prior.kernel(points, points), prior.scores(points)
        alphas, scales = np.empty(scores.shape), np.ones(scores.shape[1:])
        for i, j in np.ndindex(scales.shape):
            problem = gram + self.intercepts[j] ** 2, y, scores[:, i, j], self.costs[i]
            if self.name == "prior-svm":
                alphas[:, i, j] = prior_svm(*problem)
            else:
                alphas[:, i, j], scales[i, j] = eta_prior_svm(*problem)
        bias = self.intercepts**2 * alphas.sum(axis=0)
        return prior.times(scales).plus(Expansion(prior.kernel, points, alphas, bias))

    def _minimisers(self, kernel: AnyKernel, points: np.ndarray, y: np.ndarray) -> Expansion:
        """Minimise the bound for each cost and intercept, keeping the best of several restarts."""
        basis = _basis_near_boundary(kernel, points, y, self.landmarks)
        features = basis.padded_coordinates(points, self.landmarks)
        rng = np.random.default_rng(self.seed)
        starts = rng.normal(0, 5 / np.sqrt(len(basis) + 1), (self.restarts, features.shape[1] + 1))
        starts[0] = 0
        shape = len(self.costs), len(self.intercepts), self.restarts
        cost, intercept, restart = np.indices(shape).reshape(3, -1)
        costs = self.costs[cost] if self.name == "probit" else None
        data = features, kernel.diagonal(points), y
        runs = starts[restart], self.intercepts[intercept], costs
        ends, values = jax.device_get(_train(*jax.tree.map(np.float32, (*data, runs))))
        best = np.nanargmin(values.reshape(shape), axis=-1)
        weights = ends.reshape(*shape, -1)[*np.indices(best.shape), best]
        return basis.expansion(np.moveaxis(weights, -1, 0).astype(np.float64), self.intercepts)


def _basis_near_boundary(kernel: AnyKernel, points: np.ndarray, y: np.ndarray, most: int) -> Basis:
    """A basis of at most `most` points, taken near the boundary that ridge regression finds."""
    basis = Basis.spanning(kernel, points[:most])
    if len(points) <= most or len(basis) < most // 2:
        return basis
    features = np.column_stack([basis.coordinates(points), np.ones(len(points))])
    gram = features.T @ features
    gram += gram.trace() / len(points) * np.eye(len(gram))
    scores = features @ linalg.cho_solve(linalg.cho_factor(gram), features.T @ y)
    return Basis.spanning(kernel, points[np.argsort(abs(scores))[:most]])


@jit_by_size(10_000)
def _train(features: Array, diagonal: Array, y: Array, runs: Any) -> tuple[Array, Array]:
    """Train from each (start, intercept, cost) in `runs`. Return the weights and objectives.

    With a cost, a run minimises the probit SVM's objective, and without one the kl bound. All runs
    advance together, so that they share each product with the features.
    """

    def run(start: Array, intercept: Array, cost: Array | None) -> tuple[Array, Array]:
        spreads = jnp.sqrt(jnp.maximum(diagonal + intercept**2, 1e-30))

        def objective(w: Array) -> Array:
            scores = (features @ w[:-1] + intercept * w[-1]) / spreads
            risk, kl = margin_losses(scores, y, 0).mean(), jnp.vdot(w, w) / 2
            if cost is None:
                return Claim(n=len(y)).objective(Evidence(risk, kl), _DELTA)
            return risk + kl / (cost * len(y))  # Catoni's bound increases with this

        fit = minimize(objective, start, steps=100, tol=3e-3)
        return fit.params, fit.value

    return jax.vmap(run)(*runs)


def svm(gram: np.ndarray, y: np.ndarray, C: float) -> tuple[np.ndarray, float]:
    """The coefficients αᵢyᵢ and the intercept of the usual SVM."""
    if abs(y.sum()) == len(y):
        return np.zeros(len(y)), float(y[0])
    return _libsvm(SVC(C=C), gram, y, None)


def prior_svm(gram: np.ndarray, y: np.ndarray, g: np.ndarray, C: float) -> np.ndarray:
    """The αᵢyᵢ of the v that minimises ½‖v‖² + C·Σ hinge(v + w), where w has the scores `g`."""
    # Two rows at the origin, of opposite labels and too costly to get wrong, pin the bias to 0.
    signs, margins = np.append(y, [1, -1]), np.append(1 - y * g, [0, 0])
    weights = np.append(np.ones(len(y)), [2 * len(y)] * 2)
    model = SVR(C=C, epsilon=_TUBE, tol=_TOLERANCE)
    return _libsvm(model, np.pad(gram, (0, 2)), signs * (margins + _TUBE), weights)[0][:-2]


def eta_prior_svm(
    gram: np.ndarray, y: np.ndarray, g: np.ndarray, C: float
) -> tuple[np.ndarray, float]:
    """The αᵢyᵢ of v, and η, that minimise ½‖v‖² + C·Σ hinge(v + ηw), where w has the scores `g`."""
    # Divided by gᵢ, a row's score is ⟨v, φᵢ/gᵢ⟩ + η, so that η is an ordinary bias.
    unit = np.median(abs(g)) or 1.0
    g = np.copysign(np.maximum(abs(g) / unit, _SMALLEST_SCORE), g)
    signs = y * np.sign(g)
    if abs(signs.sum()) == len(y):  # w is never wrong, or never right: v is not needed
        return np.zeros(len(y)), signs[0] / (unit * abs(g).min())
    model = SVR(C=C, epsilon=_TUBE, tol=_TOLERANCE)
    coefficients, eta = _libsvm(model, gram / np.outer(g, g), signs * (1 / abs(g) + _TUBE), abs(g))
    return coefficients / g, eta / unit


def _libsvm(
    model: Any, gram: np.ndarray, targets: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray, float]:
    """Fit a libsvm model to a kernel's matrix, and return each row's coefficient and the bias."""
    model.set_params(kernel="precomputed", max_iter=max(100_000, 20 * len(gram)))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(gram, targets, sample_weight=weights)
    coefficients = np.zeros(len(gram))
    coefficients[model.support_] = model.dual_coef_[0]
    return coefficients, float(model.intercept_[0])
