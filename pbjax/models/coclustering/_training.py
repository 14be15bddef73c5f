"""How `CoClustering` and `GraphClustering` split their entries, train, certify and predict.

Uniform assignments are a fixed point of the block updates, and random ones are close to it.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn.utils import check_random_state

from pbjax._numerics.arrays import on_host, one_key
from pbjax._numerics.checks import POSITIVE, count, one_of, scalar
from pbjax._progress import progress_bar
from pbjax._rows import Rows
from pbjax.certificates import PRODUCTS, Bound, Certificate, Claim, Evidence, Ledger
from pbjax.models import _tallies
from pbjax.models._regression import certify_bet
from pbjax.models._tallies import LEAST_PROBABILITY, checked_clusters, expected_cells
from pbjax.models.coclustering._clustering import (
    UNSEEN,
    Clustering,
    block_updates,
    bound_for,
    certify_clustering,
    checked_predictor,
    measure,
)
from pbjax.models.coclustering._ratings import Ratings, Scale
from pbjax.predictors import Predictor
from pbjax.problems import Certified

_MOST_VALIDATION = 100_000  # entries
_PATIENCE = 2  # merges in a row that may fail to gain
_score = operator.attrgetter("score")
_SMOOTHING = 0.02  # the uniform share of every distribution, so that gradients can move it


@dataclasses.dataclass(frozen=True)
class ClusterPredictor:
    """Predicts from cluster and label probabilities. Each axis's last row is for unseen items."""

    assignments: tuple[np.ndarray, ...]
    cells: np.ndarray
    scale: Scale

    @classmethod
    def of(cls, posterior: Clustering, scale: Scale, others: Sequence[np.ndarray] = ()) -> Self:
        """Build a predictor from a co-clustering posterior's logits.

        `others` holds, for each axis of the data, the cluster probabilities of an item not seen in
        training. By default these are the mean over the items of that axis.
        """
        sides = [softmax(np.asarray(side, np.float64), axis=1) for side in posterior.assignments]
        last = others or [side.mean(axis=0) for side in sides]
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
        """Each entry's prediction, from its distribution over labels. "gibbs" draws afresh."""
        labels = np.array(self.scale.labels)
        if predictor == "mean":
            return np.clip(probabilities @ labels, labels[0], labels[-1])
        if predictor == "mode":
            return labels[probabilities.argmax(axis=1)]
        shape = len(probabilities), 1
        level = 0.5 if predictor == "median" else np.random.default_rng().random(shape)
        return labels[(probabilities.cumsum(axis=1)[:, :-1] < level).sum(axis=1)]

    def losses(self, predictor: str, rows: Rows) -> np.ndarray:
        """The loss in [0, 1] on each row of (pairs, values). For "gibbs" it is the expected one."""
        scale, probabilities, values = self.scale, self.probabilities(rows.data[0]), rows.data[1]
        if predictor == "gibbs":
            return np.sum(probabilities * scale.losses(values[:, None], scale.knots), axis=1)
        return scale.losses(values, scale.values(self.predictions(predictor, probabilities)))


@dataclasses.dataclass(frozen=True)
class FittedClustering:
    """A trained clustering and its certificate. Only a learned prior gives the baseline bounds."""

    predictor: ClusterPredictor
    beta: float
    certificate: Certificate
    untrained_bound: float | None = None
    holdout: Certificate | None = None


class _Run(NamedTuple):
    """One co-clustering training run: its score (lower is better), β, start and result."""

    score: float
    beta: float
    start: Clustering
    posterior: Clustering


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Settings:
    """The settings that `CoClustering` describes, and shares with `GraphClustering`."""

    labels: Sequence[Any] = (1, 2, 3, 4, 5)
    loss: str = "absolute"
    delta: float = 0.05
    prior: str = "combinatorial"
    beta: float | str = "bound"
    bound: str = "best"
    predictor: str | None = None
    restarts: int = 4
    steps: int = 40
    choose_clusters: bool = False
    random_state: int | np.random.RandomState | None = 0


