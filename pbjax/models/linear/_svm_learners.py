"""Every learner of `svm_grid`, trained for every width, cost and intercept.

libsvm solves the SVM, the prior-SVM and the η-prior SVM. Its classifier asks every row for a margin
of 1. Its regressor takes a target for each row, and with a tube so wide that only one wall is ever
touched, it asks each row for a margin of its own. That covers both priors. Any solution gives a
valid certificate, so the iterations are capped.

The other two learners descend a bound: Catoni's, which gives the probit SVM, and the kl bound.
"""

import dataclasses
import functools
import warnings
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVC, SVR

from pbjax.certificates._claim import Claim, Evidence
from pbjax.models._sample import Sample
from pbjax.models.linear._descent import descend
from pbjax.models.linear._expansion import Basis, Expansion
from pbjax.models.linear._kernels import AnyKernel, KernelList
from pbjax.models.linear._losses import margin_losses
from pbjax.models.linear._ridge import ridge_weights

PRIOR_LEARNERS = ("prior-svm", "eta-prior-svm")
MINIMISERS = ("probit", "kl")
LEARNERS = ("svm", *PRIOR_LEARNERS, *MINIMISERS)
_DELTA = 0.05  # it barely moves the minimiser, and any posterior may be certified at any δ
_TUBE = 1e7
_SMALLEST_SCORE = 1e-3


@dataclasses.dataclass(frozen=True)
class Solutions:
    """An expansion for each width, whose functions run over the costs and the intercepts.

    Its tables have the axes of `shape`: width, cost and intercept.
    """

    expansions: list[Expansion]
    points: np.ndarray
    shape: tuple[int, int, int]

    @functools.cached_property
    def squared_norms(self) -> np.ndarray:
        return self._table(f.squared_norms() for f in self.expansions)

    @property
    def norms(self) -> np.ndarray:
        """The lengths of the weight vectors, rounded up. A length of 0 is given as 1."""
        return np.sqrt(np.where(self.squared_norms > 0, self.squared_norms, 1))

    @functools.cached_property
    def unit_scores(self) -> np.ndarray:
        """The standard scores of weight vectors of length 1, with a last axis for the rows."""
        scores = [np.moveaxis(f.scores(self.points, standard=True), 0, -1) for f in self.expansions]
        return np.array(scores) / self.norms[..., None]

    def cosines(self, other: "Solutions") -> np.ndarray:
        pairs = zip(self.expansions, other.expansions, strict=True)
        return np.clip(
            self._table(f.inner(g) for f, g in pairs) / (self.norms * other.norms), -1, 1
        )

    def _table(self, by_width: Iterable[np.ndarray]) -> np.ndarray:
        return np.array([np.broadcast_to(values, self.shape[1:]) for values in by_width])


@dataclasses.dataclass(frozen=True)
class Learner:
    """A learner and its lists.

    Attributes:
        sample: The kernels' points, labelled −1 or +1.
        cut: The number of its first rows that may make a prior.
    """

    name: str
    kernels: KernelList
    sample: Sample
    cut: int
    costs: np.ndarray
    intercepts: np.ndarray
    restarts: int
    landmarks: int
    seed: int

    @functools.cached_property
    def posteriors(self) -> Solutions:
        """The solutions on all rows."""
        if self.name in PRIOR_LEARNERS:
            return self._solutions(map(self._from_prior, self.priors.expansions))
        return self._solutions(self._train(k, self.sample) for k in self.kernels)

    @functools.cached_property
    def priors(self) -> Solutions:
        """The solutions on the first rows alone."""
        seen, _ = self.sample.cut(self.cut)
        return self._solutions(self._train(k, seen) for k in self.kernels)

    def means(self, rows: np.ndarray) -> Solutions:
        """The mean of y·φ(x) over these rows."""
        points, y = self.sample.inputs[rows], self.sample.labels[rows]
        coefficients, bias = y[:, None, None] / len(y), self.intercepts**2 * y.mean()
        return self._solutions(
            Expansion(kernel, points, coefficients, bias, self.intercepts)
            for kernel in self.kernels
        )

    def _solutions(self, expansions: Iterable[Expansion]) -> Solutions:
        shape = len(self.kernels.widths), len(self.costs), len(self.intercepts)
        return Solutions(list(expansions), self.sample.inputs, shape)

    def _train(self, kernel: AnyKernel, sample: Sample) -> Expansion:
        if self.name in MINIMISERS:
            return self._descend(kernel, sample)
        gram = kernel(sample.inputs, sample.inputs)
        alphas, biases = zip(*(svm(gram, sample.labels, C) for C in self.costs), strict=True)
        coefficients, bias = np.transpose(alphas)[..., None], np.array(biases)[:, None]
        return Expansion(kernel, sample.inputs, coefficients, bias, self.intercepts)

    def _from_prior(self, prior: Expansion) -> Expansion:
        """The prior's function, scaled, plus a correction learned from the other rows."""
        _, rest = self.sample.cut(self.cut)
        gram, scores = prior.kernel(rest.inputs, rest.inputs), prior.scores(rest.inputs)[..., 0]
        scales = np.ones((len(self.costs), len(self.intercepts)))
        alphas = np.empty((rest.n, *scales.shape))
        for i, j in np.ndindex(scales.shape):
            problem = gram + self.intercepts[j] ** 2, rest.labels, scores[:, i]
            if self.name == "prior-svm":
                alphas[:, i, j] = prior_svm(*problem, eta=1.0, C=self.costs[i])
            else:
                alphas[:, i, j], scales[i, j] = eta_prior_svm(*problem, C=self.costs[i])
        bias = self.intercepts**2 * alphas.sum(axis=0)
        return prior.times(scales).plus(Expansion(prior.kernel, rest.inputs, alphas, bias))

    def _descend(self, kernel: AnyKernel, sample: Sample) -> Expansion:
        """All costs, intercepts and restarts advance together, in float32."""
        basis = _basis_near_boundary(kernel, sample, self.landmarks)
        features = basis.padded_coordinates(sample.inputs, self.landmarks)
        starts = np.random.default_rng(self.seed).normal(
            size=(self.restarts, features.shape[1] + 1)
        )
        starts[0] = 0
        starts = starts * 5 / np.sqrt(len(basis) + 1)
        shape = len(self.costs), len(self.intercepts), self.restarts
        cost, intercept, restart = np.indices(shape).reshape(3, -1)
        settings = {"intercept": self.intercepts[intercept]}
        if self.name == "probit":
            settings["cost"] = self.costs[cost]
        diagonal, y = np.float32(kernel.diagonal(sample.inputs)), np.float32(sample.labels)
        means, values = descend(
            Partial(_objective, diagonal, y),
            basis,
            features.astype(np.float32),
            starts[restart].astype(np.float32),
            steps=100,
            tol=3e-3,
            settings=settings,
            together=True,
        )
        best = np.nanargmin(values.reshape(shape), axis=-1)
        return means.pick(np.ravel_multi_index((*np.indices(best.shape), best), shape))


