"""A certified choice among finitely many models, such as checkpoints or prompts."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import betainccinv, log_softmax

from pbjax import bounds, certificates
from pbjax._jaxpr.compilation import compile_for
from pbjax._numerics import checks
from pbjax._numerics.precision import float64
from pbjax._rows import Rows, of_outputs
from pbjax.certificates import Bound, Certificate, Claim, Evidence, Ledger, Quantity
from pbjax.posteriors import Categorical
from pbjax.problems import Problem, WithCertificate
from pbjax.storage import Stored, require_match

__all__ = ["Selection", "select"]

_UNSEEN = "No model was trained, tuned or shortlisted with these rows, and the range was known."
_ONE_MODEL = "The posterior has all its weight on the one model."


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Selection(WithCertificate, Stored, format="pbjax selection"):
    """A posterior over the models, and the single best. To rely on both certificates costs both δ.

    Attributes:
        weights: The posterior's probability of each model.
        certificate: For drawing a model by `weights` afresh for every prediction.
        best: The position of the model with the tightest bound of its own.
        best_certificate: For that one model.
    """

    weights: np.ndarray
    certificate: Certificate
    best: int
    best_certificate: Certificate

    def _remarks(self) -> Iterator[str]:
        bound = certificates.figure(self.best_certificate)
        yield f"Model {self.best} alone has the bound {bound}. To rely on both costs both δ."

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
    ends, bound = checks.interval("loss_range", loss_range), _checked_bound(bound)
    rows = Rows(_in_unit_range(losses, ends, zero_one=zero_one), groups=groups)
    rows, noun = of_outputs(rows, rows.data), "score" if scores else "loss"
    units = "fraction" if ends == (0, 1) else f"in the units of the {noun}"
    quantity = Quantity(f"mean {noun}{' per group' * (rows.groups is not None)}", units, ends)
    claim = Claim(n=rows.n, bound=bound, side="lower" if scores else "upper", quantity=quantity)
    # That the losses seen are all 0 or 1 proves nothing of others, but their type does.
    zero_one = zero_one or (np.asarray(losses).dtype == bool and ends == (0, 1))
    if not (is_lever := claim.theorem.kl_argument == "gamma") and gamma is not None:
        raise ValueError("gamma belongs to the bound 'lever'")
    with float64():
        models = _Models(rows, claim, prior, Ledger.of(delta, choices=choices))
        found = models.best_gibbs_posterior(gamma) if is_lever else models.best_posterior()
        return Selection(*found, *models.best_model(zero_one and rows.groups is None))


class _Models:
    """Each model's loss statistics, with searches for the tightest bound. Use in float64."""

    def __init__(self, rows: Rows, claim: Claim, weights: Any, ledger: Ledger) -> None:
        losses, size = rows.data, rows.data.shape[1]
        weights = np.ones(size) if weights is None else weights
        checks.require("prior", weights, checks.POSITIVE)
        if (shape := np.shape(weights)) != (size,):
            raise ValueError(f"prior needs a weight for each of {size} models, got {shape}")
        self.prior = Categorical(np.log(np.asarray(weights, np.float64)))
        if rows.groups is not None:
            order, starts, sizes = rows.members
            losses = np.add.reduceat(losses[order], starts) / sizes[:, None]
        # By n: for all rows, and for the originals if some may be copies, which the searches use.
        tables = [losses, *(losses[counted.rows] for counted in rows.countings[1:])]
        self.each = {len(table): _of_each_model(table, claim) for table in tables}
        self.claim, self.ledger = claim.but(n=min(self.each)), ledger
        self.sign = 1 if claim.side == "upper" else -1  # turns a score into a loss
        words = {"side": claim.side, "quantity": claim.quantity, "assumptions": [_UNSEEN]}
        given: Any = {"prior": self.prior, "n": rows, "rounding": claim.rounding, **words}
        self.problem: Any = functools.partial(Problem.from_statistics, **given)

    def measure(self, posterior: Categorical, rows: Rows) -> Evidence:
        """A posterior's risk and statistics, as weighted means of those of the single models."""
        each, weights = self.each[rows.n], posterior.weights
        if self.claim.theorem.takes_losses:
            return Evidence(weights @ each.risk, 0.0, {**each.statistics, "weights": weights})
        statistics = {name: jnp.minimum(1, weights @ x) for name, x in each.statistics.items()}
        if self.claim.theorem.name == "kl_variance":  # whose variance is over the models too
            statistics["variance"] += weights @ (each.risk - weights @ each.risk) ** 2
        return Evidence(jnp.minimum(1, weights @ each.risk), 0.0, statistics)

    def best_posterior(self) -> tuple[np.ndarray, Certificate]:
        """Return the weights over the models that minimise the bound, and their certificate.

        Training starts from the best Gibbs distribution, prior·exp(−γ·each model's own bound).
        """
        problem = self.problem(self.measure, bound=self.claim.bound, delta=self.ledger)
        claim, each = self.claim, self.each[self.claim.n]
        gammas = np.geomspace(0.1, 10 * claim.n, 8 if claim.theorem.takes_losses else 64)
        if claim.theorem.takes_losses:  # a bound that is far cheaper, and ranks models alike
            each = Evidence(each.risk, 0, {"variance": each.statistics["losses"].var(axis=0)})
            claim = claim.but(bound=bounds.empirical_bernstein)
        alone = self.sign * claim.value(each, self.ledger.delta())
        gibbs = functools.partial(Categorical.gibbs, alone, base=self.prior)
        start = gibbs(_minimiser(lambda gamma: problem.objective(gibbs(gamma)), gammas))
        found = problem.fit(start, steps=200, tol=1e-5)
        return np.asarray(found.posterior.weights), found.certificate

    def best_gibbs_posterior(self, gamma: Any) -> tuple[np.ndarray, Certificate]:
        """Pick the γ of `lever` from a list, which is charged, and certify its Gibbs posterior."""
        if len(self.each) > 1:
            raise ValueError(
                "rows of losses repeat as copies would, and lever's posterior is tied to the rows "
                'that it counts: take another bound, or pass groups="independent" if none is a copy'
            )
        gammas = np.geomspace(1, self.claim.n, 10) if gamma is None else gamma
        gammas = checks.check_list("gamma", gammas, checks.NON_NEGATIVE)
        risks = self.sign * self.each[self.claim.n].risk
        gibbs = functools.partial(Categorical.gibbs, risks, base=self.prior)
        problem = self.problem(
            lambda gamma, rows: Evidence(self.measure(gibbs(gamma), rows).risk, gamma),
            bound=self.claim.bound,
            delta=self.ledger.charging({"gamma": len(gammas)}),
        )
        best = _minimiser(problem.objective, gammas)
        return np.asarray(gibbs(best).weights), problem.certify(best)

    def best_model(self, zero_one: bool) -> tuple[int, Certificate]:
        """The single model with the tightest bound, which pays for its weight in the prior."""
        kls, n, ledger = abs(log_softmax(self.prior.logits)), self.claim.n, self.ledger
        losses = self.each[n].risk if self.claim.side == "upper" else 1 - self.each[n].risk
        options: Any = {"bound": bounds.occam}
        if self.claim.theorem.anytime:  # this certificate must allow stopping at any time too
            options = {"bound": bounds.anytime, "assumptions": [_UNSEEN, _ONE_MODEL]}
        if zero_one and not self.claim.theorem.anytime:  # a share of δ takes the place of the KL
            errors, shares = np.round(n * losses), np.maximum(np.exp(-kls - 1e-12), 1e-200)
            best = int(betainccinv(errors + 1, n - errors + 1e-9, ledger.delta() * shares).argmin())
            kl, ledger = 0.0, ledger.weighted("the best model", shares[best])
            options = {"bound": bounds.test_set, "rounding": certificates.EXACT}
        else:
            kl = kls[best := int(np.argmin(options["bound"](losses, kls, n, ledger.delta())))]
        evidence = {size: Evidence(each.risk[best], kl) for size, each in self.each.items()}
        problem = self.problem(lambda _, rows: evidence[rows.n], delta=ledger, **options)
        return best, problem.certify(None)


