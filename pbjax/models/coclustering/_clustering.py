"""`Clustering`, with its risk, its objective, its certificate and the block updates that train it.

The posterior draws a cluster for every item, and a label for every cell.
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from pbjax import bounds
from pbjax._numerics.arrays import check_arguments, poison
from pbjax._numerics.checks import POSITIVE, count, one_of
from pbjax._numerics.precision import float64
from pbjax._numerics.rounding import pad
from pbjax._numerics.special import at_most
from pbjax._rows import Counted
from pbjax.certificates import Bound, Certificate, Claim, Evidence, Ledger, Rounding
from pbjax.divergences import categorical_kl, clustering_kl
from pbjax.models._tallies import (
    LEAST_PROBABILITY,
    WEIGHT_UNIT,
    EntryLayout,
    checked_sizes,
    cluster_costs,
    floored_softmax,
    masses,
)
from pbjax.models.coclustering._ratings import Ratings, Scale
from pbjax.predictors import Predictor

BOUNDS = ("seeger", "kl_variance", "empirical_bernstein")
UNSEEN = "The prior never saw the entries."
_OR_SUBSET = "Or they are a uniformly random subset of the table that error is averaged over."
_FIXED = (
    "The labels and the numbers of clusters were fixed without those entries, but for the choices "
    "charged."
)
# A rating between two labels is shared by weights that are rounded to WEIGHT_UNIT. That moves the
# first two moments of the loss by at most one unit each, and so the variance by at most six. The
# KL comes rounded up.
_ROUNDING = Rounding(relative=0, absolute=8 * WEIGHT_UNIT, absolute_kl=0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Clustering:
    """A co-clustering posterior: logits of each item's cluster and each cell's label. A pytree.

    Attributes:
        assignments: For each axis, an items × clusters matrix. A graph has one for both ends.
        cells: Of shape (clusters of each axis, …, labels), with the labels in ascending order.
        graph: As in `Ratings`. An undirected graph reads only the upper triangle of `cells`.
    """

    assignments: tuple[Array, ...]
    cells: Array
    graph: str | None = dataclasses.field(default=None, kw_only=True, metadata={"static": True})

    def probabilities(self) -> tuple[tuple[Array, ...], Array]:
        """Convert the logits to probabilities: of clusters for items, and of labels for cells."""
        return tuple(map(jax.nn.softmax, self.assignments)), jax.nn.softmax(self._all_cells())

    def _all_cells(self) -> Array:
        if self.graph != "undirected":
            return self.cells
        return jnp.where(_upper(self.cells)[..., None], self.cells, jnp.swapaxes(self.cells, 0, 1))

    def kl(self, prior: "Clustering | None" = None, *, shape: Sequence[int] | None = None) -> Array:
        """KL(self‖prior), or by default an upper bound on the KL from the combinatorial prior.

        Args:
            prior: A clustering of the same shape, made without the ratings that the bound uses.
            shape: For the combinatorial prior, the declared numbers of items, if some have no row
                here. Those are assigned like the mean row.
        """
        if prior is None:
            rows = self.probabilities()[0]
            declared = [len(side) for side in rows] if shape is None else shape
            sides = [clustering_kl(side, items=declared[axis]) for axis, side in enumerate(rows)]
        else:
            _require_alike(self, prior)
            sides = jax.tree.map(categorical_kl, list(self.assignments), list(prior.assignments))
        base = jnp.zeros_like(self.cells) if prior is None else prior.cells
        cells = categorical_kl(self.cells, base)
        cells = jnp.where(_upper(cells), cells, 0) if self.graph == "undirected" else cells
        return pad(sum((side.sum() for side in sides), cells.sum()), 1024)


def _upper(cells: Array) -> Array:
    return jnp.tri(len(cells), dtype=bool).T


def gibbs_risk(posterior: Clustering, ratings: Ratings) -> Array:
    """The exact mean loss of the Gibbs predictor on the entries, mapped to [0, 1]."""
    return measure(posterior, ratings, None).risk


def objective(
    posterior: Clustering,
    ratings: Ratings,
    delta: ArrayLike,
    *,
    prior: Clustering | None = None,
    bound: str = "seeger",
) -> Array:
    """A differentiable function with the same minimisers as the bound on the Gibbs risk.

    Args:
        posterior: The clustering.
        ratings: The entries.
        delta: The probability of failure.
        prior: A learned prior. By default the prior is the combinatorial one.
        bound: "seeger", for `seeger_objective`, "kl_variance" or "empirical_bernstein".
    """
    one_of("bound", bound, BOUNDS)
    claim = Claim(n=ratings.n, bound=getattr(bounds, bound))
    return claim.objective(claim.select(measure(posterior, ratings, prior)), delta)


def certify_clustering(
    posterior: Clustering,
    ratings: Ratings,
    *,
    delta: float | Ledger = 0.05,
    prior: Clustering | None = None,
    bound: str = "best",
    predictor: str = "gibbs",
    shape: Sequence[int] | None = None,
    choices: Mapping[str, int] | None = None,
) -> Certificate:
    """Bound the true error of a clustering, in the ratings' units.

    Args:
        posterior: The clustering, trained in any way.
        ratings: The entries. A learned prior must not have seen them.
        delta: The probability of failure, or a `Ledger` that has paid for earlier choices.
        prior: A learned prior. By default the prior is the combinatorial one.
        bound: "seeger", "kl_variance" or "empirical_bernstein". "best" is "kl_variance", or for
            the 0/1 loss "seeger".
        predictor: "gibbs"; its "mean", with the same bound; or its "median", or for the 0/1 loss
            its "mode", with twice the bound.
        shape: As in `Clustering.kl`.
        choices: Anything else that was picked with these entries, such as `{"n_clusters": 5}`.
    """
    _require_match(posterior, ratings, prior)
    scale, rows = ratings._scale, ratings._rows
    shape = ratings.shape if shape is None else checked_sizes("shape", shape, len(ratings.shape))
    size = f"The table is at most {' × '.join(f'{n:,}' for n in shape)}."
    ledger = Ledger.of(delta, choices=choices)
    claim = Claim(n=rows.n, bound=bound_for(bound, scale))
    or_subset = [_OR_SUBSET] * (claim.theorem.subset and prior is None and rows.copies is None)
    drawn = rows.assumptions[0], *or_subset, *rows.assumptions[1:]
    claim = claim.but(
        predictor=checked_predictor(predictor, scale),
        quantity=scale.quantity,
        assumptions=(*drawn, _FIXED, size if prior is None else UNSEEN),
        rounding=_ROUNDING,
    )

    def certify(counted: Counted) -> Certificate:
        entries = ratings if counted.n == ratings.n else ratings._originals
        with float64():
            wide = jax.tree.map(lambda x: np.asarray(x, np.float64), (posterior, prior))
            evidence = jax.tree.map(float, measure(wide[0], entries, wide[1], shape))
        if np.isnan([evidence.risk, evidence.kl]).any():
            raise ValueError("the posterior or the prior holds NaN, or a logit of +∞")
        return claim.but(n=counted.n).certify(claim.select(evidence), ledger)

    return rows.certified(certify)


def bound_for(name: str, scale: Scale) -> Bound:
    """The function that the argument `bound` names. A 0/1 loss gains nothing by its variance."""
    one_of("bound", name, ("best", *BOUNDS))
    best = bounds.kl_variance if scale.power else bounds.seeger
    return best if name == "best" else getattr(bounds, name)


def checked_predictor(name: str, scale: Scale) -> Predictor:
    """Build the named `Predictor`. Raise unless the Gibbs bound covers it under this loss.

    Where a median or a mode errs, at least half of the Gibbs predictor's draws err as much.
    """
    allowed = ("mean", "median", "gibbs") if scale.power else ("mode", "gibbs")
    one_of(f"for the loss {scale.loss!r}, predictor", name, allowed)
    factor = 2.0 if name in ("median", "mode") else 1.0
    return Predictor(name, uses="average" if name == "mean" else "draws", factor=factor)


def measure(
    posterior: Clustering, ratings: Ratings, prior: Clustering | None, shape: Any = None
) -> Evidence:
    """The Gibbs risk, the KL, and an upper bound on the variance, in either bound's sense."""
    _require_match(posterior, ratings, prior)
    shape = shape or ratings.shape if prior is None else None
    return _measure(posterior, prior, ratings._layout, float(ratings.n), ratings._excess, shape)


