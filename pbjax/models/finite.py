"""A certified choice among finitely many models, such as checkpoints or prompts."""

import dataclasses
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import betainccinv

from pbjax import bounds
from pbjax._numerics.checks import (
    NON_NEGATIVE,
    POSITIVE,
    Domain,
    check_list,
    interval,
    require,
    within,
)
from pbjax._numerics.devices import local_devices
from pbjax._numerics.precision import float64
from pbjax._numerics.rounding import float_below
from pbjax._rows import Rows, of_outputs
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._calling import as_function, name_among, theorem_of, unwrap
from pbjax.certificates._claim import EXACT, Claim, Evidence, Quantity
from pbjax.certificates._display import figure
from pbjax.certificates._statistics import SAMPLE_VARIANCE, Statistic
from pbjax.certificates._theorems import ANY_TIME, THEOREMS, Bound
from pbjax.optimize import minimize
from pbjax.posteriors import Categorical
from pbjax.predictors import Predictor
from pbjax.problems import WithCertificate
from pbjax.storage import (
    Stored,
    require_match,
)
from pbjax.sweeps import sweep

__all__ = ["Selection", "select"]

# The bounds on the Gibbs risk whose figures all follow from a matrix of losses.
_BOUNDS = tuple(
    name
    for name, theorem in THEOREMS.items()
    if theorem.is_usual
    and (theorem.general or theorem.takes_losses or theorem.kl_argument == "gamma")
)
_UNSEEN = (
    "No model was trained, tuned or put on the list with these rows, and the prior and the range "
    "of the loss were known beforehand."
)
_ZERO_ONE = "Every loss, seen or not, is at one end of its range."
_ONE_MODEL = "The posterior has all its weight on the one model."


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Selection(WithCertificate, Stored, format="pbjax selection"):
    """A posterior over the models, and the single best. To rely on both certificates costs both δ.

    Attributes:
        weights: The posterior's probability of each model.
        certificate: For drawing a model by `weights` afresh for every prediction.
        best: The position of the model with the smallest bound of its own.
        best_certificate: For that one model.
    """

    weights: np.ndarray
    certificate: Certificate
    best: int
    best_certificate: Certificate

    def _remarks(self) -> Iterator[str]:
        yield (
            f"Model {self.best} alone has the bound {figure(self.best_certificate)}. To rely on "
            "both costs both δ."
        )

    def _check_loaded(self) -> None:
        require_match(0 <= self.best < len(self.weights), "best model and weights")

    def _certificates_by_name(self) -> dict[str, Any]:
        return {"certificate": self.certificate, "best_certificate": self.best_certificate}


def select(
    losses: Any,
    *,
    loss_range: tuple[float, float] = (0.0, 1.0),
    delta: float = 0.05,
    bound: str | Bound = "seeger",
    prior: Any = None,
    gamma: Any = None,
    groups: Any = None,
    zero_one: bool = False,
    scores: bool = False,
    choices: Mapping[str, int] | None = None,
) -> Selection:
    """Find the posterior over some models that minimises a bound, and the single best model.

    Args:
        losses: The n × H matrix of each model's loss on each row. No model has seen these rows.
        loss_range: The lowest and highest loss that can occur, known beforehand.
        delta: The probability that a certificate fails.
        bound: A bound on the Gibbs risk from `pbjax.bounds`, by name or as a function. Set options
            with `functools.partial`.
        prior: Positive weights for the models, fixed beforehand. They are equal by default.
        gamma: For `lever`, one γ or a list, which is charged. By default, ten from 1 to n.
        groups: For each row, its subject. Each group then counts once, with its mean loss.
        zero_one: Whether every possible loss is at an end of the range, as it is for booleans.
            Without `groups`, the best model then gets the exact binomial tail.
        scores: Whether the matrix holds scores, so that higher is better. `loss_range` is then
            theirs, and the certificates are lower bounds on the mean score.
        choices: Anything else that was picked with these rows, such as `{"bound": 2}`.

    Example:
        >>> losses = np.random.default_rng(0).random((1000, 3)) < [0.3, 0.1, 0.2]
        >>> found = select(losses)
        >>> print(found.best, f"{found.best_certificate.bound:.3f} {found.certificate.bound:.3f}")
        1 0.123 0.143
    """
    loss_range = interval("loss_range", loss_range)
    given, bound = losses, _upper_bound(bound)
    rows = Rows(_unit_losses(given, loss_range), groups=groups)
    rows, groups, losses = of_outputs(rows, rows.data), rows.groups, _of_each_draw(rows)
    losses = 1 - losses if scores else losses
    is_counted = _is_zero_one(given, loss_range, zero_one) and groups is None
    theorem = theorem_of(bound)
    if gamma is not None and theorem.kl_argument != "gamma":
        raise ValueError("gamma belongs to the bound 'lever'")
    if theorem.kl_argument == "gamma" and len(rows.countings) > 1:
        raise ValueError(
            "rows of losses repeat as copies would, and lever's posterior is tied to the rows that "
            'it counts: take another bound, or pass groups="independent" if no row is a copy'
        )
    ledger = Ledger.of(delta, choices=choices)
    claim = Claim(
        n=len(losses),
        quantity=Quantity(
            "mean loss" if groups is None else "mean loss per group",
            "fraction" if loss_range == (0, 1) else "in the units of the loss",
            loss_range,
        ),
        assumptions=(*rows.assumptions, _UNSEEN),
    )
    with float64():
        over_models = _prior(prior, losses.shape[1])
        cases = {
            counted.n: _Models(
                losses if rows.is_original is None else losses[counted.rows], over_models, bound
            )
            for counted in rows.countings
        }
        models = cases[min(cases)]  # the searches follow the fewer rows
        if theorem.kl_argument == "gamma":
            posterior, kl, charged = models.best_localised(gamma, ledger)
        else:
            posterior, charged = models.best_posterior(ledger.delta()), ledger
            kl = float(posterior.kl(models.prior))
        weights = np.asarray(posterior.weights)
        further = theorem.assumptions(unwrap(bound)[2], is_sampled=False)
        of_posterior = claim.but(bound=bound, assumptions=(*claim.assumptions, *further))
        certificate = rows.certified(
            lambda c: of_posterior.but(n=c.n).certify(cases[c.n].measure(weights, kl), charged)
        )
        best, _ = models.best_single(claim, ledger, is_counted)
        best_certificate = rows.certified(
            lambda c: cases[c.n].best_single(claim, ledger, is_counted, best)[1]
        )
    if scores:
        certificate, best_certificate = _on_scores(certificate), _on_scores(best_certificate)
    return Selection(weights, certificate, best, best_certificate)


