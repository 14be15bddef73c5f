"""How `CoClustering` and `GraphClustering` split their entries, train, certify and predict."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from pbjax import bounds
from pbjax._numerics.checks import POSITIVE, one_of, scalar
from pbjax._progress import progress_bar
from pbjax._rows import Counted, Rows
from pbjax.certificates import PRODUCTS, Certificate, Claim, Evidence, Ledger
from pbjax.models._learned import best_stake, certify_bet
from pbjax.models._tallies import expected_cells
from pbjax.models.coclustering._clustering import (
    BOUNDS,
    UNSEEN,
    Clustering,
    block_updates,
    certify_clustering,
    competing_bounds,
    measure,
)
from pbjax.models.coclustering._ratings import Ratings, Scale
from pbjax.models.coclustering._starts import initial_clusterings, merged
from pbjax.predictors import Predictor
from pbjax.problems import Certified

_MOST_VALIDATION = 100_000  # entries
_PATIENCE = 2  # merges in a row that may fail to gain


@dataclasses.dataclass(frozen=True)
class ClusterPredictor:
    """A clustering as probabilities. Each axis has a last row for all items without their own."""

    assignments: tuple[np.ndarray, ...]
    cells: np.ndarray
    scale: Scale

    @classmethod
    def of(cls, posterior: Clustering, scale: Scale, others: Sequence[np.ndarray] = ()) -> Self:
        """The predictor of a posterior. `others` has the last rows, which default to mean rows."""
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
    """A trained predictor with its certificate. The last two fields need a learned prior."""

    predictor: ClusterPredictor
    beta: float
    certificate: Certificate
    untrained_bound: float | None = None
    holdout: Certificate | None = None


class _Run(NamedTuple):
    """One run of block updates. The lowest score is the best."""

    score: float
    beta: float
    start: Clustering
    posterior: Clustering


@dataclasses.dataclass(frozen=True)
class Training:
    """The settings of `CoClustering`, which are checked here, and the fit that they describe."""

    n_clusters: tuple[int, ...]
    shape: tuple[int, ...]
    ledger: Ledger
    prior: str
    beta: Any
    bound: str
    predictor: str
    restarts: int
    steps: int
    choose_clusters: bool
    rng: np.random.Generator

    def __post_init__(self) -> None:
        one_of("bound", self.bound, ("best", *BOUNDS))
        one_of("prior", self.prior, ("combinatorial", "learned"))
        if isinstance(self.beta, str):
            one_of("beta, if it is no number,", self.beta, ("bound", "validation"))
        else:
            object.__setattr__(self, "beta", scalar("beta", self.beta, POSITIVE))
        if self.choose_clusters and (self.prior, self.beta) != ("combinatorial", "bound"):
            raise ValueError('choose_clusters needs prior="combinatorial" and beta="bound"')

    def fit(self, ratings: Ratings) -> FittedClustering:
        """Train and certify. `ratings` has a row for each item that occurs, and no others."""
        rows, scale = ratings._rows, ratings._scale  # unsound entries are refused before the search
        if self.prior == "combinatorial":
            posterior, beta = self._search(ratings)
            certificate = self._certify(posterior, ratings, None, self.ledger)
            return FittedClustering(ClusterPredictor.of(posterior, scale), beta, certificate)

        seen, unseen = _split(ratings, rows.shuffled(self.rng), math.ceil(ratings.n / 4))
        prior, others = self._learn_prior(seen)
        posterior, beta = self._search(unseen, prior)
        fixed = ClusterPredictor.of(prior, scale, others)
        of_prior = self._test_set(fixed, seen._rows, unseen._rows)
        if self.beta == "bound" and self.bound == "best":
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
        options: Any = {"bound": self.bound, "predictor": self.predictor, "shape": self.shape}
        return certify_clustering(posterior, ratings, delta=ledger, prior=prior, **options)

    def _bound(self, posterior: Clustering, ratings: Ratings, prior: Clustering | None) -> float:
        """About the Gibbs bound of `_certify`, but quickly and in the precision of training."""
        rivals = competing_bounds(self.bound, ratings._scale)
        delta = max(self.ledger.delta() / len(rivals), 1e-30)  # within float32
        both = [ratings] if ratings._rows.copies is None else [ratings, ratings._originals]
        found = ((measure(posterior, x, prior, self.shape), float(x.n)) for x in both)
        return float(np.max([_least_bound(*each, delta, rivals) for each in found]))

    def _test_set(
        self, prior: ClusterPredictor, seen: Rows, unseen: Rows
    ) -> Callable[[str, Ledger], Certificate]:
        """A function that certifies the prior's predictor on the unseen rows, given its name."""
        some = seen.examples(0, _MOST_VALIDATION)
        expected, losses = (prior.losses(self.predictor, x).clip(0, 1) for x in (some, unseen))

        def certify(name: str, ledger: Ledger) -> Certificate:
            claim = Claim(n=unseen.n, predictor=Predictor(name), quantity=prior.scale.quantity)
            claim = claim.but(assumptions=(*unseen.assumptions, UNSEEN), rounding=PRODUCTS)
            if self.predictor == "mode":
                return claim.certify_mistakes(losses, unseen, ledger)

            def bet(counted: Counted) -> Certificate:
                stake = best_stake(expected, counted.n, ledger.total)
                return certify_bet(claim.but(n=counted.n), losses[counted.rows], stake, ledger)

            return unseen.certified(bet)

        return certify

    def _learn_prior(self, ratings: Ratings) -> tuple[Clustering, list[np.ndarray]]:
        """The prior, and for each axis its probabilities for an item that has no entries here.

        It is fitted to the items that have entries, so that it cannot tell which others occur.
        """
        ends = [ratings._pairs] if ratings.graph else list(ratings._pairs.T)
        items, places = zip(*(np.unique(end, return_inverse=True) for end in ends), strict=True)
        own = ratings._part(ratings._rows.with_data((np.column_stack(places), ratings._values)))
        own.shape = tuple(map(len, items)) * (2 if ratings.graph else 1)
        fitted, _ = dataclasses.replace(self, beta="validation")._search(own)
        sides, others = [], []
        for logits, present, n in zip(fitted.assignments, items, ratings.shape, strict=False):
            typical = np.log(softmax(np.asarray(logits), axis=1).mean(axis=0))
            sides.append(np.tile(typical, (n, 1)))
            sides[-1][present] = logits
            others.append(softmax(typical.astype(np.float64)))
        return dataclasses.replace(fitted, assignments=tuple(map(jnp.asarray, sides))), others

    def _search(self, ratings: Ratings, prior: Any = None) -> tuple[Clustering, float]:
        """The best posterior over the starts and β, with its β. Choosing among posteriors is free.

        Only the best run is kept, since those of a large table are large. Its start is then run
        again at the two values of β halfway to its neighbours.
        """
        entries, scale, powers = ratings, ratings._scale, range(-5, 2)
        if self.beta == "validation":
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
        betas, between = [self.beta], []
        if isinstance(self.beta, str):  # powers of 2, over the risk of the best constant
            some = ratings._values[:: 1 + ratings.n // 10_000]
            risk = max(1e-6, min(float(scale.losses(some, knot).mean()) for knot in scale.knots))
            betas, between = [2.0**power / risk for power in powers], [2**-0.5, 2**0.5]
        runs, is_hard = restarts * len(betas) + len(between), self.beta != "bound" and prior is None
        descend = functools.partial(block_updates, prior=prior, hard_cells=is_hard)

        def score(posterior: Clustering, beta: float) -> float:
            if self.beta == "validation":
                predictor = ClusterPredictor.of(posterior, scale)
                return predictor.losses(self.predictor, held._rows).mean()
            if self.beta == "bound":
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
            if self.choose_clusters:
                best = _fewer_clusters(best, functools.partial(run, beta=best.beta), entries.n)
        if entries is ratings:
            return best.posterior, best.beta
        # A few more steps let the posterior learn from the validation entries too.
        return descend(best.posterior, ratings, best.beta, steps=-(-self.steps // 4)), best.beta


@jax.jit(static_argnums=3)
def _least_bound(evidence: Evidence, n: Any, delta: Any, rivals: tuple[str, ...]) -> jax.Array:
    claims = [Claim(n=n, bound=getattr(bounds, name)) for name in rivals]
    return jnp.stack([claim.value(claim.select(evidence), delta) for claim in claims]).min()


def _split(ratings: Ratings, rows: Rows, size: int) -> tuple[Ratings, Ratings]:
    """The ratings on all but the last `size` of their shuffled rows, and on those last ones."""
    if (cut := rows.n - size) < 1:
        raise ValueError("there are too few entries to set some aside")
    return ratings._part(rows.examples(0, cut)), ratings._part(rows.examples(cut))


def _fewer_clusters(best: _Run, run: Callable[[Clustering], _Run], entries: int) -> _Run:
    """The best run on a path of merges, each along the axis on which it does best."""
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


def _score(run: _Run) -> float:
    return run.score
