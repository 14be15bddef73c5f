"""Kernel ridge priors for the estimators, and training of the posterior mean's offset.

A prior is the kernel ridge regression of a target, or of each class against the rest. That
classifies as well as an SVM, one factorisation serves all classes, and its leave-one-out
predictions have a closed form. Whole groups are left out, so that a subject cannot predict itself.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import linalg

from pbjax._jaxpr.compilation import jit_by_size
from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import blocks, capacity
from pbjax.certificates import Evidence
from pbjax.models._encoding import Encoder, Inputs
from pbjax.models._fitting import pad_to
from pbjax.models._kernels import Kernel
from pbjax.models.linear._expansion import Basis, Expansion
from pbjax.models.linear._losses import leads
from pbjax.problems import Problem, Rows

LANDMARKS, MOST_ROWS = 4000, 100_000
_LINEAR = ("range", "standard")  # the scalings under which a model stays linear in the columns
SCALINGS = {"rbf": (*_LINEAR, "log"), "poly": _LINEAR, "linear": _LINEAR}
_GAMMAS = {"rbf": 2.0 ** np.arange(-6, 7), "poly": 2.0 ** np.arange(-4, 3), "linear": np.ones(1)}
_PENALTIES = np.logspace(-3, 2, 11)
_ROUNDS = {"rbf": 15, "poly": 15, "linear": 100}
_TUNING_ROWS, _ESTIMATING_ROWS, _SHIFT_LANDMARKS = 1200, 4000, 256
_CELLS_IN_MEMORY = 50_000_000


class Setting(NamedTuple):
    """The scaling, kernel and penalty of a prior."""

    encoder: Encoder
    kernel: Kernel
    penalty: float


class Classifier(NamedTuple):
    """A ridge classifier scaled to a typical margin of 1, with its leave-out and training error."""

    mean: Expansion
    classes: np.ndarray
    setting: Setting
    left_out_error: float
    training_error: float


def tune_classifier(rows: Rows, classes: int, encoders: Sequence[Encoder], kernel: str) -> Setting:
    """Pick the scaling, kernel and penalty with the best leave-out margins on a subsample."""
    labels = (few := rows.thinned(_TUNING_ROWS)).data[1]

    def shortfall(scores: np.ndarray) -> np.ndarray:
        return np.clip(1 - leads(scores, labels) / 2, 0, 4) ** 2

    return _best_setting(few, 2 * np.eye(classes)[labels] - 1, shortfall, encoders, kernel)[0]


def fit_classifier(rows: Rows, classes: np.ndarray, setting: Setting) -> Classifier:
    """Regress each class against the rest, and refine that towards the squared hinge loss.

    The refinement lets the targets follow any score beyond ±1. It is accelerated descent, at no
    further factorisation. A few rounds land between least squares and an SVM, and often beat both.
    """
    signs = 2 * np.eye(len(classes))[rows.data[1]] - 1
    basis, factor, plain, features = _least_squares(rows, signs, setting)
    weights = ahead = plain
    for step in range(_ROUNDS[setting.kernel.name] if len(features) == len(rows) else 0):
        moments = features.T @ (signs * np.maximum(1, signs * (features @ ahead)))
        previous, weights = weights, linalg.cho_solve((factor, True), moments, check_finite=False)
        ahead = weights + step / (step + 3) * (weights - previous)

    # The errors are those of plain ridge: targets that have moved leak a row into its neighbours'.
    few = rows.take(slice(min(len(features), _ESTIMATING_ROWS)))
    features, signs, labels = features[: len(few)], signs[: len(few)], few.data[1]
    scores = features @ plain
    roots = linalg.blas.dtrsm(1.0, factor, features.T, lower=True, overwrite_b=True).T
    left_out = _left_out(signs - scores, few, roots, lambda r: np.eye(r.shape[1]) - r @ r.mT)
    lead = leads(signs - left_out, labels)
    error = float(few.weights @ (lead <= 0) * few.n + 0.5) / (few.n + 1)
    mean = basis.expansion(weights / np.clip(np.median(abs(lead)), 1e-3, 2))
    return Classifier(mean, classes, setting, error, few.weights @ (leads(scores, labels) <= 0))


def fit_regressor(rows: Rows, power: int, kernel: str) -> tuple[Expansion, float, np.ndarray]:
    """Tune kernel ridge regression by its leave-one-out |error|^`power`, and fit it.

    Returns:
        The regression of the targets less their mean, that mean, and the left-out loss of each
        example that it was tuned on.
    """
    offset, few = float(rows.weights @ rows.data[1]), rows.thinned(_TUNING_ROWS)
    targets, shown = few.data[1][:, None] - offset, rows.thinned(LANDMARKS).data[0]
    encoders = [Encoder.learn(shown, scaling) for scaling in SCALINGS[kernel]]
    setting, losses = _best_setting(
        few, targets, lambda values: abs(values - targets)[:, 0] ** power, encoders, kernel
    )
    basis, _, weights, _ = _least_squares(rows, rows.data[1][:, None] - offset, setting)
    return basis.expansion(weights), offset, np.bincount(groups_of(few), losses) / few.members[2]


def groups_of(rows: Rows) -> np.ndarray:
    """Each row's group. Without groups, each row is its own."""
    return np.arange(len(rows)) if rows.groups is None else rows.groups


