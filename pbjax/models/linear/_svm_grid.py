"""`svm_grid`: train a grid of SVMs, and let the bound choose among them and among priors."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax import bounds
from pbjax._jaxpr.compilation import compile_for
from pbjax._numerics import checks
from pbjax._numerics.checks import check_list, count, one_of, scalar
from pbjax._numerics.precision import float64
from pbjax._rows import Counted, column_names
from pbjax._rows.splitting import BY_CONTENT
from pbjax.certificates import (
    PRODUCTS,
    Certificate,
    Claim,
    Evidence,
    Ledger,
    beside_constant,
    error_rate,
)
from pbjax.models._kernels import classes_and_signs
from pbjax.models.linear._expansion import FIXED_INPUTS, KernelFunction, KernelList
from pbjax.models.linear._losses import MARGINS, margin_risk, predictor_at
from pbjax.models.linear._predictors import MUS, KernelClassifier, ListSearch, position
from pbjax.models.linear._svm_learners import LEARNERS, MINIMISERS, Learner, Solutions
from pbjax.sweeps import Sweep

_MOST_ROWS = 20_000
_COSTS = {"probit": (0.3, 1.0, 3.0), "kl": (1.0,)}
_POOL = (
    "The labelled rows were picked uniformly at random from the pool. The kernel, every list of "
    "settings and any scaling may depend on the pool's inputs, but not on the pick or the labels."
)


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
    """Set up a grid of two-class SVMs over widths σ and costs C, trained when first needed.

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
    rows = kernels.rows(signs, groups)
    order = rows.order(np.random.default_rng(random_state))
    cut = round(scalar("prior_fraction", prior_fraction, checks.OPEN_UNIT) * rows.n)
    trainer = Learner(
        name=learner,
        kernels=kernels,
        rows=rows.with_data((kernels.points, signs), checked=False).in_order(order),
        cut=min(max(cut, 1), rows.n - 1),
        costs=check_list("C", _COSTS.get(learner, np.logspace(-2, 4, 7)) if C is None else C),
        intercepts=check_list("intercept", intercept),
        restarts=count("restarts", restarts),
        landmarks=count("landmarks", landmarks),
        seed=random_state,
    )
    return SVMGrid(trainer, classes, column_names(X))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SVMGrid:
    """A grid of SVMs to certify under any number of priors, each of them a separate claim.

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

    def sweep(self, *, delta: Any = 0.05, **options: Any) -> Sweep:
        """The bound at every σ, C, β, η, τ, margin, μ and δ, in one compiled call."""
        return _GridBound(self._learner, **options).search.sweep(delta)

    def select(
        self, *, delta: float = 0.05, choices: Mapping[str, int] | None = None, **options: Any
    ) -> KernelClassifier:
        """The classifier with the smallest bound, certified with every list charged.

        `choices` holds anything else that was picked with these rows, such as `{"prior": 3}`.
        """
        learner, outside = self._learner, Ledger.of(delta, choices=choices)
        bound = _GridBound(learner, **options)
        at, untrained = bound.search.best(outside), None
        if bound.prior == "learned":
            untrained = bound.certificate(learner.priors, at | {"mu": at["eta"]}, outside).bound
        certificate = bound.certificate(learner.posteriors, at, outside)
        cell = tuple(values.tolist().index(at[name]) for name, values in bound.axes.items())
        winner = learner.posteriors.expansions[cell[0]].pick(*cell[1:]).pruned()
        return KernelClassifier(
            certificate=beside_constant(certificate, learner.rows.data[1], learner.rows.weights),
            columns=self._columns,
            settings=at,
            _mean=winner.times(at["mu"] / learner.posteriors.norms[cell]),
            classes=self._classes,
            untrained_bound=untrained,
        )


class _GridBound:
    """The PAC-Bayes bound over a grid of trained SVMs, under the options of `SVMGrid`.

    Attributes:
        rows: The rows that the bound counts, which the prior never saw.
        axes: The candidate widths, costs and intercepts, by which the SVMs are indexed.
        search: The grid search over these and all other hyperparameters.
    """

    def __init__(
        self,
        learner: Learner,
        prior: str = "origin",
        eta: Any = None,
        tau: Any = None,
        mu: Any = None,
        predictor: str = "deterministic",
        radius: float | None = None,
        unlabelled: int | None = None,
    ) -> None:
        one_of("prior", prior, ("origin", "learned", "expectation"))
        one_of("predictor", predictor, MARGINS)
        if prior == "origin" and not (eta is None and tau is None):
            raise ValueError("eta and tau need prior='learned' or prior='expectation'")
        if prior != "expectation" and radius is not None:
            raise ValueError("radius is for prior='expectation'")
        if prior == "expectation" and unlabelled is not None:
            raise ValueError("the expectation prior needs a distribution, which a pool lacks")
        self.learner, self.prior, self.predictor = learner, prior, predictor
        kernels = learner.kernels
        self.radius = _checked_radius(radius, kernels) if prior == "expectation" else 0.0
        self.rows = learner.rows.examples(learner.cut if prior == "learned" else 0)
        self.axes = {"sigma": kernels.widths, "C": learner.costs, "intercept": learner.intercepts}

        charged, mus = {"sigma": kernels.widths, "intercept": learner.intercepts}, MUS
        free = {"C": learner.costs}
        if prior == "learned":  # C then shapes the prior
            charged["C"] = free.pop("C")
        if prior != "origin":
            charged["eta"] = check_list("eta", np.linspace(1, 100, 10) if eta is None else eta)
            charged["tau"] = check_list("tau", 1 if tau is None else tau, checks.AT_LEAST_ONE)
            mus = np.append(MUS, charged["eta"])  # far from the origin, the best μ is close to η
        charged["margin"] = MARGINS[predictor]
        free["mu"] = check_list("mu", mus if mu is None else mu)
        self.search = ListSearch(self._bound, charged, free)

        words = [*self.rows.assumptions, *kernels.assumptions, *[BY_CONTENT] * (prior == "learned")]
        if radius is not None:
            words.append(f"No input that can occur has √κ(x, x) above {radius}.")
        self.claim = Claim(n=self.rows.n, quantity=error_rate(), assumptions=words)
        if unlabelled is not None:
            self.claim = _on_pool(self.claim, count("unlabelled", unlabelled), predictor)
        self._measures = [self._measurer(learner.posteriors, c) for c in self.rows.countings]

    def _bound(self, delta: Array, **at: Array) -> Array:
        """The bound at one grid point: the looser of those with and without suspected copies."""
        values, delta = [], (delta / 2 if self.prior == "expectation" else delta)
        for counted, measure in zip(self.rows.countings, self._measures, strict=True):
            evidence = measure(delta, at)
            values.append(self.claim.bound(evidence.risk, evidence.kl, counted.n, delta))
        factor = predictor_at(at["margin"], self.predictor).multiplier
        return factor * functools.reduce(jnp.maximum, values)

    def certificate(
        self, solutions: Solutions, at: dict[str, float], outside: Ledger
    ) -> Certificate:
        """Certify the SVM at hyperparameters `at`. `outside` holds δ and the user's choices."""
        if self.prior == "expectation":  # half of δ pays for estimating the prior's mean
            shares = dict.fromkeys(["bound", "prior"], outside.total / 2)
            outside = dataclasses.replace(outside, shares=shares)
        ledger = self.search.ledger(outside)
        claim = self.claim.but(
            predictor=predictor_at(at["margin"], self.predictor),
            # The KL comes from a cosine, whose error it multiplies by μ².
            rounding=PRODUCTS._replace(absolute_kl=PRODUCTS.relative * at["mu"] ** 2),
        )

        def certify(counted: Counted) -> Certificate:
            with float64():
                cell = ledger.delta(), at
                evidence = compile_for(self._measurer(solutions, counted), *cell)(*cell)
            return claim.but(n=counted.n).certify(evidence, ledger)

        return self.rows.certified(certify)

    def _measurer(self, solutions: Solutions, counted: Counted) -> Callable[..., Evidence]:
        """Build a function from δ and a grid point to that posterior's empirical risk and KL."""
        learner, (points, y) = self.learner, self.rows.counting(counted).data
        scores = solutions.unit_scores[..., -len(self.rows) :][..., counted.rows]
        if self.prior != "origin":
            directions = learner.priors if self.prior == "learned" else learner.means(points, y)
            cosines, norms = np.broadcast_arrays(solutions.cosines(directions), directions.norms)

        def measure(delta: Array, at: Mapping[str, Array]) -> Evidence:
            cell = tuple(position(values, at[name]) for name, values in self.axes.items())
            risk = margin_risk(mu := at["mu"], jnp.asarray(scores)[cell], y, at["margin"])
            if self.prior == "origin":
                return Evidence(risk, mu**2 / 2)
            angles = mu, jnp.asarray(cosines)[cell], at["eta"], at["tau"]
            if self.prior == "learned":
                return Evidence(risk, directed_kl(*angles, length=1.0, error=0.0))
            # Candidates with the same features share one estimate of the mean, and so pool their δ.
            delta *= math.prod(len(self.search.charged[name]) for name in ("eta", "tau", "margin"))
            spread = jnp.hypot(self.radius, at["intercept"]) / math.sqrt(counted.n)
            error = spread * (1 + jnp.sqrt(-2 * jnp.log(delta)))  # by McDiarmid's inequality
            return Evidence(risk, directed_kl(*angles, jnp.asarray(norms)[cell], error))

        return measure


