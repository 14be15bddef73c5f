"""A checked log of rounds, and the certificates that follow from one.

A round's reward divided by its propensity estimates the value of a policy that is sure of the
logged action. An *estimator* tames that ratio, which has no limit. Each round then gives a *term*
in [0, 1], and a bound on the mean term is one on the value. All hold for any logging policy,
adaptive or not. A log has a list of estimators, and the choice among them is charged.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np

from pbjax._numerics.checks import (
    POSITIVE_UNIT,
    Domain,
    check_list,
    count,
    interval,
    one_of,
    require,
    scalar,
    within,
)
from pbjax._numerics.precision import float64
from pbjax._numerics.rounding import float_below
from pbjax._rows import Counted, column
from pbjax._rows.repeats import despite_copies
from pbjax._rows.splitting import row_hashes
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._claim import SUMS, Claim, Evidence, Quantity, Rounding
from pbjax.certificates._composite import combine
from pbjax.certificates._ledger import BOUND
from pbjax.models._counts import require_uncopied
from pbjax.models.bandits._estimators import Clipping, Costs, Estimator, drifting_kl, smoothings
from pbjax.models.bandits._policies import CertifiedPolicy
from pbjax.models.bandits._propensities import Bets
from pbjax.predictors import Predictor

_ASSUMPTIONS = (
    "The states are independent draws from one distribution, and each reward has a law that "
    "depends on its state and action alone, and a range that was known beforehand.",
    "Each propensity is the true probability that its action had, given the state and the past. "
    "The logging policy may have adapted, and the log holds every round.",
)
_LEVEL = Domain("between 1e-12 and 1", lambda p: (p >= 1e-12) & (p <= 1))
# A floor of 1/3 may have been logged as 0.3333. Such a round is clipped, which is always safe.
_SLACK = 1e-3
_STOPPING = {
    False: "The number of rounds was fixed without looking at them.",
    True: "The log may have been grown until the bound was large enough.",
}


class PolicyEstimate(NamedTuple):
    """A policy, with its KL and the mean of an estimator's terms."""

    policy: Any
    estimator: Estimator
    evidence: Evidence


