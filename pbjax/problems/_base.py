"""The base class of `Problem`, checks of its bound, and the assumptions its certificates list."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from pbjax._numerics.arrays import one_key
from pbjax._numerics.checks import is_traced
from pbjax._rows import Rows
from pbjax._rows.splitting import BY_CONTENT
from pbjax.certificates import Ledger
from pbjax.certificates._calling import (
    as_function,
    require_options,
    statistic_names,
    theorem_of,
    unwrap,
)
from pbjax.certificates._certify import DRAWS_ASSUMPTION, requested_quantity, sampling_of
from pbjax.certificates._claim import Claim, Quantity, Rounding, Side
from pbjax.certificates._record import MONTE_CARLO, is_bounded
from pbjax.certificates._theorems import OF_LOSSES, Bound
from pbjax.posteriors._mixture import divergence
from pbjax.posteriors._protocol import assumptions_of_trust
from pbjax.predictors import Predictor
from pbjax.problems._frozen import Frozen
from pbjax.problems._losses import DrawnLoss, ExpectedLoss, Loss

FRESH_KEY = "The key was not picked for its result, and the posterior was fixed before the draws."
_UNSEEN = (
    "The prior, the loss, any preprocessing and whatever a draw holds fixed were settled without "
    "those examples, but for the choices charged."
)
_EXACT = "The losses given are each row's exact mean over the posterior, or on the safe side of it."
_EXACT_MOMENTS = "The losses and the squares given are each row's exact means over the posterior."
_MEAN_OF_GROUP = "Each group is one term, with the mean loss of its rows."
_ROW_OF_GROUP = "Each group is one example. The loss is that on one of its rows, picked at random."

Devices = str | Sequence[Any] | None


class ProblemBase:
    """The parts of a `Problem` that both training and certifying read."""

    prior: Any
    ledger: Ledger
    _rows: Rows
    _loss: DrawnLoss | ExpectedLoss
    _claims: list[Claim]  # one for each bound that competes
    _predict: Loss | None
    _frozen: Frozen
    _mc_fraction: float
    _traced_delta: Any  # or None. The ledger's own δ is then a placeholder.
    _rounding: Rounding | None = None

    @property
    def n(self) -> int:
        """The number of independent examples, which are the groups or else the rows."""
        return self._rows.n

    def with_ledger(self, ledger: Ledger) -> Self:
        """Copy the problem with another δ `Ledger`, such as `problem.ledger.charging(lists)`."""
        problem = copy.copy(self)
        problem.ledger = ledger
        return problem

    def divergence(self, posterior: Any, prior: Any) -> Array:
        """KL(posterior‖prior). A subclass may override this for a prior of its own kind."""
        kl = divergence(posterior, prior)
        if jnp.shape(kl) != ():
            raise ValueError(f"the posterior's kl must be one number, got shape {jnp.shape(kl)}")
        return jnp.asarray(kl)

    def picked_prior(self, posterior: Any, ledger: Ledger) -> tuple[Any, Ledger]:
        """Return the prior to certify with, and the δ ledger. A subclass may pay to pick one."""
        return self.prior, ledger

    @property
    def _claim(self) -> Claim:
        return self._claims[0]

    def _paying(self, ledger: Ledger, compared: Any, *, is_estimated: bool = True) -> Ledger:
        """Return the ledger with part of δ set aside for Monte Carlo error, if the risk is sampled.

        If hypotheses are drawn but no Monte Carlo correction is needed, as with `one_draw`, all of
        δ is divided among the `compared` posteriors instead.
        """
        if MONTE_CARLO in ledger.shares:
            raise ValueError("give delta a ledger without a share for sampling: see mc_fraction")
        ledger = ledger.comparing(compared or {})
        if not self._loss.is_sampled:
            return dataclasses.replace(ledger, compared={})
        if is_estimated and self._claim.predictor.uses != "one draw":
            return ledger.sampling(self._mc_fraction)
        return dataclasses.replace(ledger, compared={}).charging(ledger.compared)

    def _countings(self) -> list[Rows]:
        """List the row sets to certify on: all rows and, if duplicates may count, those without."""
        originals = self._rows.countings[1:] if self._may_count_copies else []
        return [self._rows, *map(self._rows.counting, originals)]

    @property
    def _may_count_copies(self) -> bool:
        return (
            not all(allows_copies(claim, self._rows) for claim in self._claims)
            and self._rows.is_original is not None
        )

    def _worded(self, claim: Claim, posterior: Any, loss: Any) -> Claim:
        """Copy `claim`, adding assumptions, rounding limits and any bound of the predictor's."""
        rounding = self._rounding or loss.rounding(claim)
        claim = claim.but(bound=claim.predictor.bound or claim.bound, rounding=rounding)
        assumptions = of_losses(claim, self._rows, is_sampled=loss.is_sampled)
        assumptions += [*self._trusted(posterior), *loss.assumptions, *self._frozen.assumptions]
        return claim.but(assumptions=assumptions)

    def _require_independent(self, purpose: str) -> None:
        for theorem in (claim.theorem for claim in self._claims):
            if not theorem.is_usual or theorem.is_custom or "size" in theorem.fixed:
                raise ValueError(
                    f"{purpose} needs independent examples and a bound of its own, so it cannot "
                    f"use {theorem.name!r}: if yours are independent, use the default bound"
                )

    def _trusted(self, posterior: Any) -> tuple[str, ...]:
        """List what a certificate assumes of a user's distributions. Raise on missing methods."""
        return assumptions_of_trust(posterior, self.prior, is_sampled=self._loss.is_sampled)

    def _needed(self, key: Array | None) -> Any:
        if key is None and self._loss.is_sampled:
            raise TypeError("this problem draws hypotheses, so it needs a key: jax.random.key(0)")
        return None if key is None else one_key(key)