def _best_setting(
    rows: Rows,
    targets: np.ndarray,
    cost: Callable[[np.ndarray], np.ndarray],
    encoders: Sequence[Encoder],
    name: str,
) -> tuple[Setting, np.ndarray]:
    """Tune ridge regression by leave-one-out `cost`. Return the best `Setting` and each row's cost.

    The encoder is picked at the middle kernel width. Wider and narrower kernels are then tried for
    as long as the cost falls, each with every penalty.
    """
    kernels = [Kernel(name, gamma) for gamma in _GAMMAS[name].tolist()]

    @functools.cache
    def tried(encoder: int, width: int) -> tuple[float, float, int, int, np.ndarray]:
        points, found = encoders[encoder](rows.data[0]), []
        values, vectors = np.linalg.eigh(kernels[width](points, points))
        spectra = 1 / (1 + np.maximum(values, 0) / _PENALTIES[:, None])  # those of I − H
        missed = np.tensordot(spectra[..., None] * (vectors.T @ targets), vectors, (1, 1)).mT
        for penalty, kept, residuals in zip(_PENALTIES.tolist(), spectra, missed, strict=True):
            left_out = _left_out(residuals, rows, vectors, lambda v, k=kept: (v * k) @ v.mT)
            each = cost(targets - left_out)
            found.append((rows.weights @ each, penalty, encoder, width, each))
        return min(found)

    middle = len(kernels) // 2
    best = first = min(tried(encoder, middle) for encoder in range(len(encoders)))
    for widths in (range(middle + 1, len(kernels)), range(middle - 1, -1, -1)):
        last = first
        for width in widths:
            if not (found := tried(first[2], width))[0] < last[0]:
                break
            last, best = found, min(best, found)
    _, penalty, encoder, width, each = best
    return Setting(encoders[encoder], kernels[width], penalty), each


def _least_squares(
    rows: Rows, targets: np.ndarray, setting: Setting
) -> tuple[Basis, np.ndarray, np.ndarray, np.ndarray]:
    """Solve kernel ridge regression in a Nyström basis.

    Returns the basis, the Cholesky factor of FᵀF + penalty·I for the features F, the weights, and
    the first rows of F, as many as are held in memory at once.
    """
    encoder, kernel, penalty = setting
    basis = Basis.spanning(kernel, encoder(rows.thinned(LANDMARKS).data[0]), encoder)
    gram, moments = np.zeros((len(basis), len(basis)), order="F"), 0.0
    parts = list(blocks(len(rows), _CELLS_IN_MEMORY // max(basis.landmarks.shape)))
    for part in reversed(parts):  # so that the first block stays in memory
        features = basis.coordinates(encoder(rows.data[0][part]))
        linalg.blas.dsyrk(1.0, features.T, 1.0, gram, lower=True, overwrite_c=True)  # adds FᵀF
        moments += features.T @ targets[part]
    gram[np.diag_indices(len(gram))] += penalty + 1e-13 * gram.trace()
    factor = linalg.cholesky(gram, lower=True, overwrite_a=True, check_finite=False)
    return basis, factor, linalg.cho_solve((factor, True), moments, check_finite=False), features


def _left_out(
    residuals: np.ndarray, rows: Rows, vectors: np.ndarray, block: Callable[..., np.ndarray]
) -> np.ndarray:
    """The ridge residuals that each group of rows would have if it were left out of the fit.

    They solve (I − H)·left_out = residuals, with the hat matrix H restricted to the group's rows.
    `block(vectors[rows])` must give that submatrix of I − H, for a stack of equal-sized groups.
    """
    sizes, left_out = rows.members[2][groups_of(rows)], np.empty(residuals.shape)
    for size in np.unique(sizes):
        members = np.flatnonzero(sizes == size).reshape(-1, size)
        matrices = block(vectors[members]) + 1e-10 * np.eye(size)
        left_out[members] = np.linalg.solve(matrices, residuals[members])
    return left_out


def best_shift(
    prior: Expansion, inputs: Inputs, columns: Sequence[np.ndarray], goal: Any, n: int, delta: float
) -> Expansion:
    """Minimise a bound over the posterior's mean, and return that mean less the prior's.

    The covariance stays I. The shift lies in the span of the first few `inputs`' kernel features.

    Args:
        columns: Per-input arrays for `goal`, such as labels. Zero padding must count for nothing.
        goal: A pytree with `bound()`, and `evidence(shifts, *columns)`, where `shifts` are the
            changes in the scores, in standard deviations of the posterior's noise.
    """
    points = prior.points(inputs)
    basis = Basis.spanning(prior.kernel, points[:_SHIFT_LANDMARKS], prior.encoder)
    tall, wide = capacity(len(points), 512), capacity(len(basis), 64)
    features = basis.coordinates(points) / np.sqrt(prior.kernel.diagonal(points))[:, None]
    features, columns = pad_to(features, tall, wide), [pad_to(x, tall) for x in columns]
    start = np.zeros((wide, prior.coefficients.shape[1]))
    with float64():
        return basis.expansion(np.asarray(_trained(start, features, columns, goal, n, delta)))


@jit_by_size(10_000)
def _trained(start: Array, features: Array, columns: Any, goal: Any, n: Any, delta: Any) -> Array:
    def measure(w: Array) -> Evidence:
        return dataclasses.replace(goal.evidence(features @ w, *columns), kl=jnp.vdot(w, w) / 2)

    problem = Problem.from_statistics(measure, None, n=n, bound=goal.bound(), delta=delta)
    return problem.train(start, steps=150, tol=1e-4).params