@dataclasses.dataclass(frozen=True)
class Log:
    """The rounds, with rewards mapped to [0, 1], and the settings of their certificate.

    Attributes:
        estimators: Those of the rewards, from which one will be picked.
        whole_ledger: All of δ, with the caller's choices.
        of_costs: The estimator of the costs, if an exact floor allows one.
    """

    actions: np.ndarray
    rewards: np.ndarray
    propensities: np.ndarray
    n_actions: int
    reward_range: tuple[float, float]
    estimators: tuple[Estimator, ...]
    whole_ledger: Ledger
    compare: bool
    anytime: bool
    of_costs: Costs | None = None

    @classmethod
    def of(
        cls,
        actions: Any,
        rewards: Any,
        propensities: Any,
        n_actions: int,
        ledger: Ledger,
        *,
        estimator: str | None,
        floor: Any,
        clip: Any,
        reward_range: Any,
        compare: bool,
        anytime: bool = False,
    ) -> Self:
        """Check the arguments of a public function."""
        if count("n_actions", n_actions) < 2:
            raise ValueError("there must be at least 2 actions to choose from")
        low, high = ends = interval("reward_range", reward_range)
        actions = _index_column("actions", actions, n_actions)
        if not len(actions):
            raise ValueError("the log is empty: a certificate needs at least one round")
        rewards = _number_column(
            "rewards", rewards, len(actions), within("reward_range", low, high)
        )
        propensities = _number_column("propensities", propensities, len(actions), POSITIVE_UNIT)
        if estimator is None:
            estimator = "smoothing" if floor is None and clip is None else "clipping"
        one_of("estimator", estimator, ("smoothing", "clipping"))
        if estimator == "smoothing" and (floor is not None or clip is not None):
            raise ValueError("smoothing needs no floor and no clip: leave them out")
        rewards = np.clip((rewards - low) / (high - low), 0, 1)
        estimators: tuple[Estimator, ...]
        if estimator == "smoothing":
            estimators = smoothings(rewards, propensities, anytime=anytime)
        else:
            estimators = tuple(map(Clipping, _clip_levels(floor, clip, n_actions, propensities)))
        rounds = actions, rewards, propensities
        return cls(*rounds, n_actions, ends, estimators, ledger, compare, anytime)

    @property
    def n(self) -> int:
        return len(self.actions)

    @property
    def bets(self) -> Bets:
        """What tests the propensities."""
        bets = Bets(self.actions, self.propensities, self.n_actions)
        return bets.with_floor(self.of_costs.level) if self.of_costs else bets

    @property
    def chosen(self) -> float:
        """What the caller's choices cost, in nats."""
        return math.log(self.whole_ledger.combinations)

    @property
    def all_estimators(self) -> tuple[Estimator, ...]:
        return (*self.estimators, self.of_costs) if self.of_costs else self.estimators

    @property
    def ledger(self) -> Ledger:
        """What the policy's own bound may spend."""
        own = self.whole_ledger.divided(2) if self.compare else self.whole_ledger
        return own.charging(
            {self.estimators[0].name: len(self.estimators), "estimate": 2 if self.of_costs else 1}
        )

    def in_states(self, states: np.ndarray, floor: float | None, *, exact_floor: bool) -> Self:
        """The log, tested in each state. Under an exact floor its costs are estimated too.

        An action that is not tried would then seem free, so one that is too rare is refused.
        """
        log = self
        if exact_floor:
            if floor is None:
                raise ValueError("exact_floor needs a floor")
            log = dataclasses.replace(self, of_costs=Costs(float(floor) * (1 - _SLACK)))
        require_uncopied(row_hashes([states, self.actions, self.rewards]), "rounds")
        log.bets.require_in_states(states, " in state {}", tests=2)
        log.bets.require_in_states(0 * states, "", tests=2)
        return log

    def take(self, rounds: np.ndarray | slice) -> Self:
        """Some of the rounds, with the same list of estimators."""
        columns = ("actions", "rewards", "propensities")
        return dataclasses.replace(self, **{name: getattr(self, name)[rounds] for name in columns})

    def terms(self, estimator: Estimator, chances: Any = 1.0) -> np.ndarray:
        """Each round's term, for one fixed policy with these chances of the logged actions."""
        return estimator.terms(self.rewards, self.propensities, chances)

    def best(self, candidates: Iterable[PolicyEstimate]) -> PolicyEstimate:
        """The estimate with the largest lower bound. If all are 0, the largest estimated value."""
        delta = self.ledger.delta()

        def rank(found: PolicyEstimate) -> tuple[float, float]:
            mean, (start, length) = min(1.0, float(found.evidence.risk)), found.estimator.span
            bound = found.estimator.bound(anytime=self.anytime)
            limit = float(bound(mean, float(found.evidence.kl), self.n, delta))
            return float(start + length * Fraction(limit)), float(start + length * Fraction(mean))

        with float64():
            return max(candidates, key=rank)

    def certify(
        self,
        policy: Any,
        estimator: Estimator,
        measure: Callable[[Counted], Evidence],
        assumptions: Sequence[str],
        rounding: Rounding = SUMS,
        is_original: np.ndarray | None = None,
    ) -> CertifiedPolicy:
        """Bound the policy's value, and with `compare` its gain over the logging policy.

        `measure` gives the policy's evidence on some of the rounds: on all, and if `is_original`
        says that some may be copies, also on the others.
        """
        every, (low, high) = Counted.all(self.n), map(Fraction, self.reward_range)
        start, length = estimator.span
        ends = (float_below(low + (high - low) * x) for x in (start, start + length))
        stopping = _STOPPING[self.anytime]
        claim = Claim(
            n=self.n,
            bound=estimator.bound(anytime=self.anytime),
            side="lower",
            predictor=Predictor("policy"),
            quantity=Quantity("value", self._units, (next(ends), next(ends))),
            assumptions=(*_ASSUMPTIONS, *estimator.assumptions, stopping, *assumptions),
            rounding=rounding,
        )
        value = despite_copies(
            lambda counted: claim.but(n=counted.n).certify(measure(counted), self.ledger),
            every,
            is_original,
        )
        if value.bound > high:
            raise ValueError(
                f"the log gives a value above the highest reward, {float(high):g}: are the "
                "propensities the probabilities of the actions given the state?"
            )
        if not self.compare:
            return CertifiedPolicy(policy, value)
        logging = despite_copies(self._certify_logging_value, every, is_original)
        gain = combine(
            "difference",
            {"value": value, "logging value": logging},
            Ledger(self.whole_ledger.shares),
            predictor="policy",
            quantity="gain in value",
            assumptions=value.assumptions,
            units=self._units,
        )
        return CertifiedPolicy(policy, value, gain)

    def _certify_logging_value(self, counted: Counted) -> Certificate:
        """The upper bound on what the logging policy earned. Nothing in it is sampled."""
        claim = Claim(
            n=counted.n,
            bound=drifting_kl("upper", anytime=self.anytime),
            predictor=Predictor("policy"),
            quantity=Quantity("average value while logging", self._units, self.reward_range),
            assumptions=(_ASSUMPTIONS[0], _STOPPING[self.anytime]),
        )
        half = self.whole_ledger.divided(2)
        ledger = Ledger.of(half.shares[BOUND], choices=half.choices)
        return claim.certify(Evidence(counted.mean(self.rewards)), ledger)

    @property
    def _units(self) -> str:
        return "fraction" if self.reward_range == (0, 1) else "in the units of the reward"


