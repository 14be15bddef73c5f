"""The certificate of the bandit's regret.

For a deterministic policy h, a round's importance-weighted estimate of its regret is
(reward − ½)·(1[action is the best policy's] − 1[action is h's])/propensity. If every propensity is
at least ε, that is at most 1/2ε in size. `martingale_fixed_stake` bounds the regret by the mean and
the mean square of these estimates, for all rounds and all policies at once. The best policy is
unknown, so in each state we take the action for which that bound is largest. A poor action has
large squares, since it is seldom played, but its low estimate soon rules it out.

A learner from a file of version 1 has no record of the squares. Its variance is taken as 1/2ε, and
`martingale_bernstein` does the rest.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from pbjax import bounds
from pbjax._numerics.precision import float64
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._claim import EXACT, Claim, Evidence, Quantity
from pbjax.models._counts import FALSE_ALARM
from pbjax.models.bandits._bandit import (
    SQUARE_UNIT,
    TALLY_STEP,
    TICKETS,
    Bandit,
    checked_concrete,
    tally_as_float64,
)
from pbjax.models.bandits._table_policy import LISTED, checked_policy, policy_kl
from pbjax.predictors import Predictor

_ASSUMPTIONS = (
    "The states are independent draws from one distribution, and each reward lies in [0, 1] with a "
    "law that depends on its state and action alone.",
    LISTED,
    "Every action came from act with a fresh key, and was reported to update once, in order.",
    "The guarantee holds for all rounds at once, so this one may have been picked freely.",
)
_WORST_RIVAL = (
    "The second moment is against the best policy that is worst for this bound, less what that "
    "policy's lower estimate makes up for."
)
_STAKES_TRIED = 24


def certify_regret(bandit: Bandit, *, delta: float = 0.05, policy: Any = None) -> Certificate:
    """Bound the reward per round that a policy loses against the best one.

    One δ covers every round and every policy, so look as often as you like.

    Args:
        bandit: The learner, after at least one round.
        delta: The probability that any of its certificates ever fails.
        policy: States × actions probabilities. By default, `bandit.policy`.
    """
    ledger = Ledger.of(delta)
    if not checked_concrete(bandit).rounds:
        raise ValueError("the bandit has not been updated yet: a certificate needs one round")
    shape = bandit._sums.shape[:2]
    policy = checked_policy(bandit.policy if policy is None else policy, shape)
    regret = measure_regret(bandit, policy, ledger.delta())
    _require_possible(bandit, regret.largest)
    if regret.stake is not None:
        ledger = ledger.weighted("stake", float(regret.weight))
    return regret.claim.certify(regret.evidence, ledger)


def _require_possible(bandit: Bandit, largest: Any) -> None:
    """Raise if the same bound shows that some policy's mean reward is outside [0, 1]."""
    if bandit._squares is None:
        return
    n, sums = bandit.rounds, abs(tally_as_float64(bandit._sums))
    squares = tally_as_float64(bandit._squares) * SQUARE_UNIT
    for stake, weight, price in zip(*_stakes(largest), strict=True):
        excess = (sums - price * squares).max(axis=1).sum() - 0.501 * n
        if stake * excess > len(sums) * np.log(2 * sums.shape[1]) - np.log(FALSE_ALARM * weight):
            raise ValueError(
                "some actions were played far more often than their propensities allow: give "
                "update the propensity that act returned with each action"
            )


class Regret(NamedTuple):
    """A policy's estimated regret, in float64, for one bandit or for a stack of them.

    Attributes:
        evidence: The estimate, the policy's KL, and the spread of a round's estimate.
        n: The number of rounds.
        largest: The largest size of a round's estimate.
        stake: The λ that was picked, if the squares are known.
        weight: The share of δ that this λ has.
    """

    evidence: Evidence
    n: Any
    largest: Any
    stake: Any = None
    weight: Any = 1.0

    @property
    def claim(self) -> Claim:
        bound = functools.partial(
            bounds.martingale_fixed_stake, lam=self.stake, largest=self.largest
        )
        if self.stake is None:
            bound = functools.partial(
                bounds.martingale_bernstein,
                increment=1 + self.largest,
                max_variance=self.evidence.statistics["variance"],
                anytime=True,
            )
        return Claim(
            n=self.n,
            bound=bound,
            predictor=Predictor("policy"),
            quantity=Quantity("regret per round"),
            assumptions=(*_ASSUMPTIONS, *[_WORST_RIVAL] * (self.stake is not None)),
            rounding=EXACT,  # the allowances for the learner's float32 dwarf float64's error
        )


