"""The predictors that a certificate can cover: Gibbs, one draw, the posterior's mean, or a vote.

A PAC-Bayes bound covers the Gibbs predictor. Each other predictor here is covered by a factor, by
convexity or by a theorem of its own. Give one to `Problem` as `predictor`, and its factor enters
the objective. A margin or a factor may be traced, so `tune` can train it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from scipy.special import ndtr

from pbjax import bounds
from pbjax._numerics.checks import AT_LEAST_ONE, NON_NEGATIVE, Domain, count, is_traced, scalar
from pbjax._numerics.special import normal_tail
from pbjax.bounds._votes import MARGIN

__all__ = ["Predictor", "at_margin", "convex_mean", "gibbs", "one_draw", "scaled", "vote"]

_ABOVE_ONE = Domain("finite and above 1", lambda x: (x > 1) & (x < float("inf")))


def _checked(name: str, value: Any, domain: Domain) -> Any:
    return value if is_traced(value) else scalar(name, value, domain)


@dataclasses.dataclass(frozen=True)
class Predictor:
    """A way to predict from a posterior. The functions of `pbjax.predictors` make the usual ones.

    Attributes:
        name: What a certificate calls it, such as "gibbs" or "deterministic".
        uses: What it predicts with: new "draws" for each row, their "average", the posterior's
            "mean", or "one draw" that is kept.
        factor: Its true loss is at most this multiple of the Gibbs predictor's.
        margin: θ, if the loss is taken at a margin of θ standard deviations. The factor is then
            1/Φ(θ).
        bound: Its own theorem, if it has one, which takes the place of the problem's.
        assumptions: What must be true for the bound to cover it.
    """

    name: str = "gibbs"
    _: dataclasses.KW_ONLY
    uses: Literal["draws", "average", "mean", "one draw"] = "draws"
    factor: Any = 1.0
    margin: Any = None
    bound: Callable[..., Any] | None = None
    assumptions: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _checked("factor", self.factor, AT_LEAST_ONE)
        _checked("margin", 0 if self.margin is None else self.margin, NON_NEGATIVE)

    @property
    def multiplier(self) -> Any:
        """What a bound on the Gibbs loss is multiplied by, rounded up unless it is traced."""
        if self.margin is None:
            return self.factor if is_traced(self.factor) else float(self.factor)
        if is_traced(self.margin):
            return _factor_at(self.margin)
        return (1 + 1e-14) / float(ndtr(float(self.margin)))

    def for_training(self, posterior: Any) -> "Predictor":
        """Return a copy without a bound of its own, so that training uses the problem's bound."""
        return dataclasses.replace(self, bound=None)

    def statistics(self, posterior: Any) -> dict[str, Any]:
        """Return the posterior's statistics that the predictor's own bound takes: here, none."""
        return {}


def gibbs() -> Predictor:
    """Draw a new hypothesis from the posterior for every prediction."""
    return Predictor()


def one_draw() -> Predictor:
    """Draw one hypothesis from the trained posterior, and make every prediction with it.

    The certificate is `bounds.disintegrated`, so the posterior and the prior need `log_prob`. The
    loss is measured exactly, so there is no Monte Carlo correction, and no multiplier on the bound.
    To keep the best of several draws, declare their number in `choices`, for a union bound.
    """
    return Predictor("deterministic", uses="one draw", bound=bounds.disintegrated)


def convex_mean() -> Predictor:
    """Average the predictions of the posterior's hypotheses, for a loss that is convex in them.

    By Jensen's inequality the Gibbs bound covers the average, also one over finitely many draws.
    """
    words = "The loss is convex in the prediction, which is averaged over the posterior."
    return Predictor("deterministic", uses="average", assumptions=(words,))


def at_margin(theta: Any) -> Predictor:
    """Predict with a Gaussian posterior's mean linear classifier. The bound is divided by Φ(theta).

    Φ is the standard normal CDF. The problem's loss must be the margin loss: 1 unless a drawn
    classifier's score favours the true label by `theta` standard deviations of that score. This
    standard deviation may depend on settings picked from lists fixed in advance, but not on
    anything trained. At `theta` = 0 the loss is the plain error, and the bound is doubled.
    """
    words = (
        "Where the posterior's mean errs, a drawn hypothesis misses the margin with probability at "
        "least Φ(margin), as for a Gaussian score whose standard deviation the loss fixes."
    )
    theta = _checked("theta", theta, NON_NEGATIVE)
    return Predictor("deterministic", uses="mean", margin=theta, assumptions=(words,))


def scaled(factor: Any) -> Predictor:
    """Predict with the posterior's mean hypothesis, and multiply the Gibbs bound by `factor`.

    On every row, the mean hypothesis's loss must be at most `factor` times the Gibbs loss. A factor
    of 2 holds for a classifier that takes the sign of a score distributed symmetrically.
    """
    words = "On every row, the loss of the posterior's mean is at most factor times the Gibbs loss."
    factor = _checked("factor", factor, _ABOVE_ONE)
    return Predictor("deterministic", uses="mean", factor=factor, assumptions=(words,))


def vote(margin: Any, *, classes: int = 2) -> Predictor:
    """The majority vote whose weights are the mean of a `Dirichlet` posterior.

    The problem is exact, and its loss is `models.vote.dirichlet_risk` at this margin. The
    certificate is `bounds.dirichlet_margin`.

    Args:
        margin: γ, from 0 to 0.49.
        classes: 2 if the margin compares the true class's weight with that of all wrong classes
            together. If with each wrong class alone, the number of classes that voters can predict.
    """
    margin, classes = _checked("margin", margin, MARGIN), count("classes", classes)
    bound = functools.partial(bounds.dirichlet_margin, margin=margin, classes=classes)
    return _Vote("vote", uses="mean", bound=bound)


class _Vote(Predictor):
    def for_training(self, posterior: Any) -> Predictor:
        """Approximate the vote's Beta tail by a normal tail, which compiles far faster."""
        assert isinstance(self.bound, functools.partial)
        margin, classes = (self.bound.keywords[name] for name in ("margin", "classes"))
        total = self.statistics(posterior)["concentration"]
        return at_margin(margin * jnp.sqrt(4 + 8 * total / classes))

    def statistics(self, posterior: Any) -> dict[str, Any]:
        if not hasattr(posterior, "concentration"):
            raise TypeError(f"a vote needs a Dirichlet posterior, got {type(posterior).__name__}")
        return {"concentration": posterior.concentration.sum()}


@jax.jit
def _factor_at(margin: Any) -> Any:
    """1/Φ(margin). It is jitted, or its custom derivative would make every run trace afresh."""
    return 1 / normal_tail(-margin)
