"""The co-clustering density estimator, and the certificate of its log-loss.

The estimate is q(x₁, x₂) = p₁(x₁)·p₂(x₂)·E lift(c₁, c₂), over the items' random clusters. By
Jensen its log-loss is at most E(−ln p₁) + E(−ln p₂) + E(−ln lift). Each of those is a mean over a
finite alphabet, which `finite_alphabet` bounds although the sample chose the losses.

The clusters maximise β·n·I − KL, with I the information between the axes' clusters. That is convex
in one axis's assignments, so maximising its tangent never lowers it.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbjax import bounds
from pbjax._numerics.arrays import on_host, one_key
from pbjax._numerics.checks import FINITE, count, require
from pbjax._numerics.precision import float64
from pbjax._rows import column_names, in_order
from pbjax._rows.splitting import row_hashes
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._claim import Claim, Evidence, Quantity
from pbjax.certificates._composite import combine
from pbjax.divergences._clustering import clustering_kl
from pbjax.models._counts import require_listed, require_uncopied
from pbjax.models.coclustering._block_updates import LEAST_PROBABILITY, floored_softmax
from pbjax.models.coclustering._estimator import expected_cells
from pbjax.models.coclustering._initial_clusterings import cell_shape, k_means, spectral_embedding
from pbjax.models.coclustering._ratings import checked_pairs, checked_sizes
from pbjax.models.coclustering._tallies import Runs, cluster_costs, sum_by_cell
from pbjax.predictors import Predictor
from pbjax.problems import WithCertificate
from pbjax.storage import (
    Stored,
    require_match,
)

_BETAS = 2.0 ** np.arange(-6, 3)
_SMOOTHINGS = np.geomspace(1e-7, 1e3, 41)
_MOST_ITEMS = 10**7
_LOG_ERROR = 1e-10  # in nats; `log_prob` is never further than this from the exact logarithm
_ASSUMPTIONS = (
    "The rows are independent draws from the distribution that is estimated.",
    "The shape and the numbers of clusters were fixed without them, but for the choices charged.",
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GridDensity(WithCertificate, Stored, format="pbjax density"):
    """A distribution over a grid, which gives every point a positive probability.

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
        """The log of the probability of each row of positions."""
        pairs = checked_pairs(in_order(pairs, self.columns), tuple(map(len, self.marginals)))
        lift = expected_cells(self.assignments, self.lift[..., None], pairs)[:, 0]
        return np.log(lift) + sum(
            np.log(p[x]) for p, x in zip(self.marginals, pairs.T, strict=True)
        )

    def _check_loaded(self) -> None:
        shapes = [*zip(map(len, self.marginals), self.lift.shape, strict=True)]
        require_match(shapes == [side.shape for side in self.assignments], "clusters and cells")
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
        key: The source of the starts.
        shape: The number of items along each axis, known beforehand.
        n_clusters: The number of clusters along each axis.
        delta: The probability of failure, which the axes and the cells share equally.
        restarts: The number of starts for each β.
        steps: The number of block updates in each run.
        choices: Anything else that was picked with this sample, such as `{"n_clusters": 5}`.
    """
    shape = checked_sizes("shape", shape)
    if max(shape) > _MOST_ITEMS:
        raise ValueError(f"shape {shape} is past the limit of {_MOST_ITEMS:,} items on an axis")
    columns, clusters = column_names(pairs), cell_shape(n_clusters, len(shape))
    pairs = checked_pairs(pairs, shape)
    require_uncopied(row_hashes([pairs]), "pairs")
    for axis, size in enumerate(shape):
        remedy = "let shape count every possible item, or list them from other data"
        require_listed(pairs[:, axis], size, f"items of axis {axis}", remedy)
    restarts, steps, n = count("restarts", restarts), count("steps", steps), len(pairs)
    whole = Ledger.of(delta)
    ledger = Ledger.of(delta, choices=choices).divided(len(shape) + 1)

    def marginal(items: np.ndarray, size: int) -> _Term:
        frequencies = np.bincount(items, minlength=size) / n
        return _best_smoothing(frequencies, np.full(size, 1 / size), np.ones(size), 0, n, ledger)

    def dependence(found: list[Array]) -> tuple[_Term, list[np.ndarray]]:
        """The cells' term, and these assignments as exact distributions."""
        rows = [np.asarray(side, np.float64) for side in found]
        rows = [side / side.sum(axis=1, keepdims=True) for side in rows]
        with float64():
            joint = np.asarray(_cell_frequencies(axes, rows))
            kl = float(_clusters_kl(rows))
        shares = [term.ratio @ side for term, side in zip(marginals, rows, strict=True)]
        product = functools.reduce(np.multiply.outer, shares).ravel()
        return _best_smoothing(joint.ravel(), product, product, kl, n, ledger), rows

    marginals, axes = list(map(marginal, pairs.T, shape)), _runs_by_axis(pairs)
    starts = _starts(pairs, shape, clusters, np.random.default_rng(on_host(one_key(key))))
    runs = (
        _ascend(axes, start, float(beta), steps)
        for start in itertools.islice(starts, restarts)
        for beta in _BETAS
    )
    cells, rows = min(map(dependence, runs), key=lambda pair: pair[0].bound)
    terms = {f"axis {axis}": term for axis, term in enumerate(marginals)} | {"cells": cells}
    parts = {name: _certify(term, n, ledger) for name, term in terms.items()}
    certificate = combine(
        "sum",
        parts,
        whole,
        predictor="density",
        quantity="log-loss",
        assumptions=_ASSUMPTIONS,
        units="nats",
    )
    ratios = tuple(term.ratio for term in marginals)
    return GridDensity(ratios, tuple(rows), cells.ratio.reshape(clusters), certificate, columns)


