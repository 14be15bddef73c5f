"""Density estimates with certificates: by co-clustering on a grid, and by Gaussian kernels.

On a grid, q(x₁, x₂) = p₁(x₁)·p₂(x₂)·E lift(c₁, c₂), over the items' random clusters. By Jensen's
inequality its log-loss is at most E(−ln p₁) + E(−ln p₂) + E(−ln lift). Each of those is a mean over
a finite alphabet, which `finite_alphabet` bounds although the sample chose the losses.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.spatial.distance import cdist
from scipy.special import rel_entr

from pbjax import bounds
from pbjax._numerics.arrays import on_host, one_key
from pbjax._numerics.checks import FINITE, NON_NEGATIVE, POSITIVE, WHOLE, count, require, scalar
from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import blocks
from pbjax._rows import Counted, Rows, column_names, in_order
from pbjax._rows.splitting import row_hashes
from pbjax.bounds import alphabet_radius
from pbjax.certificates import PRODUCTS, Certificate, Claim, Evidence, Ledger, Quantity, combine
from pbjax.divergences import clustering_kl
from pbjax.models import _tallies
from pbjax.models._counts import require_listed, require_uncopied, without_groups
from pbjax.models._tallies import LEAST_PROBABILITY, EntryLayout, checked_pairs
from pbjax.predictors import Predictor
from pbjax.problems import WithCertificate
from pbjax.storage import Stored, require_match

__all__ = ["GridDensity", "alphabet_radius", "certify_kde", "fit_grid_density"]

_BETAS = 2.0 ** np.arange(-6, 3)
_SMOOTHINGS = np.geomspace(1e-7, 1e3, 41)
_MOST_ITEMS, _DISTANCES_AT_ONCE = 10**7, 2**21
_LOG_ERROR = 1e-10  # in nats; `log_prob` is never further than this from the exact logarithm
_ASSUMPTIONS = (
    "The rows are independent draws from the distribution that is estimated.",
    "The shape and the numbers of clusters were fixed without them, but for the choices charged.",
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GridDensity(WithCertificate, Stored, format="pbjax density"):
    """A co-clustering estimate of the joint distribution of discrete variables, never zero.

    Attributes:
        marginals: For each axis, the smoothed frequency of each item.
        assignments: For each axis, each item's probability of each cluster.
        lift: For each cell, how much likelier it is than if the axes were independent.
        certificate: The bound on the true mean of −`log_prob`, in nats.
        columns: The names that the axes had, by which a new table's are matched, or None.
    """

    marginals: tuple[np.ndarray, ...]
    assignments: tuple[np.ndarray, ...]
    lift: np.ndarray
    certificate: Certificate
    columns: tuple[str, ...] | None = None

    def log_prob(self, pairs: Any) -> np.ndarray:
        """The log-probability of each row of `pairs`, which has an item index for each axis."""
        pairs = checked_pairs(in_order(pairs, self.columns), tuple(map(len, self.marginals)))
        lift = _tallies.expected_cells(self.assignments, self.lift[..., None], pairs)[:, 0]
        return np.log(lift) + sum(np.log(p[pairs[:, k]]) for k, p in enumerate(self.marginals))

    def _check_loaded(self) -> None:
        shapes = [*zip(map(len, self.marginals), self.lift.shape, strict=True)]
        require_match(shapes == [side.shape for side in self.assignments], "clusters and cells")
        for rows in (*self.marginals, *self.assignments):
            require("probabilities", rows.sum(axis=-1), WHOLE)
        require("a trial density", self.log_prob([[0] * len(shapes)]), FINITE)


def fit_grid_density(
    pairs: Any,
    *,
    key: Array,
    shape: Sequence[int],
    n_clusters: Sequence[int],
    delta: float = 0.05,
    restarts: int = 3,
    steps: int = 30,
    choices: Mapping[str, int] | None = None,
) -> GridDensity:
    """Estimate how often items occur together, with the clusters that give the tightest bound.

    Args:
        pairs: For each draw, its position from 0 along each of two or more axes.
        key: The random key for the initial clusterings.
        shape: The number of items along each axis, known beforehand.
        n_clusters: The number of clusters along each axis.
        delta: The probability of failure, which the axes and the cells share equally.
        restarts: The number of random starts for each β, the weight of the fit against the KL.
        steps: The number of block updates in each run.
        choices: Anything else that was picked with this sample, such as `{"n_clusters": 5}`.
    """
    shape = _tallies.checked_sizes("shape", shape)
    if max(shape) > _MOST_ITEMS:
        raise ValueError(f"shape {shape} is past the limit of {_MOST_ITEMS:,} items on an axis")
    columns, clusters = column_names(pairs), _tallies.checked_clusters(n_clusters, len(shape))
    pairs = checked_pairs(pairs, shape)
    require_uncopied(row_hashes([pairs]), "pairs")
    for axis, size in enumerate(shape):
        remedy = "let shape count every possible item, or list them from other data"
        require_listed(pairs[:, axis], size, f"items of axis {axis}", remedy)
    restarts, steps, n = count("restarts", restarts), count("steps", steps), len(pairs)
    ledger = Ledger.of(delta, choices=choices).divided(len(shape) + 1)
    layout = EntryLayout.of(pairs, np.zeros(n), np.zeros((1, 1)), is_graph=False)  # one label
    marginals = [
        _Term.of(np.bincount(items, minlength=size) / n, np.ones(size), 1 / size, 0, n, ledger)
        for items, size in zip(pairs.T, shape, strict=True)
    ]

    def dependence(start: list[Array], beta: float) -> tuple[_Term, list[np.ndarray]]:
        """Train clusters from `start` to model the dependence between the axes.

        Returns the log-loss term for −ln(joint/product of marginals), and the cluster assignments.
        """
        rows = [np.asarray(side, np.float64) for side in _ascend(layout, start, beta, steps)]
        rows = [side / side.sum(axis=1, keepdims=True) for side in rows]
        with float64():
            joint, kl = jax.device_get(_measure_cells(layout, rows))
        shares = [term.ratio @ side for term, side in zip(marginals, rows, strict=True)]
        product = functools.reduce(np.multiply.outer, shares).ravel()
        return _Term.of(joint.ravel(), product, 1, float(kl), n, ledger), rows

    # A run starts from k-means on the direction of each item in the singular vectors.
    rng, axes = np.random.default_rng(on_host(one_key(key))), list(enumerate(clusters))
    sides = [_tallies.spectral_embedding(pairs, 1, shape, a, k, rng) for a, k in axes]
    sides = [side / (np.linalg.norm(side, axis=1, keepdims=True) + 1e-300) for side in sides]
    starts = (
        [np.eye(k)[_tallies.k_means(sides[a], k, rng)] + LEAST_PROBABILITY for a, k in axes]
        for _ in range(restarts)
    )
    runs = (dependence(x, float(beta)) for x in map(jax.device_put, starts) for beta in _BETAS)
    cells, rows = min(runs, key=lambda run: run[0].bound)
    terms = {f"axis {axis}": term for axis, term in enumerate(marginals)} | {"cells": cells}
    parts = {name: term.certify(n, ledger) for name, term in terms.items()}
    whole, ratios = Ledger.of(delta), tuple(term.ratio for term in marginals)
    total = combine("sum", parts, whole, "density", "log-loss", _ASSUMPTIONS, units="nats")
    return GridDensity(ratios, tuple(rows), cells.ratio.reshape(clusters), total, columns)


class _Term(NamedTuple):
    """One additive term of a density's log-loss: a mean of −ln `ratio` over finitely many symbols.

    Attributes:
        frequencies: Each symbol's share of the sample. A symbol is an item, or a tuple of clusters.
        ratio: The density's factor for each symbol: a marginal, or joint/product of marginals.
        kl: The KL of the posterior that maps rows to symbols.
        bound: The term's bound in nats, to compare fits. It has no allowance for rounding error.
    """

    frequencies: np.ndarray
    ratio: np.ndarray
    kl: float
    bound: float

    @staticmethod
    def of(frequencies: Any, unit: Any, flat: float, kl: float, n: int, ledger: Ledger) -> "_Term":
        """Build a log-loss term from the estimate `frequencies`/`unit`, with additive smoothing.

        It is mixed with the constant `flat`, in the proportion that gives the smallest bound.
        """
        with float64():
            ratio = frequencies / unit
            found = np.asarray(_smoothed_bounds(frequencies, ratio, flat, kl, ledger.delta(), n))
        smoothing = _SMOOTHINGS[found.argmin()]
        return _Term(frequencies, (ratio + smoothing * flat) / (1 + smoothing), kl, found.min())

    def certify(self, n: int, ledger: Ledger) -> Certificate:
        """Certify this term of the log-loss, on a sample of n draws."""
        losses, low, high = _scaled_losses(np.log(self.ratio))
        claim = Claim(
            n=n,
            bound=functools.partial(bounds.finite_alphabet, symbols=len(losses)),
            predictor=Predictor("density", uses="average"),
            quantity=Quantity("share of the log-loss", "nats", (float(low), float(high))),
            assumptions=_ASSUMPTIONS,
        )
        statistics = {"frequencies": self.frequencies, "losses": losses}
        return claim.certify(Evidence(self.frequencies @ losses, self.kl, statistics), ledger)


@jax.jit(static_argnums=5)
def _smoothed_bounds(frequencies: Any, ratio: Any, flat: Any, kl: Any, delta: Any, n: int) -> Array:
    """Bound the mean of −ln(smoothed `ratio`) per smoothing strength, in turn to save memory."""

    def bound(smoothing: Array) -> Array:
        losses, low, high = _scaled_losses(jnp.log((ratio + smoothing * flat) / (1 + smoothing)))
        scaled = bounds.finite_alphabet(frequencies, losses, kl, n, delta, symbols=len(losses))
        return low + (high - low) * scaled

    return lax.map(bound, _SMOOTHINGS)


def _scaled_losses(log_ratio: Any) -> tuple[Any, Any, Any]:
    """The losses −`log_ratio` mapped to [0, 1], and the two ends that they were mapped from."""
    losses = _LOG_ERROR - log_ratio
    low, high = losses.min() - 1e-3, losses.max()  # the range must not be empty
    return ((losses - low) / (high - low)).clip(max=1), low, high


@jax.jit
def _measure_cells(layout: EntryLayout, assignments: list[Array]) -> tuple[Array, Array]:
    """The expected share of the sample in each cell, and the KL of the assignments."""
    joint = _tallies.masses(layout, assignments)
    return joint / joint.sum(), jnp.stack([clustering_kl(side) for side in assignments]).sum()


@jax.jit
def _ascend(layout: EntryLayout, start: list[Array], beta: Array, steps: Array) -> list[Array]:
    """Maximise β·n·I − KL by block ascent, where I is the clusters' mutual information.

    I is convex in one axis's assignments, so maximising its tangent never lowers it.
    """

    def step(_: Array, before: list[Array]) -> list[Array]:
        assignments = list(before)
        for axis, rows in enumerate(before):
            tallies = layout.tallies(axis, assignments)
            joint = layout.masses_along(axis, tallies, assignments)
            joint = joint / joint.sum() + LEAST_PROBABILITY
            others = tuple(np.delete(range(joint.ndim), axis))
            # Of ln(joint/marginals), only the terms that vary with this axis's cluster matter.
            cell_losses = jnp.log(joint.sum(others, keepdims=True) / joint)
            costs = _tallies.cluster_costs(axis, tallies, cell_losses)
            assignments[axis] = _tallies.floored_softmax(jnp.log(rows.mean(axis=0)) - beta * costs)
        return assignments

    return lax.fori_loop(0, steps, step, start)


def certify_kde(
    X: Any,
    bandwidth: float,
    *,
    width: float,
    centres: Any = None,
    weights: Any = None,
    delta: float = 0.05,
    groups: str | None = None,
    choices: Mapping[str, int] | None = None,
) -> Certificate:
    """Bound how far the mean of N(x, bandwidth²·I), over the rows x, is from the true distribution.

    Distance is measured with the bumps exp(−‖x − z‖²/(2·width²)). By default it is the maximum mean
    discrepancy in that kernel, which takes time in the square of the rows. With `centres` it is the
    largest error in the mean of a bump around any of them.

    Args:
        X: The sample, with a row for each point. Its columns must not be scaled by the sample.
        bandwidth: As in scikit-learn's `KernelDensity`. It may be chosen with the sample for free.
        width: The width of the bumps, fixed beforehand.
        centres: A row for each z, fixed beforehand. Named columns are matched with those of `X`.
        weights: A posterior over the centres, for the average error in place of the largest. It may
            depend on the sample, and costs its KL from the uniform prior.
        delta: The probability of failure.
        groups: Only "independent", which vouches that equal rows are chance. Otherwise a sample
            that seems to hold copies gets the looser of the bounds on all and on distinct rows.
        choices: Anything else that was picked with the sample, such as `{"width": 3}`.

    Example:
        >>> X = np.random.default_rng(0).normal(size=1000)
        >>> print(f"{certify_kde(X, 0.25, width=1).bound:.2f}")
        0.10
    """
    names, X, width = column_names(X), _points("X", X), scalar("width", width, POSITIVE)
    with float64():
        rows = Rows(X, groups=without_groups(groups, "row"))
    X, blur = X / width, (scalar("bandwidth", bandwidth, NON_NEGATIVE) / width) ** 2
    require("X over width", X, FINITE)
    ledger = Ledger.of(delta, choices=choices)

    # The estimate is that from all rows. Its distance is measured from the rows that are counted.
    claim = Claim(n=len(X), predictor=Predictor("density"))
    if centres is None:
        if weights is not None:
            raise ValueError("weights are a posterior over centres, and there are none")
        own, mixed, smooth = _bump_means(X, X, (0, blur, 2 * blur))
        quantity = Quantity("maximum mean discrepancy", range=(0.0, math.sqrt(2)))
        claim, fixed = claim.but(bound=bounds.mmd, quantity=quantity), "The kernel's width"

        def measure(counted: Counted) -> Evidence:
            sample = X[counted.rows]
            among = own if counted.n == len(X) else _bump_means(sample, sample, (0,))
            # The means cancel, and a root would magnify their error. So it is added before that.
            square = among.mean() - 2 * counted.mean(mixed) + smooth.mean() + PRODUCTS.absolute
            return Evidence(min(1.0, math.sqrt(square / 2)))
    else:
        centres = _points("centres", in_order(centres, names), X.shape[1]) / width
        (estimated,), size = _bump_means(centres, X, (blur,)), len(centres)
        posterior = None if weights is None else _posterior(weights, size)
        quantity = Quantity("largest bump error" if weights is None else "average bump error")
        claim = claim.but(bound=bounds.discrepancy, quantity=quantity, rounding=PRODUCTS)
        fixed = f"The list of {size:,} centres, like the width"

        def measure(counted: Counted) -> Evidence:
            errors = abs(_bump_means(centres, X[counted.rows], (0,))[0] - estimated)
            if posterior is None:
                # The bound holds for the posterior on the bump whose true error is largest.
                return Evidence(errors.max(), math.log(size))
            return Evidence(posterior @ errors, max(0.0, rel_entr(posterior, 1 / size).sum()))

    fixed += f", {width:g}, was fixed without those rows, but for the choices charged."
    claim = claim.but(assumptions=(*rows.assumptions, fixed))
    return rows.certified(lambda counted: claim.but(n=counted.n).certify(measure(counted), ledger))


def _bump_means(centres: np.ndarray, X: np.ndarray, blurs: tuple[float, ...]) -> np.ndarray:
    """The mean over `X` of exp(−‖x − centre‖²/2), with noise of each variance in `blurs`."""
    found, size = np.empty((len(blurs), len(centres))), max(1, _DISTANCES_AT_ONCE // len(X))
    for rows in blocks(len(centres), size):
        halves = cdist(centres[rows], X, "sqeuclidean") / 2
        for means, blur in zip(found, blurs, strict=True):
            height = (1 + blur) ** (-X.shape[1] / 2)
            means[rows] = height * np.exp(-halves / (1 + blur)).mean(axis=1)
    return found


def _points(name: str, given: Any, columns: int | None = None) -> np.ndarray:
    require(name, given, FINITE)
    points = np.asarray(given, np.float64)
    points = points[:, None] if points.ndim == 1 else points
    if points.ndim != 2 or not points.size or points.shape[1] != (columns or points.shape[1]):
        raise ValueError(f"{name} must have shape (points, {columns or 'd'}), got {points.shape}")
    return points


def _posterior(weights: Any, size: int) -> np.ndarray:
    require("weights", weights, NON_NEGATIVE)
    if np.shape(weights) != (size,):
        raise ValueError(f"weights needs one for each of {size} centres, got {np.shape(weights)}")
    weights = np.asarray(weights, np.float64)
    return weights / scalar("the sum of weights", weights.sum(), POSITIVE)
