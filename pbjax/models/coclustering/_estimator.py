"""How `CoClustering` and `GraphClustering` split their entries, fit, certify and predict."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import softmax

from pbjax import bounds
from pbjax._progress import progress_bar
from pbjax._rows.splitting import BY_CONTENT, shuffle_by_content, split_at_random
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._claim import EXACT, PRODUCTS, Claim, Evidence, least_value
from pbjax.certificates._theorems import Bound
from pbjax.models._learned import best_stake, certify_bet, for_posterior, for_prior
from pbjax.models.coclustering._block_updates import block_updates
from pbjax.models.coclustering._clustering import (
    UNSEEN,
    Clustering,
    certify_with,
    competing_bounds,
    error_quantity,
    measure,
)
from pbjax.models.coclustering._initial_clusterings import initial_clusterings
from pbjax.models.coclustering._merging import fewer_clusters
from pbjax.models.coclustering._ratings import Ratings, Scale
from pbjax.predictors import Predictor

_BLOCK = 2**21  # numbers in a temporary array
_PRIOR_SHARE, _VALIDATION_SHARE, _MOST_VALIDATION = 0.75, 0.1, 100_000

# The values of β tried, in units of one over the risk of the best constant.
_BY_BOUND, _BY_VALIDATION, _FROM_PRIOR = (
    tuple(2.0**power for power in range(low, high)) for low, high in ((-5, 2), (-3, 3), (-8, 0))
)

_Score = Callable[[Clustering, float], float]  # of a posterior and its β; the lowest wins


@dataclasses.dataclass(frozen=True)
class ClusterPredictor:
    """A clustering as probabilities. Each axis has a last row for all items without their own."""

    assignments: tuple[np.ndarray, ...]
    cells: np.ndarray
    scale: Scale

    @classmethod
    def of(
        cls, posterior: Clustering, scale: Scale, other_items: Sequence[np.ndarray] = ()
    ) -> Self:
        """Other items are assigned like the mean row, or by the logits `other_items`."""
        sides = [softmax(np.asarray(side, np.float64), axis=1) for side in posterior.assignments]
        last = [side.mean(axis=0) for side in sides]
        if other_items:
            last = [softmax(np.asarray(row, np.float64)) for row in other_items]
        cells = softmax(np.asarray(posterior._all_cells(), np.float64), axis=-1)
        return cls(tuple(map(np.vstack, zip(sides, last, strict=True))), cells, scale)

    def probabilities(self, pairs: np.ndarray, loops: np.ndarray | None = None) -> np.ndarray:
        """The Gibbs predictor's distribution over the labels, for each entry.

        In a graph, `loops` marks the entries that join a node to itself: by default, equal rows.
        """
        if len(self.assignments) > 1:
            return expected_cells(self.assignments, self.cells, pairs)
        found = expected_cells(self.assignments * 2, self.cells, pairs)
        loops = pairs[:, 0] == pairs[:, 1] if loops is None else loops
        found[loops] = self.assignments[0][pairs[loops, 0]] @ np.diagonal(self.cells).T
        return found

    def predictions(self, predictor: str, probabilities: np.ndarray) -> np.ndarray:
        """What a predictor makes of these distributions. The Gibbs predictor draws afresh."""
        labels = np.array(self.scale.labels)
        if predictor == "mean":
            return np.clip(probabilities @ labels, labels[0], labels[-1])
        if predictor == "mode":
            return labels[probabilities.argmax(axis=1)]
        shape = len(probabilities), 1
        level = 0.5 if predictor == "median" else np.random.default_rng().random(shape)
        return labels[(probabilities.cumsum(axis=1)[:, :-1] < level).sum(axis=1)]

    def losses(self, predictor: str, pairs: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Each entry's loss in [0, 1] against its value, which for "gibbs" is the expected one."""
        scale, probabilities = self.scale, self.probabilities(pairs)
        if predictor == "gibbs":
            return np.sum(probabilities * scale.losses(values[:, None], scale.knots), axis=1)
        return scale.losses(values, scale.values(self.predictions(predictor, probabilities)))


