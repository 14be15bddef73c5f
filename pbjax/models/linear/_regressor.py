"""The training of `PACBayesRegressor`: a Gaussian posterior around a learned prior.

Targets are mapped to [0, 1]. A hypothesis w predicts clip(prior(x) + noise·⟨w, φ(x)⟩/‖φ(x)‖), and
the prior on w is N(0, I). The regressor predicts the posterior's mean of that, so by Jensen's
inequality a bound on the Gibbs loss covers it with no factor.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax import bounds
from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import capacity
from pbjax._numerics.special import at_most, safe_sqrt
from pbjax._rows import Counted, Rows
from pbjax.certificates import PRODUCTS, Certificate, Claim, Evidence, Ledger
from pbjax.models import _regression
from pbjax.models._encoding import Inputs
from pbjax.models._fitting import best_stake, certify_bet, pad_to
from pbjax.models._kernels import SCHEMA
from pbjax.models._regression import POWERS, RegressorSettings, clipped_mean, error_moment
from pbjax.models.linear import _ridge
from pbjax.models.linear._expansion import Expansion
from pbjax.predictors import Predictor
from pbjax.problems import Certified

_NOISE = 0.05  # as a share of the prior's expected error
_TRAINING_ROWS = 8192


@dataclasses.dataclass(frozen=True)
class Regression:
    """A trained regression posterior, with certificates if the target's range was declared.

    Attributes:
        prior: With `offset`, the prior's mean prediction.
        shift: The posterior's mean.
        untrained_bound: The bound if the posterior had stayed equal to the prior.
        holdout: The bound of the prior's mean prediction, with all of δ.
    """

    prior: Expansion
    shift: Expansion
    offset: float
    noise: float
    target_range: Sequence[float]
    certificate: Certificate | None = None
    untrained_bound: float | None = None
    holdout: Certificate | None = None

    def predict(self, inputs: Inputs) -> np.ndarray:
        low, high = self.target_range
        centres = self.offset + self.prior.scores(inputs)[:, 0]
        centres += self.noise * self.shift.scores(inputs, standard=True)[:, 0]
        return np.clip(low + (high - low) * clipped_mean(centres, self.noise), low, high)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Goal:
    """A bound on the mean |error|^`power`, to train on. `theorem="best"` selects `fixed_stake`."""

    noise: Any
    stake: Any
    power: int = dataclasses.field(metadata={"static": True})
    theorem: str = dataclasses.field(metadata={"static": True})

    def bound(self) -> Any:
        if self.theorem == "best":
            return functools.partial(bounds.fixed_stake, lam=self.stake)
        return getattr(bounds, self.theorem)

    @jax.jit
    def evidence(
        self, shifts: Array, centres: Array, targets: Array, groups: Array, shares: Array
    ) -> Evidence:
        """The Gibbs risk, and an upper bound on the mean squared loss or on the sample variance.

        Mean predictions are `centres` + noise·`shifts`. The row weights `shares` total 1 per group.
        """
        centres, n = centres + self.noise * shifts[:, 0], shares.sum()
        first, second = (error_moment(centres, self.noise, targets, k * self.power) for k in (1, 2))
        # Minkowski's inequality bounds a group's second moment, and Jensen's the squared mean.
        roots = jax.ops.segment_sum(shares * safe_sqrt(second), groups, len(groups))
        risk, square = at_most(shares @ first / n, 1), at_most(roots @ roots / n, 1)
        variance = at_most(jax.nn.relu(square - risk**2) * n / jnp.maximum(1, n - 1), 1)
        statistics = {"best": {"curvature": square}, "seeger": {}}
        return Evidence(risk, statistics=statistics.get(self.theorem, {"variance": variance}))


def train_regressor(
    rows: Rows, target_range: tuple[float, float] | None, settings: RegressorSettings
) -> Regression:
    """Learn the prior on half of the rows, and train and certify the posterior on the rest.

    The "best" bound is `fixed_stake`, with its bet size tuned on the prior's leave-one-out losses.
    The prior is then certified separately, and is kept unless the posterior's bound is lower.
    """
    whole, loss, bound = Ledger.of(settings.delta), settings.loss, settings.bound
    cut, power, (inputs, y) = min(rows.n // 2, _ridge.MOST_ROWS), POWERS[loss], rows.data
    low, high = target_range or _regression.seen_range(rows.examples(0, cut).data[1])
    rows = rows.with_data((inputs, (np.clip(y, low, high) - low) / (high - low)), checked=False)
    seen, rows = rows.examples(0, cut).thinned(_ridge.MOST_ROWS), rows.examples(cut)
    prior, offset, left_out = _ridge.fit_regressor(seen, power, settings.kernel)
    noise = float(np.clip(_NOISE * left_out.mean() ** (1 / power), 1e-6, 0.05))
    expected, (inputs, targets) = np.minimum(left_out, 1), rows.data
    for_prior, ledger = whole.keeping_prior() if bound == "best" else (whole, whole)
    goal = _Goal(noise, best_stake(expected, rows.n, ledger.delta(), by_squares=True), power, bound)
    centres, claim = offset + prior.scores(inputs)[:, 0], _claim(rows, loss, low, high)

    def columns(part: Rows, at: Any) -> list[np.ndarray]:
        return [centres[at], targets[at], _ridge.groups_of(part), part.weights * part.n]

    def of_posterior(shift: Expansion) -> Certified:
        shifts, kl = shift.scores(inputs, standard=True), shift.kl()

        def certify(counted: Counted) -> Certificate:
            arrays = shifts[counted.rows], *columns(rows.counting(counted), counted.rows)
            with float64():
                evidence = goal.evidence(*(pad_to(x, capacity(len(x), 512)) for x in arrays))
            # The variance is a second moment, right to 1e-11, less risk². The errors of both stay
            # when they cancel, and grow by n/(n − 1) ≤ 2.
            slack = 2 * (PRODUCTS.relative * float(evidence.risk) ** 2 + 1e-11)
            rounding = PRODUCTS._replace(absolute=slack)
            own = claim.but(n=counted.n, bound=goal.bound(), rounding=rounding)
            return own.certify(dataclasses.replace(evidence, kl=kl), ledger)

        return Certified(certificate=rows.certified(certify), posterior=shift)

    def of_prior(predictor: str, ledger: Ledger) -> Certificate:
        errors = abs(clipped_mean(centres, noise) - targets) ** power
        own = claim.but(predictor=Predictor(predictor))
        return certify_bet(own, errors, rows, expected, ledger)

    few = rows.take(head := slice(_TRAINING_ROWS))
    shift = _ridge.best_shift(prior, inputs[head], columns(few, head), goal, few.n, ledger.delta())
    if bound == "best":
        certificate = of_prior("deterministic", for_prior)
        untrained = Certified(certificate=certificate, posterior=shift.times(0))
    else:
        untrained = of_posterior(shift.times(0))
    kept = of_posterior(shift).unless(untrained)
    model = prior, kept.posterior, offset, noise, (low, high)
    if target_range is None:  # those bounds were on the error against a clipped target
        return Regression(*model)
    holdout = of_prior("prior's deterministic", whole)
    return Regression(*model, kept.certificate, kept.untrained_bound, holdout)


def _claim(rows: Rows, loss: str, low: float, high: float) -> Claim:
    in_range = f"The target's range, [{low!r}, {high!r}], was known beforehand."
    return Claim(
        n=rows.n,
        predictor=Predictor("deterministic", uses="average"),
        quantity=_regression.mean_error(loss, high - low, rows.groups is not None),
        assumptions=[*rows.assumptions, SCHEMA, in_range],
        rounding=PRODUCTS,
    )