def claim_of(
    bound: Bound,
    n: int,
    predictor: Predictor | None,
    side: Side | None,
    quantity: str | Quantity | None,
    units: str | None,
    loss_range: Any,
    assumptions: Sequence[str],
) -> Claim:
    """Build the `Claim` from the arguments of `Problem`, and raise if they are incompatible."""
    if isinstance(assumptions, str) or not all(isinstance(a, str) for a in assumptions):
        raise TypeError(f"assumptions must be a list of sentences, got {assumptions!r:.60}")
    if not isinstance(predictor, Predictor | None):
        raise TypeError(f"predictor must be like pbjax.predictors.gibbs(), got {predictor!r:.60}")
    theorem, is_named = theorem_of(bound), quantity is not None
    if not isinstance(quantity, Quantity):
        quantity = requested_quantity(bound, quantity, units, loss_range)
    claim = Claim(
        n=n,
        bound=bound,
        predictor=predictor or Predictor(theorem.predictor),
        side=side or "upper",
        quantity=quantity,
        assumptions=tuple(assumptions),
    )
    if side not in (None, claim.side):
        raise ValueError(f"side is {side!r}, but the bound has side={claim.side!r} set")
    _require_covered(claim)
    if not is_named and claim.side == "lower" and theorem.is_usual:
        return claim.but(quantity=quantity._replace(name="reward"))
    return claim


def _require_covered(claim: Claim) -> None:
    """Raise unless the claim's bound covers its predictor."""
    predictor, theorem = claim.predictor, claim.theorem
    if predictor.bound and theorem.name != "seeger":
        raise ValueError("this predictor has a theorem of its own, so leave out bound")
    if theorem.predictor not in ("gibbs", predictor.name):
        raise ValueError(f"{theorem.name} is about its own predictor, so leave out predictor")
    has_factor = is_traced(predictor.multiplier) or predictor.multiplier != 1
    is_gibbs_loss = has_factor or predictor.uses == "average"
    if is_gibbs_loss and (claim.side == "lower" or not is_bounded(claim.quantity.range)):
        raise ValueError("this predictor needs an upper bound on a loss with a range")
    if has_factor and claim.quantity.range[0] > 0:
        raise ValueError("a factor multiplies the whole loss, so loss_range must start at 0")
    if predictor.uses == "average" and claim.quantity.is_error_rate:
        raise ValueError("an error rate is not convex, so averaging does not cover it")
    if predictor.uses == "mean" and not (has_factor or predictor.bound):
        raise ValueError("the posterior's mean needs a factor: see pbjax.predictors")