def _on_scores(c: Certificate) -> Certificate:
    """From an upper bound on the loss low + high − score, the lower bound on the score."""
    low, high = c.loss_range
    bound, mean = (
        max(low, min(high, float_below(Fraction(low) + Fraction(high) - Fraction(x))))
        for x in (c.bound, c.empirical_risk)
    )
    return dataclasses.replace(
        c,
        bound=bound,
        empirical_risk=mean,
        side="lower",
        quantity=c.quantity.replace("loss", "score"),
        units=c.units.replace("loss", "score"),
        parameters={**c.parameters, "reflected": 1},
        vacuous=bound == low,
        assumptions=tuple(
            x.replace("−gamma × empirical risk", "gamma × score") for x in c.assumptions
        ),
    )


class _Models:
    """The models' losses in [0, 1], and the searches among posteriors over them. Use float64.

    A posterior's figures are weighted means of each model's own, so that a step of a search does
    not read the rows, unless the bound itself does.
    """

    def __init__(self, losses: np.ndarray, prior: Categorical, bound: Bound) -> None:
        self.prior, self._losses, self._n = prior, losses, len(losses)
        self._claim = Claim(n=self._n, bound=bound)
        statistics = {
            name: _of_each_model(statistic, losses, unwrap(bound)[2])
            for name, statistic in self._claim.theorem.statistics.items()
        }
        self._each = Evidence(losses.mean(axis=0), statistics=statistics)

    def measure(self, weights: Any, kl: Any) -> Evidence:
        """The evidence of a posterior with these weights."""
        risk, statistics = jax.tree.map(
            lambda x: jnp.minimum(1, weights @ x), (self._each.risk, self._each.statistics)
        )
        if self._claim.theorem.takes_losses:
            statistics = {"losses": self._losses, "weights": weights}
        return Evidence(risk, kl, statistics)

    def best_posterior(self, delta: float) -> Categorical:
        """Descend from the best of the posteriors that favour models with a low bound alone."""
        claim, takes_losses = self._claim, self._claim.theorem.takes_losses

        def objective(posterior: Categorical) -> Array:
            weights, kl = posterior.weights, posterior.kl(self.prior)
            if takes_losses:
                return claim.bound(self._losses, weights, kl, delta)
            return claim.objective(self.measure(weights, kl), delta)

        if takes_losses:
            alone = _bound_of_each_model(claim.bound, self._losses, delta)
        else:
            alone = claim.value(self._each, delta)

        def start(gamma: Any) -> Categorical:
            return Categorical.gibbs(alone, gamma, base=self.prior)

        starts = sweep(
            lambda gamma, delta: objective(start(gamma)),
            posteriors={"gamma": np.geomspace(0.1, 10 * self._n, 8 if takes_losses else 64)},
            delta=delta,
            devices=local_devices(),
        )
        return minimize(objective, start(starts.best().at["gamma"]), steps=200, tol=1e-5).params

    def best_localised(self, gamma: Any, ledger: Ledger) -> tuple[Categorical, float, Ledger]:
        """The Gibbs posterior at the best γ, that γ, and the ledger with its list charged."""
        gammas = np.geomspace(1, self._n, 10) if gamma is None else gamma
        gammas = check_list("gamma", gammas, NON_NEGATIVE)

        def posterior(gamma: Any) -> Categorical:
            return Categorical.gibbs(self._each.risk, gamma, base=self.prior)

        def cell(gamma: Array, delta: Array) -> Array:
            return self._claim.value(self.measure(posterior(gamma).weights, gamma), delta)

        grid = sweep(cell, choices={"gamma": gammas}, delta=ledger.delta(), devices=local_devices())
        best = float(grid.best().at["gamma"])
        return posterior(best), best, ledger.charging(grid.choices)

    def best_single(
        self, claim: Claim, ledger: Ledger, is_counted: bool, best: int | None = None
    ) -> tuple[int, Certificate]:
        """The model with the smallest bound, or else `best`, certified in the words of `claim`."""
        claim = claim.but(n=self._n)
        if is_counted and not self._claim.theorem.anytime:
            return self._best_by_count(claim, ledger)
        if self._claim.theorem.anytime:  # this certificate must survive stopping too
            assumptions = (*claim.assumptions, ANY_TIME, _ONE_MODEL)
            claim = claim.but(bound=bounds.anytime, assumptions=assumptions)
        else:
            claim = claim.but(bound=bounds.occam, predictor=Predictor("deterministic"))
        risks, kls = self._each.risk, abs(np.asarray(jax.nn.log_softmax(self.prior.logits)))
        if best is None:
            best = int(np.argmin(claim.objective(Evidence(risks, kls), ledger.delta())))
        return best, claim.certify(Evidence(risks[best], kls[best]), ledger)

    def _best_by_count(self, claim: Claim, ledger: Ledger) -> tuple[int, Certificate]:
        """The test-set bound, with each model's share of δ in proportion to its prior weight."""
        errors, weights = self._losses.round().sum(axis=0), np.asarray(self.prior.weights)
        weights = np.maximum(weights * (1 - 1e-12), 1e-200)  # so that they total at most 1
        limits = betainccinv(errors + 1, self._n - errors + 1e-9, ledger.delta() * weights)
        best, assumptions = int(limits.argmin()), (*claim.assumptions, _ZERO_ONE)
        claim = claim.but(
            bound=bounds.test_set, predictor=Predictor("deterministic"), assumptions=assumptions
        )
        evidence = Evidence(errors[best] / self._n)
        ledger = ledger.weighted("the best model", float(weights[best]))
        return best, claim.but(rounding=EXACT).certify(evidence, ledger)