def possible_propensities(floor: float, n_actions: int, option: str) -> Domain:
    """The propensities that are possible if every action has a declared floor."""
    low, others = floor * (1 - _SLACK), n_actions - 1
    words = (
        f"at least {option}, {floor:g}, and at most the {max(floor, 1 - others * floor):g} that "
        "the other actions leave (without it, small ones are clipped)"
    )
    return Domain(words, lambda p: (p >= low) & (p <= 1 - others * low + _SLACK))


def _index_column(name: str, values: Any, length: int, rows: int | None = None) -> np.ndarray:
    """A column of whole numbers below `length`."""
    words = f"whole numbers from 0 to {length - 1}"
    domain = Domain(words, lambda x: (x >= 0) & (x < length) & (x == np.floor(x)))
    return _number_column(name, values, rows, domain).astype(np.int64)


def checked_states(states: Any, n_states: int, rows: int) -> np.ndarray:
    """The column of states, as whole numbers."""
    if np.ndim(states) == 2 and np.shape(states)[1] > 1:
        raise ValueError(
            "states must be one number for each round: learn_softmax_policy takes features"
        )
    return _index_column("states", states, n_states, rows)


def _number_column(name: str, values: Any, rows: int | None, domain: Domain) -> np.ndarray:
    array = column(name, values, rows)
    array = np.array(array.tolist()) if array.dtype == object else array
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must be numbers, got values like {array[0].item()!r:.40}: number names by "
            "their place in a list, as pandas.Categorical(values, names).codes does"
        )
    require(name, array, domain)
    return array.astype(np.float64)


def _clip_levels(floor: Any, clip: Any, n_actions: int, propensities: np.ndarray) -> np.ndarray:
    """The smallest propensities to divide by."""
    if floor is not None and clip is not None:
        raise ValueError("give floor, which no propensity is below, or clip, but not both")
    if floor is not None:
        floor = scalar("floor", floor, _LEVEL)
        if floor * n_actions > 1 + _SLACK:
            raise ValueError(f"floor is {floor:g}, but {n_actions} actions cannot all have that")
        require("propensities", propensities, possible_propensities(floor, n_actions, "floor"))
        return np.array([floor])
    if clip is None:
        return 2.0 ** np.arange(-4, math.floor(math.log2(n_actions)) + 1) / n_actions
    return check_list("clip", clip, _LEVEL)