def general_bound(given: str | Bound) -> Bound:
    """Resolve a bound to its function. Raise if it needs more than per-row losses and a KL."""
    bound = as_function(given)
    theorem = theorem_of(bound)
    if theorem.certify_with:
        raise ValueError(
            f"give the bound {theorem.certify_with}, and the problem trains on "
            f"{theorem.name} by itself"
        )
    if theorem.general:
        require_options(bound)
    if not theorem.general or set(statistic_names(bound)) - set(theorem.statistics):
        raise ValueError(
            "a problem needs a bound that holds for any posterior, from its losses on the sample "
            f"and its KL, unlike {theorem.name}: see Problem.from_statistics, or pbjax.certify. "
            "For the largest losses, see certify_quantile and certify_cvar"
        )
    return bound


def to_train_on(given: str | Bound) -> Bound:
    """Resolve a bound to train on. Raise unless a batch's losses and a KL suffice to compute it."""
    theorem = theorem_of(bound := as_function(given))
    if theorem.certify_with:  # whose claim trains on this one
        return functools.partial(as_function(theorem.certify_with), **unwrap(bound)[2])
    unknown = set(statistic_names(bound)) - {*OF_LOSSES, *theorem.statistics}
    if unknown or not (theorem.is_usual and theorem.kl_argument == "kl"):
        raise ValueError(
            "the objective must bound a Gibbs risk by a mean loss on independent rows and a KL, "
            f"unlike {theorem.name}"
        )
    return bound


def allows_copies(claim: Claim, rows: Rows) -> bool:
    """Whether the bound stays valid with duplicated rows, as a martingale bound can.

    It does not if it assumes the same expected loss given the past at every step, or if the rows
    were split by their content to keep duplicates out of the prior's part.
    """
    if "given the past" not in claim.theorem.quantity or BY_CONTENT in rows.assumptions:
        return False
    drift = inspect.signature(claim.bound).parameters.get("drift")
    return bool(not drift or drift.default)


def of_losses(claim: Claim, rows: Rows, *, is_sampled: bool) -> list[str]:
    """List the assumptions of a certificate for a loss that is averaged over `rows`."""
    theorem, (low, high) = claim.theorem, claim.quantity.range
    if is_sampled and not theorem.bounded_risk:
        raise ValueError(
            f"{theorem.name} needs Problem.exact: no number of draws bounds the mean of a loss "
            "that has no limit"
        )
    sampling = rows.assumptions
    if not (theorem.is_usual or claim.predictor.bound):
        grouped = _ROW_OF_GROUP if theorem.risk_name else _MEAN_OF_GROUP
        sampling = [
            # A random split keeps the prior from the bound's rows only if they are independent.
            *(sampling if BY_CONTENT in sampling else sampling[1:]),
            *sampling_of(claim),
            *[grouped] * (rows.groups is not None),
        ]
    bounded = f"The loss lies in [{low!r}, {high!r}] for every hypothesis and row, seen or not."
    is_evident = claim.quantity.is_error_rate or not is_bounded(theorem.range)
    has_moments = any(statistic.of_moments for statistic in theorem.statistics.values())
    return [
        *sampling,
        *[bounded] * (not is_evident),
        _UNSEEN,
        *claim.assumptions,
        FRESH_KEY if is_sampled else _EXACT_MOMENTS if has_moments else _EXACT,
        *theorem.assumptions(claim.options, is_sampled=is_sampled, side=claim.side),
        *claim.predictor.assumptions,
    ]


def of_statistics(claim: Claim, rows: Rows | None, *, is_sampled: bool) -> list[str]:
    """List the assumptions of a certificate that is made from a user's own statistics."""
    theorem = claim.theorem
    known = [theorem.sampling] if rows and theorem.is_usual else []
    return [
        *(rows.assumptions if rows else []),
        *(words for words in sampling_of(claim) if words not in known),
        _UNSEEN,
        *claim.assumptions,
        *theorem.assumptions(claim.options, is_sampled=is_sampled, side=claim.side),
        *[DRAWS_ASSUMPTION] * is_sampled,
        *claim.predictor.assumptions,
    ]
