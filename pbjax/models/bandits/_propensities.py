"""Tests of a log's propensities, by bets that cannot gain on average if those are true.

Take any rule that names an action from the state and the past. A round's *weight* is 1/propensity
if that action was played, and else 0. Its expectation is at most 1, whatever the logging policy.
So the product of 1 + λ(weight − 1) over the rounds ever exceeds 1/α with probability at most α.
Under an exact floor the expectation is 1, and λ may be negative too.

Three tests share `FALSE_ALARM`: of each action in each state, of the certified policy, and of
whether rounds with equal features repeat each other's actions.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from pbjax.models._counts import FALSE_ALARM

_STAKES = (0.99, 0.9, *2.0 ** -np.arange(1, 13))
_ALARM = FALSE_ALARM / 3


class Bets(NamedTuple):
    """A log's actions and propensities, with the list of λ to bet at."""

    actions: np.ndarray
    propensities: np.ndarray
    n_actions: int
    stakes: tuple[float, ...] = _STAKES

    def with_floor(self, level: float) -> Self:
        """The bets that also notice an action which is too rare, if none may be below `level`."""
        return self._replace(stakes=(*_STAKES, *(-level * stake for stake in _STAKES)))

    def require_in_states(self, states: np.ndarray, where: str, *, tests: int = 1) -> None:
        """Raise if any action is impossibly frequent or rare, in any state.

        Args:
            states: Each round's, numbered from 0.
            where: Names a state, with {} for its number.
            tests: How many such calls are made for this log.
        """
        rounds, width = np.bincount(states)[:, None], self.n_actions
        cells = states * width + self.actions
        for stake, gains, loss in self._outcomes():
            nats = np.bincount(cells, gains, rounds.size * width).reshape(-1, width) + rounds * loss
            if nats.max() > self._limit(tests * nats.size):
                state, action = np.unravel_index(nats.argmax(), nats.shape)
                _refuse(stake, f"action {action} is played{where.format(state)}")

    def require_for_policy(self, chances: np.ndarray, kl: float, draws: float = math.inf) -> None:
        """The same for a posterior over rules, which pays its KL. That pools the states.

        Args:
            chances: The policy's probability of each logged action.
            kl: The posterior's.
            draws: From how many the chances were estimated, which Hoeffding's inequality pays for.
        """
        limit = self._limit(2)
        for stake, gains, loss in self._outcomes():
            error = math.sqrt(gains @ gains * limit / (2 * draws))
            if chances @ gains + len(gains) * loss > limit + kl + error:
                _refuse(stake, "the actions that this policy prefers are played")

    def show_copies(self, contexts: np.ndarray) -> bool:
        """Whether rounds repeat the action of the first with their context too often for chance.

        They must in a random order too, since a sound log may have been sorted by action.
        """
        n, contexts = len(contexts), np.unique(contexts, return_inverse=True)[1]

        def nats(order: np.ndarray) -> float:
            first = order[np.unique(contexts[order], return_index=True)[1]][contexts]
            later, agrees = first != np.arange(n), self.actions == self.actions[first]
            return max(
                np.sum((agrees * gains + loss)[later]) for _, gains, loss in self._outcomes()
            )

        orders = np.arange(n), np.random.default_rng(0).permutation(n)
        return all(nats(order) > self._limit(1) for order in orders)

    def _outcomes(self) -> Iterator[tuple[float, np.ndarray, float]]:
        """Each λ, the nats that each round adds if its action was named, and those that all add."""
        p = self.propensities
        for stake in self.stakes:
            yield stake, np.log(p + stake / (1 - stake)) - np.log(p), math.log1p(-stake)

    def _limit(self, rules: int) -> float:
        return math.log(rules * len(self.stakes) / _ALARM)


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