def _of_each_model(statistic: Statistic, losses: np.ndarray, options: dict[str, Any]) -> np.ndarray:
    if statistic is SAMPLE_VARIANCE:  # its mean over all pairs of rows
        return losses.var(axis=0, ddof=min(1, len(losses) - 1))
    assert statistic.term and not statistic.needs_pairs
    return statistic.term(losses, losses, options).mean(axis=0)


@jax.jit(static_argnums=0)
def _bound_of_each_model(bound: Bound, losses: Array, delta: Array) -> Array:
    """For a bound that takes the losses themselves, each model's own, without its KL."""
    return jax.lax.map(lambda x: bound(x[:, None], jnp.ones(1), 0, delta), losses.T)


def _upper_bound(given: str | Bound) -> Bound:
    bound = as_function(name_among(given, _BOUNDS) if isinstance(given, str) else given)
    name, function, options = unwrap(bound)
    if name not in _BOUNDS or "side" in options:
        raise ValueError(
            f"bound must be one of the upper bounds {', '.join(_BOUNDS)}; got {name!r}"
        )
    return bound if options else function


def _unit_losses(given: Any, loss_range: tuple[float, float]) -> np.ndarray:
    """The losses, checked and mapped to [0, 1]."""
    if np.ndim(given) != 2 or not np.size(given):
        raise ValueError(f"losses must be a matrix of rows × models, got shape {np.shape(given)}")
    given = given.to_numpy(float, na_value=np.nan) if hasattr(given, "iloc") else given
    low, high = loss_range
    # In float32, a loss of 0.1 lies just above the 0.1 of a declared range.
    rounded = np.float32 if getattr(given, "dtype", None) == np.float32 else float
    require("losses", given, within("loss_range", float(rounded(low)), float(rounded(high))))
    return np.clip((np.asarray(given, np.float64) - low) / (high - low), 0, 1)


def _of_each_draw(rows: Rows) -> np.ndarray:
    """One row of losses for each independent draw, which for a group is its mean."""
    if rows.groups is None:
        return rows.data
    order, starts, sizes = rows.members
    return np.add.reduceat(rows.data[order], starts) / sizes[:, None]


def _is_zero_one(given: Any, loss_range: tuple[float, float], is_declared: bool) -> bool:
    """By declaration or by type. That the values seen are all 0 or 1 proves nothing of others."""
    if is_declared:
        ends = Domain(
            "at an end of loss_range, for zero_one", lambda x: np.minimum(x, 1 - x) < 1e-6
        )
        require("losses", _unit_losses(given, loss_range), ends)
    return is_declared or (np.asarray(given).dtype == bool and loss_range == (0, 1))


def _prior(weights: Any, models: int) -> Categorical:
    if weights is None:
        return Categorical.uniform(models)
    require("prior", weights, POSITIVE)
    if np.shape(weights) != (models,):
        raise ValueError(
            f"prior needs a weight for each of {models} models, got {np.shape(weights)}"
        )
    return Categorical(np.log(np.asarray(weights, np.float64)))
