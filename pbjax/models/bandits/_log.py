"""Logged bandit data: checks of its propensities, and off-policy lower bounds on a value.

A round's reward divided by its propensity estimates the value of a policy that is sure of the
logged action. An *estimator* tames that ratio, which has no limit. Each round then gives a *term*
in [0, 1], and a bound on the mean term is one on the value, for any logging policy.

The propensities are tested by bets. Take any rule that names an action from the state and the past.
A round's *weight* is 1/propensity if that action was played, and else 0. Its expectation is at
most 1, so the product of 1 + stake·(weight − 1) over the rounds ever exceeds 1/α with probability
at most α. Under an exact floor the expectation is 1, and the stake may be negative too.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from pbjax import bounds
from pbjax._numerics import checks
from pbjax._numerics.precision import float64
from pbjax._numerics.rounding import float_below
from pbjax._numerics.special import at_most
from pbjax._rows import Counted, column
from pbjax._rows.repeats import despite_copies
from pbjax.certificates import Certificate, Claim, Evidence, Ledger, Quantity, combine
from pbjax.models._counts import FALSE_ALARM, whole_numbers
from pbjax.predictors import Predictor
from pbjax.problems import Problem

_SAMPLING = (
    "The states are independent draws from one distribution, and each reward has a law that "
    "depends on its state and action alone, and a range that was known beforehand."
)
_PROPENSITIES = (
    "Each propensity is the true probability that its action had, given the state and the past. "
    "The logging policy may have adapted, and the log holds every round."
)
_ASSUMED_BY = {
    "smoothing": "The estimate averages ln(1 + λ·reward/propensity)/λ, for a λ from a list that "
    "was fixed without the log. The lam shown is λ times the largest such term in this log, or 1.",
    "clip": "The floor, or the list of levels at which to clip, was fixed without the log.",
    "costs": "The floor was fixed without the log. Every action, logged or not, had at least that "
    "probability in every round.",
}
_STOPPING = {
    False: "The number of rounds was fixed without looking at them.",
    True: "The log may have been grown until the bound was large enough.",
}
_LEVEL = checks.Domain("between 1e-12 and 1", lambda p: (p >= 1e-12) & (p <= 1))
_SLACK = 1e-3  # a floor of 1/3 may have been logged as 0.3333, and such a round is clipped
_STAKES = (0.99, 0.9, *2.0 ** -np.arange(1, 13))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Estimator:
    """An off-policy estimator of each round's reward. As a pytree, a whole list compiles once.

    Attributes:
        kind: "smoothing" takes ln(1 + λ·reward/propensity)/λ. "clip" caps the importance weights at
            1/level. "costs" takes 1 less the weighted 1 − reward, which is far less noisy where
            rewards are high, and needs every action to have had a probability of at least `level`.
        level: That level, or λ.
        unit: For smoothing, what the terms are divided by to lie in [0, 1]. The bound is the same
            in any unit, but a sampled mean can be corrected only in that range.
    """

    kind: str = dataclasses.field(metadata={"static": True})
    level: float
    unit: float = 1.0

    @property
    def baseline(self) -> float:
        """The reward estimate for a policy that avoids the logged action: 1 for "costs", else 0."""
        return float(self.kind == "costs")

    def trained(
        self, measure: Callable[[Any], Evidence], start: Any, n: Any, delta: Any, **options: Any
    ) -> Any:
        """Maximise a lower bound on a policy's value from `start`, and return the parameters.

        `measure(params)` gives the policy's estimated value and its KL. Options go to `train`.
        The certified bounds have no gradient where they are 0, so the objective is the exponent in
        `bounds.log_smoothing`, or for other estimators the logarithm of `bounds.seeger`.
        """

        def bound(risk: Any, kl: Any, n: Any, delta: Any) -> Any:
            if self.kind == "smoothing":
                return 1 + self.unit * risk - (kl - jnp.log(delta)) / (self.level * n)
            risk = at_most(risk + 0.1 / n, 1)  # which keeps the result finite without any reward
            return jnp.log(bounds.seeger(risk, kl, n, delta, side="lower") + 1e-300)

        claim = {"n": n, "delta": delta, "bound": bound, "side": "lower"}
        return Problem.from_statistics(measure, None, **claim).train(start, **options).params


class Estimate(NamedTuple):
    """A policy, an off-policy estimator, and the policy's KL and mean estimate under it."""

    policy: Any
    estimator: Estimator
    evidence: Evidence