@jax.jit(static_argnums=5)
def _measure(
    posterior: Clustering, prior: Any, layout: EntryLayout, n: Array, excess: Array, shape: Any
) -> Evidence:
    assignments, cells = posterior.probabilities()
    counts = masses(layout, assignments)
    first, second = (jnp.vdot(cells, layout.losses(counts, power)) / n for power in (1, 2))
    risk = at_most(jnp.where(first < excess, 0, first - excess), 1)
    # By Jensen, the mean of the hypotheses' squared risks is at least the square of their mean.
    variance = at_most(jax.nn.relu(second - risk**2) * n / jnp.maximum(1, n - 1), 1)
    return Evidence(risk, posterior.kl(prior, shape=shape), {"variance": variance})


def block_updates(
    posterior: Clustering,
    ratings: Ratings,
    beta: ArrayLike,
    *,
    prior: Clustering | None = None,
    steps: int = 40,
    hard_cells: bool = False,
) -> Clustering:
    """Return a co-clustering trained on β·n·risk + KL. Works in `jit`, `vmap` and `sweep`.

    This is block coordinate descent on each axis's cluster assignments and the cells' labels. The
    default prior's KL for an axis is, up to a constant, the least over a distribution r of
    Σ KL(assignment‖r). So each block has an exact minimiser, and the objective never rises.

    Args:
        posterior: The start, such as one of `initial_clusterings`, or the prior.
        ratings: The entries.
        beta: The weight of the loss, which is mapped to [0, 1]. Choosing it is free.
        prior: A learned prior. By default the prior is the combinatorial one.
        steps: How often to update every block.
        hard_cells: Give each cell its best label, whatever that adds to the KL. It predicts better,
            and certifies worse.
    """
    _require_match(posterior, ratings, prior)
    (beta,), valid = check_arguments(beta=(beta, POSITIVE))
    if beta.ndim:
        raise ValueError(f"beta must be one number, got shape {beta.shape}: sweep or vmap over it")
    steps = count("steps", steps)
    with jax.default_matmul_precision("highest"):  # or a GPU would round the counts to three digits
        return _descend(posterior, ratings._layout, poison(beta, valid), prior, steps, hard_cells)