def expected_cells(
    assignments: Sequence[np.ndarray], cells: np.ndarray, pairs: np.ndarray
) -> np.ndarray:
    """For each entry, the mean over its items' clusters of the vector that their cell holds."""
    found = np.empty((len(pairs), cells.shape[-1]))
    # Entries that share their first item share most of the work.
    order, size = np.argsort(pairs[:, 0]), max(1, _BLOCK // cells[0].size)
    for rows in np.array_split(order, range(size, len(order), size)):
        items, repeats = np.unique(pairs[rows, 0], return_inverse=True)
        part = np.tensordot(assignments[0][items], cells, 1)[repeats]
        for axis, side in enumerate(assignments[1:], 1):
            part = side[pairs[rows, axis], None, :] @ part.reshape(len(rows), side.shape[1], -1)
        found[rows] = part[:, 0]
    return found


class _Trial(NamedTuple):
    """One run of block updates."""

    score: float
    beta: float
    start: Clustering
    posterior: Clustering


@dataclasses.dataclass(frozen=True)
class ClusterSettings:
    """The settings of a fit, checked. `beta` is a number, "bound" or "validation"."""

    n_clusters: tuple[int, ...]
    shape: tuple[int, ...]
    delta: float
    learns_prior: bool
    beta: float | str
    bound: str
    predictor: str
    restarts: int
    steps: int
    chooses_clusters: bool = False

    def ledger(self, is_graph: bool) -> Ledger:
        """All of δ. If the numbers of clusters are chosen, any up to `n_clusters` are charged."""
        most = self.n_clusters[:1] if is_graph else self.n_clusters
        choices = math.prod(most) if self.chooses_clusters else 1
        return Ledger.of(self.delta).charging({"n_clusters": choices})


@dataclasses.dataclass(frozen=True)
class FittedClustering:
    """The result of `train`. Only one with a learned prior has the last two fields."""

    predictor: ClusterPredictor
    beta: float
    certificate: Certificate
    untrained_bound: float | None = None
    holdout: Certificate | None = None


def train(
    ratings: Ratings, settings: ClusterSettings, rng: np.random.Generator
) -> FittedClustering:
    """Fit and certify. `ratings` has a row for each item that occurs, whatever is declared."""
    _ = ratings._rows  # which refuses unsound entries before the long search
    if not settings.learns_prior:
        posterior, beta = _search(ratings, settings, rng)
        certificate = _certify(posterior, ratings, settings)
        return FittedClustering(ClusterPredictor.of(posterior, ratings._scale), beta, certificate)

    ratings = ratings._subset(shuffle_by_content([ratings._pairs, ratings._values], None, rng))
    block, rest = _split(ratings, math.ceil((1 - _PRIOR_SHARE) * ratings.n), rng)
    prior, other_items = _learn_prior(rest, settings, rng)
    posterior, beta = _search(block, settings, rng, prior)
    whole, fixed = (
        Ledger.of(settings.delta),
        ClusterPredictor.of(prior, ratings._scale, other_items),
    )
    of_prior = _test_set(fixed, block, rest, settings)
    by_bound = settings.beta == "bound"
    if by_bound and settings.bound == "best":
        untrained = of_prior(settings.predictor, for_prior(whole))
        certificate = _certify(posterior, block, settings, prior, for_posterior(whole))
    else:
        certificate, untrained = (_certify(c, block, settings, prior) for c in (posterior, prior))
    if by_bound and untrained.bound <= certificate.bound:
        posterior, beta, certificate = prior, 0.0, untrained
    certificate, holdout = (
        dataclasses.replace(found, assumptions=(*found.assumptions, BY_CONTENT))
        for found in (certificate, of_prior(f"prior's {settings.predictor}", whole))
    )
    predictor = ClusterPredictor.of(posterior, ratings._scale, other_items)
    return FittedClustering(predictor, beta, certificate, untrained.bound, holdout)


def _split(ratings: Ratings, size: int, rng: np.random.Generator) -> tuple[Ratings, Ratings]:
    """This many entries drawn at random, and the others."""
    if size >= ratings.n:
        raise ValueError("there are too few entries to set some aside")
    first, second = split_at_random(ratings.n, size, rng)
    return ratings._subset(first, second), ratings._subset(second, first)


def _learn_prior(
    ratings: Ratings, settings: ClusterSettings, rng: np.random.Generator
) -> tuple[Clustering, list[np.ndarray]]:
    """The prior, and its logits for items without entries here.

    It is fitted to the items that have entries, so that it cannot tell which others occur.
    """
    ends = [ratings._pairs] if ratings.graph else list(ratings._pairs.T)
    items, places = zip(*(np.unique(end, return_inverse=True) for end in ends), strict=True)
    shape = [len(present) for present in items] * (2 if ratings.graph else 1)
    own = ratings._moved(np.column_stack(places), ratings._ratings, shape)
    fitted, _ = _search(own, dataclasses.replace(settings, beta="validation"), rng)
    sides, other_items = [], []
    for logits, present, n in zip(fitted.assignments, items, ratings.shape, strict=False):
        other_items.append(np.log(softmax(np.asarray(logits), axis=1).mean(axis=0)))
        sides.append(np.tile(other_items[-1], (n, 1)))
        sides[-1][present] = logits
    return dataclasses.replace(fitted, assignments=tuple(map(jnp.asarray, sides))), other_items


def _search(
    ratings: Ratings,
    settings: ClusterSettings,
    rng: np.random.Generator,
    prior: Clustering | None = None,
) -> tuple[Clustering, float]:
    """The best posterior over β and the starts, and its β. Choosing among posteriors is free.

    Starts are made one at a time and only the best run is kept, as a large table's are large. The
    best start is then run again at the two values of β halfway to its neighbours.
    """
    entries, multiples = ratings, _BY_BOUND
    if settings.beta == "validation":
        size = min(_MOST_VALIDATION, math.ceil(_VALIDATION_SHARE * ratings.n))
        validation, entries = _split(ratings, size, rng)
        multiples, score = _BY_VALIDATION, _score_by_validation(validation, settings)
    elif settings.beta == "bound":
        score = _score_by_bound(ratings, settings, prior)
    else:
        score = _score_by_trade_off(ratings, prior)

    starts: Iterable[Clustering]
    if prior is None:
        key, restarts = jax.random.key(rng.integers(2**31)), settings.restarts
        starts = initial_clusterings(entries, settings.n_clusters, restarts=restarts, key=key)
    else:
        starts, restarts, multiples = [prior], 1, _FROM_PRIOR
    betas = _betas(ratings, multiples) if isinstance(settings.beta, str) else [settings.beta]
    between = [2**-0.5, 2**0.5] if len(betas) > 1 else []
    runs = restarts * len(betas) + len(between)
    hard_cells = settings.beta != "bound" and prior is None
    descend = functools.partial(block_updates, prior=prior, hard_cells=hard_cells)

    def run(start: Clustering, beta: float) -> _Trial:
        posterior = descend(start, entries, beta, steps=settings.steps)
        value = score(posterior, beta) if runs > 1 else 0.0
        bar.update()
        return _Trial(math.inf if math.isnan(value) else value, beta, start, posterior)

    by_score = operator.attrgetter("score")
    with progress_bar(runs, shown=True, unit="run") as bar:
        best = min((run(start, beta) for start in starts for beta in betas), key=by_score)
        best = min([best, *(run(best.start, best.beta * step) for step in between)], key=by_score)
    if settings.chooses_clusters:

        def refit(start: Clustering) -> tuple[float, Clustering]:
            posterior = descend(start, entries, best.beta, steps=settings.steps)
            return score(posterior, best.beta), posterior

        return fewer_clusters(best.posterior, best.score, refit, entries.n), best.beta
    if entries is ratings:
        return best.posterior, best.beta
    # A few more steps let the posterior learn from the validation entries too.
    steps = math.ceil(settings.steps / 4)
    return descend(best.posterior, ratings, best.beta, steps=steps), best.beta


def _betas(ratings: Ratings, multiples: Iterable[float]) -> list[float]:
    risk = max(1e-6, ratings._scale.constant_risk(ratings._values[:: 1 + ratings.n // 10_000]))
    return [multiple / risk for multiple in multiples]


def _score_by_validation(validation: Ratings, settings: ClusterSettings) -> _Score:
    if (is_new := validation._rows.is_original) is not None and is_new.any():
        validation = validation._countings[-1]  # copies would reward learning by heart

    def score(posterior: Clustering, _: float) -> float:
        predictor = ClusterPredictor.of(posterior, validation._scale)
        return predictor.losses(settings.predictor, validation._pairs, validation._values).mean()

    return score


def _score_by_trade_off(ratings: Ratings, prior: Clustering | None) -> _Score:
    def score(posterior: Clustering, beta: float) -> float:
        evidence = measure(posterior, prior, ratings)
        return beta * ratings.n * float(evidence.risk) + float(evidence.kl)

    return score


def _score_by_bound(
    ratings: Ratings, settings: ClusterSettings, prior: Clustering | None
) -> _Score:
    whole = settings.ledger(bool(ratings.graph))
    rivals, ledger = competing_bounds(settings.bound, ratings._scale, whole)
    # Training may be in float32, which cannot hold every δ.
    delta = max(ledger.delta(), 1e-30)

    def score(posterior: Clustering, _: float) -> float:
        found = [(measure(posterior, prior, c, settings.shape), c.n) for c in ratings._countings]
        return float(np.max([_least_bound(each, float(n), delta, rivals) for each, n in found]))

    return score


@jax.jit(static_argnums=3)
def _least_bound(evidence: Evidence, n: Any, delta: Array, rivals: tuple[Bound, ...]) -> Array:
    return least_value(rivals, n, evidence, delta)


def _certify(
    posterior: Clustering,
    ratings: Ratings,
    settings: ClusterSettings,
    prior: Clustering | None = None,
    ledger: Ledger | None = None,
) -> Certificate:
    ledger = ledger or settings.ledger(bool(ratings.graph))
    options = settings.bound, settings.predictor, settings.shape
    return certify_with(ledger, posterior, ratings, prior, *options)


def _test_set(
    prior: ClusterPredictor, block: Ratings, seen: Ratings, settings: ClusterSettings
) -> Callable[[str, Ledger], Certificate]:
    """What certifies the prior's predictor on entries that it never saw, given a name for it."""

    def losses(some: Ratings) -> np.ndarray:
        return np.clip(prior.losses(settings.predictor, some._pairs, some._values), 0, 1)

    expected = losses(seen._subset(np.arange(min(seen.n, _MOST_VALIDATION))))

    def certify(predictor: str, ledger: Ledger, counted: Ratings, drawn: list[str]) -> Certificate:
        quantity, assumptions = error_quantity(block._scale), (*drawn, UNSEEN)
        claim = Claim(
            n=counted.n, predictor=Predictor(predictor), quantity=quantity, assumptions=assumptions
        )
        if settings.predictor == "mode":
            claim = claim.but(bound=bounds.test_set, rounding=EXACT)
            return claim.certify(Evidence(losses(counted).mean()), ledger)
        stake = best_stake(expected, counted.n, settings.delta)
        return certify_bet(claim.but(rounding=PRODUCTS), losses(counted), stake, ledger)

    return lambda predictor, ledger: block._certified(functools.partial(certify, predictor, ledger))