class Training:
    """Checks an estimator's settings, and has a `fit` that trains and certifies by them."""

    def __init__(self, given: Settings, n_clusters: Any, shape: Any, graph: str | None) -> None:
        scale, self.ledger = Scale.of(given.labels, given.loss), Ledger.of(given.delta)
        self.predictor = given.predictor or ("mean" if scale.power else "mode")
        checked_predictor(self.predictor, scale)
        bound_for(given.bound, scale)
        one_of("prior", given.prior, ("combinatorial", "learned"))
        self.given, self.n_clusters, self.shape = given, n_clusters, shape
        self.restarts, self.steps = count("restarts", given.restarts), count("steps", given.steps)
        seed = check_random_state(given.random_state).randint(2**31, size=4)
        self.rng = np.random.default_rng(seed)
        if isinstance(beta := given.beta, str):
            one_of("beta, if it is no number,", beta, ("bound", "validation"))
        self.beta: Any = beta if isinstance(beta, str) else scalar("beta", beta, POSITIVE)
        if given.choose_clusters:
            if (given.prior, beta) != ("combinatorial", "bound"):
                raise ValueError('choose_clusters needs prior="combinatorial" and beta="bound"')
            sizes = n_clusters[0] if graph else math.prod(n_clusters)
            self.ledger = self.ledger.charging({"n_clusters": sizes})

    def fit(self, ratings: Ratings) -> FittedClustering:
        """Train and certify. `ratings` has a row for each item that occurs, and no others."""
        rows, scale = ratings._rows, ratings._scale  # unsound entries are refused before the search
        if self.given.prior == "combinatorial":
            posterior, beta = self._search(ratings, self.beta)
            certificate = self._certify(posterior, ratings, None, self.ledger)
            return FittedClustering(ClusterPredictor.of(posterior, scale), beta, certificate)

        seen, unseen = _split(ratings, rows.shuffled(self.rng), math.ceil(ratings.n / 4))
        prior, others = self._learn_prior(seen)
        posterior, beta = self._search(unseen, self.beta, prior)
        fixed = ClusterPredictor.of(prior, scale, others)
        of_prior = self._test_set(fixed, seen._rows, unseen._rows)
        if self.beta == "bound" and self.given.bound == "best":
            for_prior, for_posterior = self.ledger.keeping_prior()
            untrained = of_prior(self.predictor, for_prior)
        else:
            untrained, for_posterior = self._certify(prior, unseen, prior, self.ledger), self.ledger
        certificate = self._certify(posterior, unseen, prior, for_posterior)
        found = Certified(certificate=certificate, posterior=posterior, settings={"beta": beta})
        if self.beta == "bound":
            kept = Certified(certificate=untrained, posterior=prior, settings={"beta": 0.0})
            found = found.unless(kept)
        predictor = ClusterPredictor.of(found.posterior, scale, others)
        holdout = of_prior(f"prior's {self.predictor}", self.ledger)
        beta, certificate = found.settings["beta"], found.certificate
        return FittedClustering(predictor, beta, certificate, untrained.bound, holdout)

    def _certify(
        self, posterior: Clustering, ratings: Ratings, prior: Clustering | None, ledger: Ledger
    ) -> Certificate:
        options: Any = {"bound": self.given.bound, "predictor": self.predictor, "shape": self.shape}
        return certify_clustering(posterior, ratings, delta=ledger, prior=prior, **options)

    def _bound(self, posterior: Clustering, ratings: Ratings, prior: Clustering | None) -> float:
        """Approximate the Gibbs bound quickly, in the precision of training, to rank posteriors."""
        bound = bound_for(self.given.bound, ratings._scale)
        delta = max(self.ledger.delta(), 1e-30)  # within float32
        both = [ratings] if ratings._rows.copies is None else [ratings, ratings._originals]
        found = ((measure(posterior, x, prior, self.shape), float(x.n)) for x in both)
        return float(np.max([_value(*each, delta, bound) for each in found]))

    def _test_set(
        self, prior: ClusterPredictor, seen: Rows, unseen: Rows
    ) -> Callable[[str, Ledger], Certificate]:
        """Return a function that certifies the prior's own predictions by a test-set bound.

        It takes a predictor name and a δ ledger. The bound counts `unseen`, and `seen` tunes it.
        """
        some = seen.examples(0, _MOST_VALIDATION)
        expected, losses = (prior.losses(self.predictor, x).clip(0, 1) for x in (some, unseen))

        def certify(name: str, ledger: Ledger) -> Certificate:
            claim = Claim(n=unseen.n, predictor=Predictor(name), quantity=prior.scale.quantity)
            claim = claim.but(assumptions=(*unseen.assumptions, UNSEEN), rounding=PRODUCTS)
            if self.predictor == "mode":
                return claim.certify_mistakes(losses, unseen, ledger)
            return certify_bet(claim, losses, unseen, expected, ledger)

        return certify

    def _learn_prior(self, ratings: Ratings) -> tuple[Clustering, list[np.ndarray]]:
        """Learn a prior. Return it, and each axis's cluster probabilities for unseen items.

        It is fitted to the items that have entries, so that it cannot tell which others occur.
        """
        ends = [ratings._pairs] if ratings.graph else list(ratings._pairs.T)
        items, places = zip(*(np.unique(end, return_inverse=True) for end in ends), strict=True)
        own = ratings._part(ratings._rows.with_data((np.column_stack(places), ratings._values)))
        own.shape = tuple(map(len, items)) * (2 if ratings.graph else 1)
        fitted, _ = self._search(own, "validation")
        sides, others = [], []
        for logits, present, n in zip(fitted.assignments, items, ratings.shape, strict=False):
            typical = np.log(softmax(np.asarray(logits), axis=1).mean(axis=0))
            sides.append(np.tile(typical, (n, 1)))
            sides[-1][present] = logits
            others.append(softmax(typical.astype(np.float64)))
        return dataclasses.replace(fitted, assignments=tuple(map(jnp.asarray, sides))), others

    def _search(self, ratings: Ratings, rule: Any, prior: Any = None) -> tuple[Clustering, float]:
        """Train from several starts and weights β of the risk. Return the best posterior and its β.

        The choice costs no δ. Only the best run is kept, to save memory, and its start is then
        trained again at β/√2 and β·√2. `rule` is a number for β, "bound" or "validation".
        """
        entries, scale, powers = ratings, ratings._scale, range(-5, 2)
        if rule == "validation":
            rows = ratings._rows.in_order(self.rng.permutation(ratings.n))
            entries, held = _split(ratings, rows, min(_MOST_VALIDATION, math.ceil(ratings.n / 10)))
            is_new, powers = held._rows.is_original, range(-3, 3)
            if is_new is not None and is_new.any():  # copies would reward learning by heart
                held = held._originals
        starts: Iterable[Clustering]
        if prior is None:
            key, restarts = jax.random.key(self.rng.integers(2**31)), self.restarts
            starts = initial_clusterings(entries, self.n_clusters, restarts=restarts, key=key)
        else:
            starts, restarts, powers = [prior], 1, range(-8, 0)
        betas, between = [rule], []
        if isinstance(rule, str):  # powers of 2, over the risk of the best constant
            some = ratings._values[:: 1 + ratings.n // 10_000]
            risk = max(1e-6, min(float(scale.losses(some, knot).mean()) for knot in scale.knots))
            betas, between = [2.0**power / risk for power in powers], [2**-0.5, 2**0.5]
        runs, is_hard = restarts * len(betas) + len(between), rule != "bound" and prior is None
        descend = functools.partial(block_updates, prior=prior, hard_cells=is_hard)

        def score(posterior: Clustering, beta: float) -> float:
            if rule == "validation":
                predictor = ClusterPredictor.of(posterior, scale)
                return predictor.losses(self.predictor, held._rows).mean()
            if rule == "bound":
                return self._bound(posterior, ratings, prior)
            evidence = measure(posterior, ratings, prior)
            return beta * ratings.n * float(evidence.risk) + float(evidence.kl)

        def run(start: Clustering, beta: float) -> _Run:
            posterior = descend(start, entries, beta, steps=self.steps)
            value = score(posterior, beta) if runs > 1 else 0.0
            bar.update()
            return _Run(math.inf if math.isnan(value) else value, beta, start, posterior)

        with progress_bar(runs, shown=True, unit="run") as bar:
            best = min((run(start, beta) for start in starts for beta in betas), key=_score)
            best = min([best, *(run(best.start, best.beta * step) for step in between)], key=_score)
            if self.given.choose_clusters:
                best = _fewer_clusters(best, functools.partial(run, beta=best.beta), entries.n)
        if entries is ratings:
            return best.posterior, best.beta
        # A few more steps let the posterior learn from the validation entries too.
        return descend(best.posterior, ratings, best.beta, steps=-(-self.steps // 4)), best.beta


@jax.jit(static_argnums=3)
def _value(evidence: Evidence, n: Any, delta: Any, bound: Bound) -> jax.Array:
    claim = Claim(n=n, bound=bound)
    return claim.value(claim.select(evidence), delta)


def _split(ratings: Ratings, rows: Rows, size: int) -> tuple[Ratings, Ratings]:
    """Split the ratings in two, with the last `size` of the shuffled `rows` in the second part."""
    if (cut := rows.n - size) < 1:
        raise ValueError("there are too few entries to set some aside")
    return ratings._part(rows.examples(0, cut)), ratings._part(rows.examples(cut))


def _fewer_clusters(best: _Run, run: Callable[[Clustering], _Run], entries: int) -> _Run:
    """Greedily merge clusters and retrain while that helps, and return the best run found."""
    posterior, failures = best.posterior, 0
    # Every new shape is compiled anew, so clusters that are copies or empty go without a run.
    for axis in range(len(posterior.assignments)):
        while posterior.assignments[axis].shape[1] > 1:
            smaller, change = merged(posterior, axis)
            if change * entries > 1:
                break
            posterior = smaller
    best = min(best, run(posterior), key=_score)
    while failures < _PATIENCE and max(posterior.cells.shape[:-1]) > 1:
        axes = [k for k, side in enumerate(posterior.assignments) if side.shape[1] > 1]
        found = min((run(merged(posterior, axis)[0]) for axis in axes), key=_score)
        posterior = found.posterior
        best, failures = (found, 0) if found.score < best.score else (best, failures + 1)
    return best


def initial_clusterings(
    ratings: Ratings, n_clusters: Sequence[int], *, key: Array, restarts: int = 4
) -> Iterator[Clustering]:
    """Generate random initial clusterings, of two kinds in turn, as float64 NumPy arrays.

    One kind sorts the items by their mean rating. The other is k-means on the leading singular
    vectors, and finds blocks that the means do not show. The 0/1 loss has only the second.

    Args:
        ratings: The entries.
        n_clusters: The number of clusters along each axis. For a graph, (k, k).
        key: The source of randomness.
        restarts: How many starts to give.
    """
    scale, shape, graph, knots = ratings._scale, ratings.shape, ratings.graph, ratings._scale.knots
    clusters = checked_clusters(n_clusters, len(shape), len(knots))
    if graph and clusters[0] != clusters[1]:
        raise ValueError(f"n_clusters of a graph must be (k, k), got {n_clusters}")
    pairs, values = ratings._pairs, ratings._values
    if graph == "undirected":
        pairs, values = np.vstack([pairs, pairs[:, ::-1]]), np.tile(values, 2)
    rng = np.random.default_rng(on_host(one_key(key)))
    axes, ends = range(1 if graph else len(shape)), 2 if graph else 1
    residuals, spread = values - values.mean(), values.std() + 1e-12

    def by_means() -> Any:
        """Initialise clusters by quantiles of items' mean ratings, and cells additively."""
        assignments, effects = [], []
        for axis in axes:
            counts = np.bincount(pairs[:, axis], minlength=shape[axis])
            means = np.bincount(pairs[:, axis], residuals, shape[axis]) / (counts + 3)
            levels = (np.arange(clusters[axis]) + 0.5) / clusters[axis]
            effects.append(np.quantile(means, levels, weights=counts, method="inverted_cdf"))
            gaps = (means[:, None] - effects[-1]) / (0.3 * spread)
            assignments.append(softmax(-(gaps**2), axis=1))
        cells = rng.normal(values.mean() + 1.5 * sum(np.ix_(*effects * ends)), 0.45 * spread)
        return assignments, abs(cells[..., None] - knots).argmin(axis=-1)

    @functools.cache
    def embeddings() -> list[np.ndarray]:
        along = range(2) if graph == "directed" else axes
        embed = functools.partial(_tallies.spectral_embedding, pairs, residuals, shape)
        found = [embed(axis, clusters[axis], rng) for axis in along]
        return [np.hstack(found)] if graph else found

    def by_vectors() -> Any:
        """Clusters by k-means on the singular vectors, and the best label for each cell."""
        found = [_tallies.k_means(x, clusters[a], rng) for a, x in enumerate(embeddings())]
        places = [side[items] for side, items in zip(found * ends, pairs.T, strict=True)]
        nearest = np.searchsorted((knots[1:] + knots[:-1]) / 2, values)
        cells = (*clusters, len(knots))
        seen = np.bincount(np.ravel_multi_index([*places, nearest], cells), None, math.prod(cells))
        counts = seen.reshape(cells) + np.bincount(nearest, None, len(knots)) / len(nearest)
        return [np.eye(clusters[a])[found[a]] for a in axes], (counts @ scale.matrix).argmin(-1)

    def start(number: int) -> Clustering:
        assignments, labels = by_means() if scale.power and number % 2 == 0 else by_vectors()
        *sides, cells = (
            np.log((1 - _SMOOTHING) * rows + _SMOOTHING / rows.shape[-1])
            for rows in (*assignments, np.eye(len(knots))[labels])
        )
        return Clustering(tuple(sides), cells, graph=graph)

    return map(start, range(count("restarts", restarts)))


def merged(posterior: Clustering, axis: int) -> tuple[Clustering, float]:
    """Merge two clusters of an axis. Return the result, and the rough increase in mean loss.

    The pair is that of Ward's rule: clusters that predict alike, or of which one is nearly empty.
    """
    sides = [softmax(np.asarray(side, np.float64), axis=1) for side in posterior.assignments]
    cells = softmax(np.asarray(posterior._all_cells(), np.float64), axis=-1)
    sizes = [side.mean(axis=0) + LEAST_PROBABILITY for side in sides]
    sizes *= 2 if posterior.graph else 1
    ends = (0, 1) if posterior.graph else (axis,)  # a graph's clusters lie along both
    own, distances = sizes[axis], 0.0
    for end in ends:
        others = np.ix_(*(np.ones(len(s)) if k == end else s for k, s in enumerate(sizes)))
        weighted = cells.cumsum(axis=-1) * np.sqrt(math.prod(others))[..., None]
        profiles = np.moveaxis(weighted, end, 0).reshape(len(own), -1)
        distances += cdist(profiles, profiles, "sqeuclidean")
    costs = distances * np.outer(own, own) / np.add.outer(own, own) + np.diag(own * np.inf)
    kept, dropped = sorted(np.unravel_index(costs.argmin(), costs.shape))

    joining = np.eye(len(own))
    joining[dropped, kept] = 1
    joining = np.delete(joining, dropped, axis=1)
    sides[axis] = sides[axis] @ joining
    averaging = joining * own[:, None] / (own @ joining)
    for end in ends:
        cells = np.moveaxis(np.tensordot(cells, averaging, (end, 0)), -1, end)
    logits = (np.log(x + LEAST_PROBABILITY).astype(posterior.cells.dtype) for x in (cells, *sides))
    cells, *sides = jax.device_put([*logits])
    return Clustering(tuple(sides), cells, graph=posterior.graph), float(costs.min())