@jax.jit
def _descend(
    start: Clustering, layout: EntryLayout, beta: Array, prior: Any, steps: Array, hard: Array
) -> Clustering:
    beta = beta.astype(start.cells.dtype)

    def base(axis: int, rows: Array) -> Array:
        """The log prior over clusters for an axis: the learned one, or else the mean assignment."""
        if prior is None:
            return jnp.log(rows.mean(axis=0) + LEAST_PROBABILITY)
        return jax.nn.log_softmax(prior.assignments[axis]).astype(rows.dtype)

    def step(_: Array, state: Any) -> Any:
        assignments, cell_losses = list(state[0]), layout.losses(state[1])
        if start.graph:
            nodes = _update_nodes(layout, assignments, cell_losses, base(0, assignments[0]), beta)
            return (nodes,), cells(masses(layout, [nodes]))
        for axis, rows in enumerate(assignments):
            tallies = layout.tallies(axis, assignments)
            costs = cluster_costs(axis, tallies, cell_losses)
            assignments[axis] = floored_softmax(base(axis, rows) - beta * costs)
        return tuple(assignments), cells(layout.masses_along(axis, tallies, assignments))

    def cells(counts: Array) -> Array:
        if start.graph == "undirected":
            off_diagonal = 1 - jnp.eye(len(counts), dtype=counts.dtype)[..., None]
            counts += off_diagonal * counts.swapaxes(0, 1)
        losses = layout.losses(counts)
        best = jax.nn.one_hot(losses.argmin(axis=-1), losses.shape[-1], dtype=losses.dtype)
        logits = 0 if prior is None else jnp.log(prior.probabilities()[1]).astype(losses.dtype)
        return jnp.where(hard, best + LEAST_PROBABILITY, floored_softmax(logits - beta * losses))

    state = lax.fori_loop(0, steps, step, start.probabilities())
    return Clustering(*jax.tree.map(jnp.log, state), graph=start.graph)


