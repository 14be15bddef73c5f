"""`svm_grid`: train a grid of SVMs, and let the bound choose among them and among priors."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax import bounds
from pbjax._numerics.checks import (
    AT_LEAST_ONE,
    OPEN_UNIT,
    POSITIVE,
    check_list,
    count,
    one_of,
    scalar,
)
from pbjax._numerics.precision import float64
from pbjax._rows import Counted, Rows, column_names
from pbjax._rows.splitting import BY_CONTENT
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._baseline import beside_constant
from pbjax.certificates._claim import PRODUCTS, Claim, Evidence, error_rate
from pbjax.certificates._ledger import BOUND, PRIOR
from pbjax.certificates._theorems import Bound
from pbjax.models._sample import Sample
from pbjax.models.linear._kernels import FIXED_INPUTS, KernelFunction, KernelList
from pbjax.models.linear._losses import margin_risk
from pbjax.models.linear._predictors import KernelClassifier, classes_and_signs
from pbjax.models.linear._selection import (
    MUS,
    ROWS_PER_STEP,
    ListSearch,
    bound_on_predictor,
    claimed_margin,
    in_one_cell,
    lengths,
    margins,
    position,
)
from pbjax.models.linear._svm_learners import LEARNERS, MINIMISERS, Learner, Solutions
from pbjax.posteriors import ElongatedGaussian, Gaussian
from pbjax.predictors import Predictor
from pbjax.sweeps import Sweep

_MOST_ROWS = 20_000
_COSTS = {"probit": (0.3, 1.0, 3.0), "kl": (1.0,)}
_POOL = (
    "The labelled rows were picked uniformly at random from the pool. The kernel, every list of "
    "settings and any scaling may depend on the pool's inputs, but not on the pick or the labels."
)


class Options(TypedDict, total=False):
    """The keywords that `SVMGrid.select` and `SVMGrid.sweep` share."""

    prior: str
    eta: Any
    tau: Any
    mu: Any
    predictor: str
    radius: float | None
    unlabelled: int | None


def svm_grid(
    X: Any,
    y: Any,
    *,
    learner: str = "svm",
    kernel: str | KernelFunction = "rbf",
    sigma: Any = None,
    C: Any = None,
    intercept: Any = (0.125, 0.5),
    degree: int = 3,
    prior_fraction: float = 0.5,
    restarts: int = 3,
    landmarks: int = 2048,
    groups: str | None = None,
    random_state: int = 0,
) -> "SVMGrid":
    """A two-class learner at every width σ and cost C, trained when first needed.

    `X` is used as it is. Scale it by known ranges or by other rows: scaling by its own statistics
    voids the certificate.

    Args:
        X: The inputs, or for a precomputed kernel its square matrix.
        y: Two labels.
        learner: "svm"; "prior-svm", which is regularised towards an SVM on the prior's rows;
            "eta-prior-svm", which may also rescale that SVM for free; "probit", which minimises
            Catoni's bound; or "kl", which minimises the kl bound.
        kernel: "rbf", exp(−‖x − z‖²/2σ²); "linear", ⟨x,z⟩/σ²; "poly", (⟨x,z⟩/σ² + 1)^degree;
            "precomputed"; or a function of two matrices of rows.
        sigma: The widths. The default suits columns of variance 1: √d, times ¼ to 4 for "rbf".
        C: The costs: by default 0.01 to 10⁴, or 0.3 to 3 for "probit". "kl" has none.
        intercept: The values β of the constant feature that carries the bias.
        degree: That of the "poly" kernel.
        prior_fraction: The share of rows that a learned prior is trained on.
        restarts: The number of starts of "probit" and "kl".
        landmarks: The most rows whose features span the solutions of "probit" and "kl".
        groups: "independent" vouches that equal rows are no copies, as in `Rows`.
        random_state: The seed of the split and the restarts.

    Example:
        >>> X = np.random.default_rng(0).normal(size=(2000, 2))
        >>> model = svm_grid(X, X[:, 0] > 0).select(prior="learned", predictor="gibbs")
        >>> model.certificate.n, model.certificate.bound < 0.1
        (1000, True)
    """
    one_of("learner", learner, LEARNERS)
    if learner == "kl" and C is not None:
        raise ValueError("the kl learner has no C")
    kernels = KernelList.of(X, kernel, sigma, degree)
    classes, signs = classes_and_signs(y, len(kernels.X))
    if learner not in MINIMISERS and len(signs) > _MOST_ROWS:
        raise ValueError(f"an SVM takes at most {_MOST_ROWS:,} rows: use PACBayesClassifier")
    rows, rng = kernels.rows(signs, groups), np.random.default_rng(random_state)
    sample = Sample.of(rows, kernels.points, signs, rows.order(rng))
    cut = round(scalar("prior_fraction", prior_fraction, OPEN_UNIT) * sample.n)
    trainer = Learner(
        name=learner,
        kernels=kernels,
        sample=sample,
        cut=min(max(cut, 1), sample.n - 1),
        costs=check_list("C", _COSTS.get(learner, np.logspace(-2, 4, 7)) if C is None else C),
        intercepts=check_list("intercept", intercept),
        restarts=count("restarts", restarts),
        landmarks=count("landmarks", landmarks),
        seed=random_state,
    )
    return SVMGrid(trainer, classes, column_names(X))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SVMGrid:
    """What `svm_grid` returns. One grid serves any number of priors, but each is a separate claim.

    `select` and `sweep` share these options:

    - `prior`: "origin" is N(0, I). "learned" lies η along the solution on the prior's rows, which
      then leave the bound. "expectation" lies at η·E[yφ(x)], and costs half of δ but no rows.
    - `eta`: the list of η, by default ten from 1 to 100. It is charged.
    - `tau`: the list of τ, the prior's standard deviation along its direction. It is charged.
    - `mu`: the lengths to try for the posterior's mean. They are free.
    - `predictor`: "deterministic" or "gibbs".
    - `radius`: for the expectation prior, a bound on √κ(x, x) over every x that can occur. The
      "rbf" kernel needs none.
    - `unlabelled`: bound the error on this many other rows of a fixed pool, from which the labelled
      ones were picked at random. The inputs of the whole pool may then be used for scaling.
    """

    _learner: Learner
    _classes: np.ndarray
    _columns: tuple[str, ...] | None

    def sweep(self, *, delta: Any = 0.05, **options: Unpack[Options]) -> Sweep:
        """The bound at every σ, C, β, η, τ, margin, μ and δ, in one compiled call."""
        return GridBound(self._learner, **options).search().sweep(delta)

    def select(
        self,
        *,
        delta: float = 0.05,
        choices: Mapping[str, int] | None = None,
        **options: Unpack[Options],
    ) -> KernelClassifier:
        """The classifier with the smallest bound, certified with every list charged.

        `choices` holds anything else that was picked with these rows, such as `{"prior": 3}`.
        """
        bound, learner = GridBound(self._learner, **options), self._learner
        outside = Ledger.of(delta, choices=choices)
        at = bound.search().best(outside)
        with float64():
            cell = tuple(map(int, bound.cell(at["sigma"], at["C"], at["intercept"])))
        untrained = None
        if bound.prior == "learned":
            untrained = bound.certificate(learner.priors, at | {"mu": at["eta"]}, outside).bound
        winner = learner.posteriors.expansions[cell[0]].pick(*cell[1:]).pruned()
        found = bound.certificate(learner.posteriors, at, outside)
        return KernelClassifier(
            certificate=beside_constant(found, learner.sample.labels, learner.sample.weights),
            columns=self._columns,
            settings=at,
            _mean=winner.times(at["mu"] / learner.posteriors.norms[cell]),
            classes=self._classes,
            untrained_bound=untrained,
        )


@dataclasses.dataclass(frozen=True)
class GridBound:
    """A learner's grid, and the `Options` under which it is judged."""

    learner: Learner
    prior: str = "origin"
    eta: Any = None
    tau: Any = None
    mu: Any = None
    predictor: str = "deterministic"
    radius: float | None = None
    unlabelled: int | None = None

    def __post_init__(self) -> None:
        one_of("prior", self.prior, ("origin", "learned", "expectation"))
        if self.prior == "origin" and not (self.eta is None and self.tau is None):
            raise ValueError("eta and tau need prior='learned' or prior='expectation'")
        if self.prior != "expectation" and self.radius is not None:
            raise ValueError("radius is for prior='expectation'")
        if self.prior == "expectation" and self.unlabelled is not None:
            raise ValueError("the expectation prior needs a distribution, which a pool lacks")

    def search(self) -> ListSearch:
        """The bound over all lists."""
        charged, free = self._lists()
        measures = [(c.n, self._measurer(self.learner.posteriors, c)) for c in self._rows.countings]
        # A cell is handed an equal part of δ. The ledger's shares are fixed multiples of that.
        some = Ledger.of(0.5)
        part = some.charging(lengths(charged)).delta()
        for_bound, for_mean = self._ledger(some).delta() / part, self._mean_delta(some) / part

        def bound(delta: Array, **at: Array) -> Array:
            found = [(n, measure(for_mean * delta, **at)) for n, measure in measures]
            values = [self._theorem(e.risk, e.kl, n, for_bound * delta) for n, e in found]
            looser = functools.reduce(jnp.maximum, values)
            return bound_on_predictor(looser, at["margin"], self.predictor)

        return ListSearch(bound, charged, free)

    def certificate(
        self, solutions: Solutions, at: Mapping[str, float], outside: Ledger
    ) -> Certificate:
        """The certificate of one cell of `solutions`, with the caller's δ and choices `outside`."""
        entries = {**at, "delta": self._mean_delta(outside)}

        def certify(counted: Counted) -> Certificate:
            evidence = in_one_cell(self._measurer(solutions, counted), entries)
            claim = self._claim(counted.n, at["mu"], at["margin"])
            return claim.certify(evidence, self._ledger(outside))

        return self._rows.certified(certify)

    def cell(self, sigma: Any, C: Any, intercept: Any) -> tuple[Array, Array, Array]:
        """The index of these settings in the tables of `Solutions`."""
        learner = self.learner
        width = position(learner.kernels.widths, sigma)
        return width, position(learner.costs, C), position(learner.intercepts, intercept)

    def _lists(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The charged lists and the free ones. C is charged only where it shapes the prior."""
        learner = self.learner
        charged = {"sigma": learner.kernels.widths, "intercept": learner.intercepts}
        free: dict[str, np.ndarray] = {}
        (charged if self.prior == "learned" else free)["C"] = learner.costs
        if self.prior != "origin":
            etas = np.linspace(1, 100, 10) if self.eta is None else self.eta
            charged["eta"] = check_list("eta", etas, POSITIVE)
            charged["tau"] = check_list("tau", 1 if self.tau is None else self.tau, AT_LEAST_ONE)
        charged["margin"] = margins(self.predictor)
        free["mu"] = check_list("mu", MUS if self.mu is None else self.mu)
        return charged, free

    @property
    def _rows(self) -> Rows:
        """The last rows of the sample, which the prior never saw."""
        start = self.learner.cut if self.prior == "learned" else 0
        return self.learner.sample.rows.take(slice(start, None))

    @property
    def _theorem(self) -> Bound:
        if self.unlabelled is None:
            return bounds.seeger
        return functools.partial(
            bounds.transductive, unlabelled=count("unlabelled", self.unlabelled)
        )

    def _shares(self, outside: Ledger) -> Ledger:
        """The caller's ledger. The expectation prior takes half of it to estimate its mean."""
        if self.prior != "expectation":
            return outside
        return Ledger(dict.fromkeys([BOUND, PRIOR], outside.total / 2), outside.choices)

    def _ledger(self, outside: Ledger) -> Ledger:
        return self._shares(outside).charging(lengths(self._lists()[0]))

    def _mean_delta(self, outside: Ledger) -> float:
        """What the estimate of E[yφ(x)] may spend. Only the width and the intercept change φ."""
        if self.prior != "expectation":
            return 0.0
        lists = lengths(self._lists()[0])
        kernels = {name: lists[name] for name in ("sigma", "intercept")}
        return self._shares(outside).charging(kernels).delta(PRIOR)

    def _claim(self, n: int, mu: float, margin: float) -> Claim:
        qualifier, assumptions = "", [*self._rows.assumptions, *self.learner.kernels.assumptions]
        if self.unlabelled is not None:
            assumptions = [_POOL, *(a for a in assumptions[1:] if a != FIXED_INPUTS)]
            qualifier = f"on the {self.unlabelled:,} unlabelled rows"
            qualifier += " (in expectation)" if self.predictor == "gibbs" else ""
        if self.prior == "learned":
            assumptions.append(BY_CONTENT)
        if self.radius is not None:
            assumptions.append(f"No input that can occur has √κ(x, x) above {self.radius}.")
        return Claim(
            bound=self._theorem,
            n=n,
            predictor=Predictor(self.predictor, margin=claimed_margin(margin, self.predictor)),
            quantity=error_rate(qualifier),
            assumptions=assumptions,
            # The KL comes from a cosine, whose error it multiplies by μ².
            rounding=PRODUCTS._replace(absolute_kl=PRODUCTS.relative * mu**2),
        )

    def _measurer(self, solutions: Solutions, counted: Counted) -> Callable[..., Evidence]:
        """The evidence in a cell, as a function of `_mean_delta` and of an entry from each list."""
        learner, n, rows = self.learner, counted.n, counted.rows - len(self._rows)  # from the end
        scores, labels = solutions.unit_scores[..., rows], learner.sample.labels[rows]
        if self.prior != "origin":
            directions = learner.priors if self.prior == "learned" else learner.means(rows)
            cosines, sizes = solutions.cosines(directions), np.sqrt(directions.squared_norms)
        if self.prior == "expectation":
            radius = self._checked_radius()

        def measure(delta: Array, mu: Array, margin: Array, **at: Array) -> Evidence:
            cell = self.cell(at["sigma"], at["C"], at["intercept"])
            units = jnp.asarray(scores)[cell]
            risk = margin_risk(lambda x: mu * x, units, labels, margin, batch_size=ROWS_PER_STEP)
            if self.prior == "origin":
                return Evidence(risk, mu**2 / 2)
            cosine, eta, tau = jnp.asarray(cosines)[cell], at["eta"], at["tau"]
            if self.prior == "learned":
                return Evidence(risk, learned_kl(mu, cosine, eta, tau))
            error = _mean_error(jnp.hypot(radius, at["intercept"]), n, delta)
            length = jnp.asarray(sizes)[cell]
            return Evidence(risk, expectation_kl(mu, cosine, eta, tau, length, error))

        return measure

    def _checked_radius(self) -> float:
        """A bound on √κ(x, x) for every x. The largest in the sample is not one."""
        if (kernels := self.learner.kernels).is_rbf:
            return 1.0
        if self.radius is None:
            raise ValueError("the expectation prior needs radius=, a bound on √κ(x, x) for every x")
        radius = scalar("radius", self.radius, POSITIVE)
        seen = math.sqrt(max(kernel.diagonal(kernels.points).max() for kernel in kernels))
        if seen > radius * (1 + 1e-12):
            raise ValueError(f"radius is {radius}, but a row has √κ(x, x) = {seen}")
        return radius


def learned_kl(mu: Array, cosine: Array, eta: Array, tau: Array) -> Array:
    """The KL from N(μw, I), with ‖w‖ = 1, to a prior η along a learned unit vector.

    The prior is stretched by τ along that vector. Only its `cosine` with w matters.
    """
    mean = mu * jnp.stack([cosine, jnp.sqrt(1 - cosine**2)])
    direction = jnp.array([1.0, 0.0])
    return Gaussian(mean).kl(ElongatedGaussian.along(eta * direction, direction, tau=tau))


def expectation_kl(
    mu: Array, cosine: Array, eta: Array, tau: Array, length: Array, error: Array
) -> Array:
    """A bound on the KL to the prior at η·E[yφ(x)], stretched by τ ≥ 1 along that vector.

    The vector is unknown. `cosine` and `length` describe its sample mean, which is within `error`.
    """
    distance = jnp.hypot(mu * cosine - eta * length, mu * jnp.sqrt(1 - cosine**2)) + eta * error
    wobble = jnp.arcsin(jnp.minimum(1, error / length))
    angle = jnp.minimum(jnp.pi / 2, jnp.arccos(abs(cosine)) + wobble)
    across = jnp.minimum(distance, mu * jnp.sin(angle))
    stretch = jnp.maximum(0, 2 * jnp.log(tau) + tau**-2 - 1)
    return (stretch + (distance / tau) ** 2 + (1 - tau**-2) * across**2) / 2


def _mean_error(radius: Array, n: int, delta: Array) -> Array:
    """How far the mean of n vectors no longer than `radius` strays, with probability 1 − δ."""
    return radius / jnp.sqrt(n) * (1 + jnp.sqrt(-2 * jnp.log(delta)))