class _Term(NamedTuple):
    """One of the parts of the log-loss: a mean of −ln `ratio` over a finite alphabet.

    Attributes:
        frequencies: Each symbol's share of the sample.
        ratio: The estimate's factor for each symbol: a marginal probability, or a cell's lift.
        kl: That of the posterior which maps rows to symbols.
        bound: The term's bound in nats, not rounded outward, by which terms are compared.
    """

    frequencies: np.ndarray
    ratio: np.ndarray
    kl: float
    bound: float


@jax.jit
def _clusters_kl(assignments: list[Array]) -> Array:
    return jnp.stack([clustering_kl(side) for side in assignments]).sum()


def _best_smoothing(
    frequencies: np.ndarray, base: np.ndarray, unit: np.ndarray, kl: float, n: int, ledger: Ledger
) -> _Term:
    """The frequencies, mixed with as much of `base` as the bound likes best, over `unit`."""
    with float64():
        found = np.asarray(_smoothed_bounds(frequencies, base, unit, kl, ledger.delta(), n))
    ratio = _smoothed_ratio(frequencies, base, unit, _SMOOTHINGS[found.argmin()])
    return _Term(frequencies, ratio, kl, float(found.min()))


def _smoothed_ratio(frequencies: Any, base: Any, unit: Any, smoothing: Any) -> Any:
    return (frequencies + smoothing * base) / ((1 + smoothing) * unit)


@jax.jit(static_argnums=5)
def _smoothed_bounds(
    frequencies: Array, base: Array, unit: Array, kl: Array, delta: Array, n: int
) -> Array:
    """The bound in nats at each smoothing. One is held at a time, as an axis may be long."""

    def bound(smoothing: Array) -> Array:
        log_ratio = jnp.log(_smoothed_ratio(frequencies, base, unit, smoothing))
        losses, low, high = _scaled_losses(log_ratio)
        scaled = bounds.finite_alphabet(frequencies, losses, kl, n, delta, symbols=len(losses))
        return low + (high - low) * scaled

    return lax.map(bound, _SMOOTHINGS)


