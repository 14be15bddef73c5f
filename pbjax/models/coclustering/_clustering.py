"""`Clustering`, its risk, the bound to train it on, and its certificate.

The posterior draws a cluster for every item, and a label for every cell.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pbjax import bounds
from pbjax._numerics.checks import one_of
from pbjax._numerics.precision import float64
from pbjax._numerics.rounding import pad
from pbjax._numerics.special import at_most
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._calling import theorem_of
from pbjax.certificates._claim import (
    ERROR_RATE,
    Claim,
    Evidence,
    Quantity,
    Rounding,
    certify_tightest,
)
from pbjax.certificates._theorems import Bound
from pbjax.divergences._clustering import clustering_kl
from pbjax.divergences._families import categorical_kl
from pbjax.models.coclustering._ratings import SAMPLING, Ratings, Scale, checked_sizes
from pbjax.models.coclustering._tallies import WEIGHT_UNIT, EntryLayout, masses
from pbjax.predictors import Predictor

_BOUNDS = {bound.__name__: bound for bound in (bounds.seeger, bounds.empirical_bernstein)}

# A rating between two labels is shared by weights that are rounded to WEIGHT_UNIT. That moves the
# first two moments of the loss by at most one unit each, and so the variance by at most six. The
# KL comes rounded up.
_ROUNDING = Rounding(relative=0, absolute=8 * WEIGHT_UNIT, absolute_kl=0)

# How the Gibbs bound covers each predictor. If a median or a mode errs, at least half of the Gibbs
# predictor's draws err as much.
_COVERS: dict[str, dict[str, Any]] = {
    "gibbs": {},
    "mean": {"uses": "average"},
    "median": {"factor": 2.0},
    "mode": {"factor": 2.0},
}
UNSEEN = "The prior never saw the entries."
_OR_SUBSET = " Or they are a uniformly random subset of the table that error is averaged over."
_FIXED = (
    "The labels and the numbers of clusters were fixed without those entries, but for the choices "
    "charged."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Clustering:
    """Independent categorical distributions, as logits. `minimize` takes it as it is.

    Attributes:
        assignments: For each axis, an items × clusters matrix. A graph has one for both ends.
        cells: Of shape (clusters of each axis, …, labels), with the labels in ascending order.
        graph: As in `Ratings`. An undirected graph reads only the upper triangle of `cells`.
    """

    assignments: tuple[Array, ...]
    cells: Array
    graph: str | None = dataclasses.field(default=None, kw_only=True, metadata={"static": True})

    def probabilities(self) -> tuple[tuple[Array, ...], Array]:
        """The assignments and the cells as probabilities."""
        return tuple(map(jax.nn.softmax, self.assignments)), jax.nn.softmax(self._all_cells())

    def _all_cells(self) -> Array:
        if self.graph != "undirected":
            return self.cells
        return jnp.where(_upper(self.cells)[..., None], self.cells, jnp.swapaxes(self.cells, 0, 1))

    def kl(self, prior: "Clustering | None" = None, *, shape: Sequence[int] | None = None) -> Array:
        """The KL from `prior`, or by default a bound on that from the combinatorial prior.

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
            require_alike(self, prior)
            sides = jax.tree.map(categorical_kl, list(self.assignments), list(prior.assignments))
        base = jnp.zeros_like(self.cells) if prior is None else prior.cells
        cells = categorical_kl(self.cells, base)
        cells = jnp.where(_upper(cells), cells, 0) if self.graph == "undirected" else cells
        return pad(sum((side.sum() for side in sides), cells.sum()), 1024)


def _upper(cells: Array) -> Array:
    return jnp.tri(len(cells), dtype=bool).T


def require_alike(posterior: Clustering, prior: Clustering) -> None:
    """Raise unless the prior has the posterior's shapes."""
    if not isinstance(prior, Clustering):
        raise TypeError(f"prior must be a Clustering or None, got {prior!r:.60}")
    if (ours := _describe(posterior)) != (theirs := _describe(prior)):
        raise ValueError(f"the prior has {theirs}, but the posterior has {ours}")


def require_match(posterior: Clustering, ratings: Ratings) -> None:
    """Raise unless the posterior has a row for each item, and a cell for all of its clusters."""
    if not isinstance(posterior, Clustering) or not isinstance(ratings, Ratings):
        got = f"{type(posterior).__name__} and {type(ratings).__name__}"
        raise TypeError(f"a Clustering and Ratings are needed, in that order; got {got}")
    *clusters, _ = np.shape(posterior.cells)
    sides = list(zip(ratings.shape, clusters, strict=False))
    found = [np.shape(side) for side in posterior.assignments] * (2 if posterior.graph else 1)
    labels = len(ratings._scale.labels)
    if (found, len(clusters), np.shape(posterior.cells)[-1], posterior.graph) != (
        (sides, len(ratings.shape), labels, ratings.graph)
    ):
        raise ValueError(
            f"the posterior has {_describe(posterior)}, which does not fit ratings of shape "
            f"{ratings.shape} with {labels} labels and graph={ratings.graph!r}"
        )


def _describe(clustering: Clustering) -> str:
    sides = [np.shape(side) for side in clustering.assignments]
    return f"assignments {sides}, cells {np.shape(clustering.cells)} and graph={clustering.graph!r}"