class Log:
    """A checked bandit log, with rewards mapped to [0, 1]. Arguments are as in `learn_policy`.

    Attributes:
        estimators: The list from which one is picked.
        ledger: The account of the policy's own bound, with that list charged.
    """

    def __init__(
        self,
        rounds: tuple[Any, Any, Any],
        n_actions: int,
        ledger: Ledger,
        estimator: str | None,
        floor: Any,
        clip: Any,
        reward_range: Any,
        *,
        compare: bool,
        exact_floor: bool = False,
        anytime: bool = False,
    ) -> None:
        self.n_actions = checks.count("n_actions", n_actions)
        if n_actions < 2:
            raise ValueError("there must be at least 2 actions to choose from")
        low, high = self._range = checks.interval("reward_range", reward_range)
        self.actions = index_column("actions", rounds[0], self.n_actions)
        if not self.n:
            raise ValueError("the log is empty: a certificate needs at least one round")
        rewards = _numbers("rewards", rounds[1], self.n, checks.within("reward_range", low, high))
        self.rewards = np.clip((rewards - low) / (high - low), 0, 1)
        self.propensities = _numbers("propensities", rounds[2], self.n, checks.POSITIVE_UNIT)
        self._ratios = self.rewards / np.maximum(self.propensities, 1e-100)  # which cannot overflow
        self._whole, self._compare, self._anytime = ledger, compare, bool(anytime)
        # The bound for terms whose expectations may change from round to round.
        options: Any = {"drift": True, "anytime": self._anytime or None}
        self._drifting_kl = functools.partial(bounds.martingale_kl, **options)
        self.estimators, self._stakes = self._listed(estimator, floor, clip), list(_STAKES)
        lists = {self.estimators[0].kind: len(self.estimators), "estimate": 1 + bool(exact_floor)}
        self.ledger = (ledger.divided(2) if compare else ledger).charging(lists)
        if exact_floor:
            if floor is None:
                raise ValueError("exact_floor needs a floor")
            self.estimators.append(Estimator("costs", level := float(floor) * (1 - _SLACK)))
            # An action that is not tried would seem to cost nothing, so one too rare is refused.
            self._stakes += [-level * stake for stake in _STAKES]

    def _listed(self, name: str | None, floor: Any, clip: Any) -> list[Estimator]:
        """List the off-policy estimators to choose from: one per clipping level or smoothing λ.

        The λ span a range around the optimum, √(2(kl + ln(1/δ))/(n·E (reward/propensity)²)).
        """
        has_level = floor is not None or clip is not None
        if name is not None:
            checks.one_of("estimator", name, ("smoothing", "clipping"))
        if name == "smoothing" and has_level:
            raise ValueError("smoothing needs no floor and no clip: leave them out")
        if floor is not None and clip is not None:
            raise ValueError("give floor, which no propensity is below, or clip, but not both")
        if floor is not None:
            clip = floor = checks.scalar("floor", floor, _LEVEL)
            if floor * (actions := self.n_actions) > 1 + _SLACK:
                raise ValueError(f"floor is {floor:g}, but {actions} actions cannot all have that")
            possible = possible_propensities(floor, actions, "floor")
            checks.require("propensities", self.propensities, possible)
        elif clip is None and name == "clipping":
            clip = 2.0 ** np.arange(-4, self.n_actions.bit_length()) / self.n_actions
        if clip is not None:
            return [Estimator("clip", x) for x in checks.check_list("clip", clip, _LEVEL).tolist()]
        lams = 2.0 ** np.arange(-14, 2) if self._anytime else 2.0 ** np.arange(-1, 7) / self.n**0.5
        units = np.maximum(1, np.log1p(lams * self._ratios.max()) / lams)
        return [Estimator("smoothing", *x) for x in np.c_[lams, units].tolist()]

    @property
    def n(self) -> int:
        """The number of rounds."""
        return len(self.actions)

    def take(self, rounds: np.ndarray | slice) -> Self:
        """Return a log of only these rounds, with the same estimators and the same split of δ."""
        part = copy.copy(self)
        for name in ("actions", "rewards", "propensities", "_ratios"):
            setattr(part, name, getattr(self, name)[rounds])
        return part

    def merits(self, estimator: Estimator, chances: Any = 1.0) -> np.ndarray:
        """Each round's importance-weighted reward estimate, less the estimator's baseline.

        `chances` is the evaluated policy's probability of each logged action.
        """
        if estimator.kind == "smoothing":
            lam = estimator.level
            return np.log1p(lam * chances * self._ratios) / (lam * estimator.unit)
        weights = estimator.level * chances / self.propensities
        return np.minimum(1, weights) * (self.rewards - estimator.baseline)

    def claim(self, estimator: Estimator, assumptions: Sequence[str] = ()) -> Claim:
        """Build the `Claim` that bounds a policy's value from below by the estimator's mean."""
        bound, length = self._drifting_kl, 1 / Fraction(estimator.level)
        if estimator.kind == "smoothing":
            bound = functools.partial(bounds.log_smoothing, lam=estimator.level * estimator.unit)
            length = Fraction(estimator.unit)
        start, (low, high) = (1 - length) * int(estimator.baseline), map(Fraction, self._range)
        least, most = (float_below(low + (high - low) * x) for x in (start, start + length))
        units = "fraction" if self._range == (0, 1) else "in the units of the reward"
        own = _ASSUMED_BY[estimator.kind], _STOPPING[self._anytime]
        return Claim(
            n=self.n,
            bound=bound,
            side="lower",
            predictor=Predictor("policy"),
            quantity=Quantity("value", units, (least, most)),
            assumptions=(_SAMPLING, _PROPENSITIES, *own, *assumptions),
        )

    def best(self, candidates: Iterable[Estimate]) -> Estimate:
        """Pick the candidate with the largest lower bound, or if all are 0, the best estimate."""

        def rank(found: Estimate) -> tuple[float, float]:
            claim, mean = self.claim(found.estimator), np.clip(float(found.evidence.risk), 0, 1)
            bound = float(claim.bound(mean, float(found.evidence.kl), self.n, self.ledger.delta()))
            low, high = claim.quantity.range
            return low + (high - low) * bound, low + (high - low) * mean

        with float64():
            return max(candidates, key=rank)

    def certify(
        self, claim: Claim, measure: Callable[[Counted], Evidence], is_original: Any = None
    ) -> tuple[Certificate, Certificate | None]:
        """Return lower bounds on a policy's value and on its gain over the logging policy.

        The second is None without `compare`. `measure(counted)` gives the estimate and the KL on a
        subset of rounds. If `is_original` marks some rounds as suspected duplicates, the looser of
        the bounds with and without them is used.
        """

        def certify(claim: Claim, measure: Any, ledger: Ledger) -> Certificate:
            def on(counted: Counted) -> Certificate:
                return claim.but(n=counted.n).certify(measure(counted), ledger)

            return despite_copies(on, Counted(np.arange(self.n)), is_original)

        if (value := certify(claim, measure, self.ledger)).bound > self._range[1]:
            raise ValueError(
                f"the log gives a value above the highest reward, {self._range[1]:g}: are the "
                "propensities the probabilities of the actions given the state?"
            )
        if not self._compare:
            return value, None
        logging = Claim(
            n=self.n,
            bound=self._drifting_kl,
            predictor=claim.predictor,
            quantity=Quantity("average value while logging", value.units, self._range),
            assumptions=(_SAMPLING, _STOPPING[self._anytime]),
        )
        # Nothing in the logging policy's bound is sampled, and it picks no estimator.
        half = dataclasses.replace(self._whole, shares={"bound": self.ledger.shares["bound"]})
        earned = certify(logging, lambda counted: Evidence(counted.mean(self.rewards)), half)
        parts, whole = {"value": value, "logging value": earned}, Ledger(self._whole.shares)
        words = "policy", "gain in value", value.assumptions
        return value, combine("difference", parts, whole, *words, units=value.units)

    def require_frequencies(self, states: np.ndarray, where: str, *, tests: int) -> None:
        """Raise if any action is more frequent or rare in any state than its propensities allow.

        Args:
            states: Each round's state, numbered from 0.
            where: Names a state, with {} for its number.
            tests: How many such calls are made for this log.
        """
        rounds, width = np.bincount(states)[:, None], self.n_actions
        cells = states * width + self.actions
        for stake, gains, loss in self._bets():
            nats = np.bincount(cells, gains, rounds.size * width).reshape(-1, width) + rounds * loss
            if nats.max() > self._limit(tests * nats.size):
                state, action = np.unravel_index(nats.argmax(), nats.shape)
                _refuse(stake, f"action {action} is played{where.format(state)}")

    def require_agreement(self, chances: np.ndarray, kl: float, draws: float = math.inf) -> None:
        """Raise if a policy matches the logged actions more or less often than propensities allow.

        Args:
            chances: The policy's probability of each logged action.
            kl: The KL of its posterior. It raises the test's threshold, as the policy saw the log.
            draws: The number of samples behind `chances`, whose error Hoeffding's bound covers.
        """
        limit, cost = self._limit(2), kl + math.log(self._whole.combinations)
        for stake, gains, loss in self._bets():
            error = math.sqrt(gains @ gains * limit / (2 * draws))
            if chances @ gains + self.n * loss > limit + cost + error:
                _refuse(stake, "the actions that this policy prefers are played")

    def shows_copies(self, contexts: np.ndarray) -> bool:
        """Whether the log seems to hold duplicates: equal contexts share their action too often.

        The test must reject in a random order too, since a sound log may be sorted by action.
        """
        contexts = np.unique(contexts, return_inverse=True)[1]

        def nats(order: np.ndarray) -> float:
            first = order[np.unique(contexts[order], return_index=True)[1]][contexts]
            later, agrees = first != np.arange(self.n), self.actions == self.actions[first]
            return max(np.sum((agrees * gains + loss)[later]) for _, gains, loss in self._bets())

        orders = np.arange(self.n), np.random.default_rng(0).permutation(self.n)
        return all(nats(order) > self._limit(1) for order in orders)

    def _bets(self) -> Iterator[tuple[float, np.ndarray, float]]:
        """Yield (stake, gains, loss) for each bet size in a betting test of the propensities.

        The bet is on guessing the logged action. In each round the log wealth changes by `loss`,
        plus that round's entry of `gains` if the guess was right.
        """
        p = self.propensities
        for stake in self._stakes:
            yield stake, np.log(p + stake / (1 - stake)) - np.log(p), math.log1p(-stake)

    def _limit(self, rules: int) -> float:
        """The log e-value at which a betting test of the logged propensities rejects.

        It is a union bound over the bet sizes, `rules` betting rules and the log's 3 such tests.
        """
        return math.log(3 * rules * len(self._stakes) / FALSE_ALARM)