def _of_each_model(table: np.ndarray, claim: Claim) -> Evidence:
    """Each model's mean loss or score, and the bound's statistics (of 1 − score for scores)."""
    losses = 1 - table if claim.is_reflected else table
    statistics = {"losses": losses} if claim.theorem.takes_losses else {}
    for name, statistic in claim.theorem.statistics.items():
        if statistic.term and not statistic.needs_pairs:
            statistics[name] = statistic.term(losses, losses, claim.options).mean(axis=0)
        else:  # the sample variance, which is a mean over all pairs of rows
            statistics[name] = losses.var(axis=0, ddof=min(1, len(losses) - 1))
    return Evidence(table.mean(axis=0), 0, statistics)


def _minimiser(objective: Callable[[Any], Any], points: np.ndarray) -> np.float64:
    """The element of `points` that minimises the JAX function `objective`."""
    return points[np.nanargmin(compile_for(lambda: jax.lax.map(objective, points))())]


def _checked_bound(given: str | Bound) -> Bound:
    """Resolve `given` to a bound function. Raises unless a loss matrix is all that it needs."""
    theorems = map(certificates.theorem_named, bounds.__all__)
    names = [theorem.name for theorem in theorems if theorem.is_usual and theorem.can_be_reflected]
    name = given if isinstance(given, str) else certificates.theorem_of(given).name
    if name not in names or "side" in getattr(given, "keywords", ()):
        raise ValueError(f"bound must be one of the upper bounds {', '.join(names)}; got {name!r}")
    return certificates.as_function(given)


def _in_unit_range(given: Any, ends: tuple[float, float], *, zero_one: bool) -> np.ndarray:
    """The matrix of losses or scores, checked and mapped to [0, 1]."""
    if np.ndim(given) != 2 or not np.size(given):
        raise ValueError(f"losses must be a matrix of rows × models, got shape {np.shape(given)}")
    given = given.to_numpy(float, na_value=np.nan) if hasattr(given, "iloc") else given
    # In float32, a loss of 0.1 lies just above the 0.1 of a declared range.
    limits = np.asarray(ends, np.float32 if getattr(given, "dtype", None) == np.float32 else float)
    checks.require("losses", given, checks.within("loss_range", *limits.tolist()))
    losses = np.clip((np.asarray(given, np.float64) - ends[0]) / (ends[1] - ends[0]), 0, 1)
    if zero_one:
        words = "at an end of loss_range, for zero_one"
        checks.require("losses", losses, checks.Domain(words, lambda x: x * (1 - x) < 1e-6))
    return losses.round() if zero_one else losses