def _update_nodes(
    layout: EntryLayout, assignments: Sequence[Array], cell_losses: Array, base: Array, beta: Array
) -> Array:
    """Take one descent step on a graph's cluster assignments, towards each node's best response.

    All nodes answering at once may overshoot, but that direction descends, and along it the risk
    is a parabola. So the best of a few step sizes is taken, of which one is to stay.
    """
    (nodes,), cost = assignments, functools.partial(cluster_costs, cell_losses=cell_losses)
    gradient = layout.loop_counts(nodes) @ jnp.diagonal(cell_losses)
    gradient += cost(0, layout.tallies(0, [nodes])) + cost(1, layout.tallies(1, [nodes]))
    response = floored_softmax(base - beta * gradient)
    move = response - nodes
    linear, square = jnp.vdot(move, gradient), jnp.vdot(move, cost(0, layout.tallies(0, [move])))

    def trade_off(stride: Array) -> Array:
        rows = (1 - stride) * nodes + stride * response
        kl = jnp.vdot(rows, jnp.log(rows + LEAST_PROBABILITY) - base)
        return beta * stride * (linear + stride * square) + kl

    strides = jnp.array([1, 1 / 2, 1 / 4, 1 / 16, 1 / 64, 0], nodes.dtype)
    stride = strides[lax.map(trade_off, strides).argmin()]
    return (1 - stride) * nodes + stride * response


def _require_match(posterior: Clustering, ratings: Ratings, prior: Clustering | None) -> None:
    """Raise unless the posterior's shapes match the ratings, and any prior's the posterior's."""
    if not isinstance(posterior, Clustering) or not isinstance(ratings, Ratings):
        got = f"{type(posterior).__name__} and {type(ratings).__name__}"
        raise TypeError(f"a Clustering and Ratings are needed, in that order; got {got}")
    (*clusters, labels), expected = np.shape(posterior.cells), len(ratings._scale.labels)
    found = [np.shape(side) for side in posterior.assignments] * (2 if posterior.graph else 1)
    fits = found == [*itertools.zip_longest(ratings.shape, clusters)] and labels == expected
    if not fits or posterior.graph != ratings.graph:
        raise ValueError(
            f"the posterior has {_described(posterior)}, which does not fit ratings of shape "
            f"{ratings.shape} with {expected} labels and graph={ratings.graph!r}"
        )
    if prior is not None:
        _require_alike(posterior, prior)


def _require_alike(posterior: Clustering, prior: Clustering) -> None:
    if not isinstance(prior, Clustering):
        raise TypeError(f"prior must be a Clustering or None, got {prior!r:.60}")
    if (ours := _described(posterior)) != (theirs := _described(prior)):
        raise ValueError(f"the prior has {theirs}, but the posterior has {ours}")


def _described(clustering: Clustering) -> str:
    sides = [np.shape(side) for side in clustering.assignments]
    return f"assignments {sides}, cells {np.shape(clustering.cells)} and graph={clustering.graph!r}"