def _refuse(stake: float, what: str) -> None:
    if stake < 0:
        raise ValueError(
            f"{what} far less often than the propensities and the floor allow. If an action could "
            "not be taken in every round, the floor is not exact: leave out exact_floor"
        )
    raise ValueError(
        f"{what} far more often than the propensities allow. Each must be the probability that the "
        "logging policy gave the action that it took, in that very state and round, and no round "
        "may be left out or copied"
    )


def possible_propensities(floor: float, n_actions: int, option: str) -> checks.Domain:
    """The range of propensities possible if every action has probability at least `floor`."""
    low, others = floor * (1 - _SLACK), n_actions - 1
    words = (
        f"at least {option}, {floor:g}, and at most the {max(floor, 1 - others * floor):g} that "
        "the other actions leave (without it, small ones are clipped)"
    )
    return checks.Domain(words, lambda p: (p >= low) & (p <= 1 - others * low + _SLACK))


def index_column(name: str, values: Any, length: int, rows: int | None = None) -> np.ndarray:
    """Check that a column holds whole numbers from 0 to `length` − 1, and return it as int64."""
    return _numbers(name, values, rows, whole_numbers(0, length - 1, "whole numbers")).astype(int)


def _numbers(name: str, values: Any, rows: int | None, domain: checks.Domain) -> np.ndarray:
    array = column(name, values, rows)
    array = np.array(array.tolist()) if array.dtype == object else array
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must be numbers, got values like {array[0].item()!r:.40}: number names by "
            "their place in a list, as pandas.Categorical(values, names).codes does"
        )
    checks.require(name, array, domain)
    return array.astype(np.float64)