def measure_regret(bandit: Bandit, policy: np.ndarray, delta: float) -> Regret:
    """The regret of a policy whose rows sum to 1, as the bandit's sums estimate it."""
    n, sums, n_actions = bandit.rounds, tally_as_float64(bandit._sums), policy.shape[-1]
    last, mean = _largest_weights(n, n_actions, np.asarray(bandit._exploration, np.float64))
    shortfalls = sums.max(axis=-1, keepdims=True) - sums
    # Each addend was rounded to float32 and then to the tally's step, and `act` may deal a few
    # tickets otherwise than `Bandit.policy` does.
    allowance = 2.0**-22 * mean + 2 * TALLY_STEP + 8 * n_actions / TICKETS
    regret = np.minimum(1, (policy * shortfalls).sum(axis=(-2, -1)) / n + allowance)
    with float64():
        kl = np.asarray(policy_kl(policy))
    if bandit._squares is None:
        return Regret(Evidence(regret, kl, {"variance": mean / 2}), n, last / 2)

    # For each state and each rival action, the policy's average of the squared estimates.
    squares = tally_as_float64(bandit._squares) * SQUARE_UNIT * (1 + 2.0**-20)
    if (squares < 0).any():
        raise ValueError(
            "the tally of squares is full: the exploration was too low for so long a run"
        )
    own = (policy * squares).sum(axis=-1, keepdims=True)
    spreads = ((1 - 2 * policy) * squares + own).clip(0)
    stakes, weights, prices = _stakes(last / 2)
    moments = np.array(
        [(spreads - shortfalls / p[..., None, None]).max(axis=-1).sum(axis=-1) for p in prices]
    )
    moments = np.maximum(moments / n + 2 * TALLY_STEP * SQUARE_UNIT, regret**2)
    best = np.argmin(prices * moments + (kl - np.log(delta * weights)) / (stakes * n), axis=0)
    stake, weight, moment = (
        np.take_along_axis(x, best[None], 0)[0] for x in (stakes, weights, moments)
    )
    return Regret(Evidence(regret, kl, {"second_moment": moment}), n, last / 2, stake, weight)


def _stakes(largest: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first few allowed λ along a new first axis, their shares of δ, and a square's price.

    The whole list is 2^(−j/2) for j = 1, 2, …, with the shares 1/(j(j + 1)).
    """
    first = np.maximum(1, np.floor(2 * np.log2(largest) + 1e-6) + 1)
    places = np.add.outer(np.arange(_STAKES_TRIED), first)
    stakes = 2 ** (-places / 2)
    prices = (-np.log1p(-stakes * largest) - stakes * largest) / (stakes * largest**2)
    return stakes, (1 - 2.0**-50) / (places * (places + 1)), prices


def _largest_weights(
    n: np.ndarray, n_actions: int, exploration: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Bounds on 1/propensity: in round n, and as a mean over the rounds up to it."""
    slope = np.cbrt(n_actions) / exploration  # the schedule is max(K, slope·∛t)
    knee = np.clip((n_actions / slope) ** 3, 1, n + 1)
    integral = n_actions * (knee - 1) + 0.75 * slope * ((n + 1.0) ** (4 / 3) - knee ** (4 / 3))
    last = np.maximum(n_actions, slope * np.cbrt(n))
    # The floor is computed in float32 and rounded down to whole tickets, but never to none.
    kept = np.maximum(1 / 4, 1 - 1e-4 - 2 * last / TICKETS)
    return last / kept, np.minimum(last, integral / n) / kept