def gibbs_risk(posterior: Clustering, ratings: Ratings) -> Array:
    """The exact mean loss of the Gibbs predictor on the entries, mapped to [0, 1]."""
    return measure(posterior, None, ratings).risk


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
        bound: "seeger", for `seeger_objective`, or "empirical_bernstein".
    """
    one_of("bound", bound, _BOUNDS)
    evidence = measure(posterior, prior, ratings)
    claim = Claim(n=ratings.n, bound=_BOUNDS[bound])
    return claim.objective(claim.select(evidence), delta)


def certify_clustering(
    posterior: Clustering,
    ratings: Ratings,
    *,
    delta: float = 0.05,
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
        delta: The probability of failure.
        prior: A learned prior. By default the prior is the combinatorial one.
        bound: "seeger", "empirical_bernstein", or "best" for the smaller, at δ/2 each. For the 0/1
            loss "best" is "seeger", at no cost.
        predictor: "gibbs"; its "mean", with the same bound; or its "median", or for the 0/1 loss
            its "mode", with twice the bound.
        shape: As in `Clustering.kl`.
        choices: Anything else that was picked with these entries, such as `{"n_clusters": 5}`.
    """
    ledger = Ledger.of(delta, choices=choices)
    return certify_with(ledger, posterior, ratings, prior, bound, predictor, shape)


def certify_with(
    ledger: Ledger,
    posterior: Clustering,
    ratings: Ratings,
    prior: Clustering | None,
    bound: str,
    predictor: str,
    shape: Sequence[int] | None,
) -> Certificate:
    """`certify_clustering`, from a ledger."""
    require_match(posterior, ratings)
    require_predictor(predictor, ratings._scale)
    rivals, ledger = competing_bounds(bound, ratings._scale, ledger)
    shape = ratings.shape if shape is None else checked_sizes("shape", shape, len(ratings.shape))
    size = f"The table is at most {' × '.join(f'{n:,}' for n in shape)}."

    def certify(counted: Ratings, sampling: list[str]) -> Certificate:
        with float64():
            wide = jax.tree.map(lambda x: np.asarray(x, np.float64), (posterior, prior))
            evidence = jax.tree.map(float, measure(wide[0], wide[1], counted, shape))
        if np.isnan([evidence.risk, evidence.kl]).any():
            raise ValueError("the posterior or the prior holds NaN, or a logit of +∞")

        def claim(bound: Bound) -> Claim:
            or_subset = _OR_SUBSET * (prior is None and theorem_of(bound).subset)
            drawn = (words + or_subset * (words == SAMPLING) for words in sampling)
            return Claim(
                n=counted.n,
                bound=bound,
                predictor=Predictor(predictor, **_COVERS[predictor]),
                quantity=error_quantity(ratings._scale),
                assumptions=(*drawn, _FIXED, size if prior is None else UNSEEN),
                rounding=_ROUNDING,
            )

        return certify_tightest([claim(bound) for bound in rivals], evidence, ledger)

    return ratings._certified(certify)


def require_predictor(predictor: str, scale: Scale) -> None:
    """Raise unless the Gibbs bound covers this predictor under this loss."""
    allowed = ("mean", "median", "gibbs") if scale.power else ("mode", "gibbs")
    one_of(f"for the loss {scale.loss!r}, predictor", predictor, allowed)


def competing_bounds(bound: str, scale: Scale, ledger: Ledger) -> tuple[tuple[Bound, ...], Ledger]:
    """The bounds that a `bound=` argument stands for, and the ledger that pays for the choice."""
    one_of("bound", bound, ("best", *_BOUNDS))
    rivals: list[Bound] = list(_BOUNDS.values()) if bound == "best" else [_BOUNDS[bound]]
    if bound == "best" and not scale.power:  # the mean of a 0/1 loss fixes its other statistics
        rivals = [rival for rival in rivals if not theorem_of(rival).statistics]
    return tuple(rivals), ledger.charging({"bound": len(rivals)})


def error_quantity(scale: Scale) -> Quantity:
    """The mean loss, in the ratings' units."""
    if not scale.power:
        return ERROR_RATE
    units = "in the ratings' units squared" if scale.power == 2 else "in the ratings' units"
    return Quantity(f"mean {scale.loss} error", units, (0.0, scale.worst))


def measure(
    posterior: Clustering,
    prior: Clustering | None,
    ratings: Ratings,
    shape: tuple[int, ...] | None = None,
) -> Evidence:
    """The Gibbs risk, the KL, and an upper bound on the posterior's average of sample variances."""
    require_match(posterior, ratings)
    if prior is not None:
        require_alike(posterior, prior)
    shape = shape or ratings.shape if prior is None else None
    return _measure(posterior, prior, ratings._layout, float(ratings.n), ratings._excess, shape)


@jax.jit(static_argnums=5)
def _measure(
    posterior: Clustering,
    prior: Clustering | None,
    layout: EntryLayout,
    n: Array,
    excess: Array,
    shape: tuple[int, ...] | None,
) -> Evidence:
    assignments, cells = posterior.probabilities()
    counts = masses(layout, assignments)
    first, second = (jnp.vdot(cells, layout.losses(counts, power)) / n for power in (1, 2))
    risk = _clip_to_unit(first - excess)
    # By Jensen, the mean of the hypotheses' squared risks is at least the square of their mean.
    variance = _clip_to_unit((second - risk**2) * n / jnp.maximum(1, n - 1))
    return Evidence(risk, posterior.kl(prior, shape=shape), {"variance": variance})


def _clip_to_unit(x: Array) -> Array:
    return at_most(jnp.where(x < 0, 0, x), 1)