def _basis_near_boundary(kernel: AnyKernel, sample: Sample, most: int) -> Basis:
    """The solution is a sum over the rows near its boundary, and least squares can find those."""
    points = sample.inputs
    basis = Basis.spanning(kernel, points[:most])
    if len(points) <= most or len(basis) < most // 2:
        return basis
    features = np.column_stack([basis.coordinates(points), np.ones(len(points))])
    penalty = np.vdot(features, features) / len(points)
    scores = features @ ridge_weights(features, sample.labels, float(penalty))
    return Basis.spanning(kernel, points[np.argsort(abs(scores))[:most]])


def _objective(
    diagonal: Array,
    y: Array,
    scores: Array,
    kl: Array,
    intercept: Array,
    cost: Array | None = None,
) -> Array:
    """The probit SVM's objective at a cost, and without one the kl bound's."""
    spreads = jnp.sqrt(jnp.maximum(diagonal + intercept**2, 1e-30))
    risk = margin_losses(scores / spreads, y, 0).mean()
    if cost is None:
        return Claim(n=len(y)).objective(Evidence(risk, kl), _DELTA)
    return risk + kl / (cost * len(y))  # Catoni's bound increases with this


def svm(gram: np.ndarray, y: np.ndarray, C: float) -> tuple[np.ndarray, float]:
    """The coefficients αᵢyᵢ and the intercept of the usual SVM."""
    if abs(y.sum()) == len(y):
        return np.zeros(len(y)), float(y[0])
    return _libsvm(SVC(C=C), gram, y, None)


def prior_svm(
    gram: np.ndarray, y: np.ndarray, g: np.ndarray, eta: float, C: float, tol: float = 1e-3
) -> np.ndarray:
    """The αᵢyᵢ of u − ηw, where u minimises ½‖u − ηw‖² + C·Σ hinge and w scores the rows by `g`."""
    # Two rows at the origin, of opposite labels and too costly to get wrong, pin the bias to 0.
    signs, margins = np.append(y, [1, -1]), np.append(1 - eta * y * g, [0, 0])
    weights = np.append(np.ones(len(y)), [2 * len(y)] * 2)
    model = SVR(C=C, epsilon=_TUBE, tol=tol)
    return _libsvm(model, np.pad(gram, (0, 2)), signs * (margins + _TUBE), weights)[0][:-2]


def eta_prior_svm(
    gram: np.ndarray, y: np.ndarray, g: np.ndarray, C: float, tol: float = 1e-3
) -> tuple[np.ndarray, float]:
    """The αᵢyᵢ of v, and η, that minimise ½‖v‖² + C·Σ hinge of v + ηw."""
    # Divided by gᵢ, a row's score is ⟨v, φᵢ/gᵢ⟩ + η, so that η is an ordinary bias.
    unit = np.median(abs(g)) or 1.0
    g = np.copysign(np.maximum(abs(g) / unit, _SMALLEST_SCORE), g)
    signs = y * np.sign(g)
    if abs(signs.sum()) == len(y):  # w is never wrong, or never right: v is not needed
        return np.zeros(len(y)), signs[0] / (unit * abs(g).min())
    model = SVR(C=C, epsilon=_TUBE, tol=tol)
    coefficients, eta = _libsvm(model, gram / np.outer(g, g), signs * (1 / abs(g) + _TUBE), abs(g))
    return coefficients / g, eta / unit


def _libsvm(
    model: Any, gram: np.ndarray, targets: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray, float]:
    model.set_params(kernel="precomputed", max_iter=max(100_000, 20 * len(gram)))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(gram, targets, sample_weight=weights)
    coefficients = np.zeros(len(gram))
    coefficients[model.support_] = model.dual_coef_[0]
    return coefficients, float(model.intercept_[0])