def _on_pool(claim: Claim, unlabelled: int, predictor: str) -> Claim:
    """Make `claim` transductive: about a fixed pool's unlabelled rows, and not new draws."""
    expected = " (in expectation)" if predictor == "gibbs" else ""
    return claim.but(
        bound=functools.partial(bounds.transductive, unlabelled=unlabelled),
        quantity=error_rate(f"on the {unlabelled:,} unlabelled rows{expected}"),
        assumptions=[_POOL, *(words for words in claim.assumptions[1:] if words != FIXED_INPUTS)],
    )


def _checked_radius(radius: float | None, kernels: KernelList) -> float:
    """The user's bound on √κ(x, x) for every x. Raises if it is missing, or a row exceeds it."""
    if kernels.is_rbf:
        return 1.0
    if radius is None:
        raise ValueError("the expectation prior needs radius=, a bound on √κ(x, x) for every x")
    radius = scalar("radius", radius, checks.POSITIVE)
    seen = math.sqrt(max(k.diagonal(kernels.points).max() for k in kernels.by_width.values()))
    if seen > radius * (1 + 1e-12):
        raise ValueError(f"radius is {radius}, but a row has √κ(x, x) = {seen}")
    return radius


def directed_kl(mu: Array, cosine: Array, eta: Array, tau: Array, length: Any, error: Any) -> Array:
    """A bound on the KL from N(μw, I), with ‖w‖ = 1, to a prior at ηv, stretched by τ ≥ 1 along v.

    The vector v lies within `error` of an estimate, which has this `length` and this `cosine` with
    w. For an error of 0 the KL is exact.
    """
    distance = jnp.hypot(mu * cosine - eta * length, mu * jnp.sqrt(1 - cosine**2)) + eta * error
    wobble = jnp.arcsin(jnp.minimum(1, error / length))
    angle = jnp.minimum(jnp.pi / 2, jnp.arccos(abs(cosine)) + wobble)
    across = jnp.minimum(distance, mu * jnp.sin(angle))
    stretch = jnp.maximum(0, 2 * jnp.log(tau) + tau**-2 - 1)
    return (stretch + (distance / tau) ** 2 + (1 - tau**-2) * across**2) / 2