def _scaled_losses(log_ratio: Any) -> tuple[Any, Any, Any]:
    """The losses −`log_ratio` mapped to [0, 1], and the two ends that they were mapped from."""
    losses = _LOG_ERROR - log_ratio
    low, high = losses.min() - 1e-3, losses.max()  # the range must not be empty
    return ((losses - low) / (high - low)).clip(max=1), low, high


def _certify(term: _Term, n: int, ledger: Ledger) -> Certificate:
    losses, low, high = _scaled_losses(np.log(term.ratio))
    claim = Claim(
        n=n,
        bound=functools.partial(bounds.finite_alphabet, symbols=len(losses)),
        predictor=Predictor("density", uses="average"),
        quantity=Quantity("share of the log-loss", "nats", (float(low), float(high))),
        assumptions=_ASSUMPTIONS,
    )
    statistics = {"frequencies": term.frequencies, "losses": losses}
    return claim.certify(Evidence(term.frequencies @ losses, term.kl, statistics), ledger)


def _runs_by_axis(pairs: np.ndarray) -> tuple[Runs, ...]:
    """The sample, once for each axis."""
    columns = list(pairs.T)
    return tuple(
        Runs.of(own, columns[:a] + columns[a + 1 :], None) for a, own in enumerate(columns)
    )


def _starts(
    pairs: np.ndarray, shape: tuple[int, ...], clusters: tuple[int, ...], rng: np.random.Generator
) -> Iterator[list[Array]]:
    """Hard assignments without end, by the direction of each item in the singular vectors."""
    sides = [
        spectral_embedding(pairs, np.ones(1), shape, a, k, rng) for a, k in enumerate(clusters)
    ]
    sides = [side / (np.linalg.norm(side, axis=1, keepdims=True) + 1e-300) for side in sides]
    while True:
        found = (np.eye(k)[k_means(side, k, rng)] for side, k in zip(sides, clusters, strict=True))
        yield [jnp.asarray(rows + LEAST_PROBABILITY, float) for rows in found]


def _tallies(axes: Sequence[Runs], assignments: Sequence[Array], axis: int) -> Array:
    """Each item's expected number of rows in each cluster of the other axes."""
    others = list(assignments)
    n = len(others.pop(axis))
    return axes[axis].totals(others, n)


def _frequencies_from_tallies(tallies: Array, assignments: Sequence[Array], axis: int) -> Array:
    clusters = [rows.shape[1] for rows in assignments]
    del clusters[axis]
    joint = sum_by_cell(axis, tallies, assignments[axis], clusters)[..., 0]
    return joint / joint.sum()


@jax.jit
def _cell_frequencies(axes: Sequence[Runs], assignments: Sequence[Array]) -> Array:
    """The expected share of the sample in each cell."""
    return _frequencies_from_tallies(_tallies(axes, assignments, 0), assignments, 0)


@jax.jit
def _ascend(axes: Sequence[Runs], start: list[Array], beta: Array, steps: Array) -> list[Array]:
    """The assignments after this many block updates."""

    def step(_: Array, before: list[Array]) -> list[Array]:
        assignments = list(before)
        for axis, rows in enumerate(before):
            tallies = _tallies(axes, assignments, axis)
            joint = _frequencies_from_tallies(tallies, assignments, axis) + LEAST_PROBABILITY
            others = tuple(np.delete(range(joint.ndim), axis))
            # Of ln(joint/marginals), only the terms that vary with this axis's cluster matter.
            cell_losses = jnp.log(joint.sum(others, keepdims=True) / joint)
            cost = cluster_costs(axis, tallies, cell_losses[..., None])
            assignments[axis] = floored_softmax(jnp.log(rows.mean(axis=0)) - beta * cost)
        return assignments

    return lax.fori_loop(0, steps, step, start)
