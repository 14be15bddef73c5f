"""The contextual bandit's regret certificate, and simulation of its regret over time.

For a deterministic policy h, a round's importance-weighted estimate of its regret is
(reward − ½)·(1[action is the best policy's] − 1[action is h's])/propensity. If every propensity is
at least ε, that is at most 1/2ε in size. `martingale_fixed_stake` bounds the regret by the mean and
the mean square of these estimates, for all rounds and all policies at once. The best policy is
unknown, so in each state we take the action for which that bound is largest. A poor action has
large squares, since it is seldom played, but its low estimate soon rules it out.

A learner from a file of version 1 has no record of the squares. Its variance is taken as 1/2ε, and
`martingale_bernstein` does the rest.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax import bounds
from pbjax._numerics.arrays import one_key
from pbjax._numerics.checks import UNIT, count, require
from pbjax._numerics.precision import float64
from pbjax._progress import progress_bar
from pbjax.certificates import EXACT, Certificate, Claim, Evidence, Ledger, Quantity
from pbjax.divergences import mutual_information
from pbjax.models._counts import FALSE_ALARM
from pbjax.models.bandits import _bandit
from pbjax.models.bandits._bandit import SQUARE_UNIT, TALLY_STEP, TICKETS, Bandit, tally_as_float64
from pbjax.models.bandits._policies import LISTED, checked_policy, policy_kl, probabilities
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
_BLOCK = 1024  # rounds whose random numbers are made at once
_CHECKPOINTS = 40


def certify_regret(bandit: Bandit, *, delta: float = 0.05, policy: Any = None) -> Certificate:
    """Bound the reward per round that a policy loses against the best one.

    One δ covers every round and every policy, so look as often as you like.

    Args:
        bandit: The learner, after at least one round.
        delta: The probability that any of its certificates ever fails.
        policy: States × actions probabilities. By default, `bandit.policy`.
    """
    ledger = Ledger.of(delta)
    if not _bandit.checked_concrete(bandit).rounds:
        raise ValueError("the bandit has not been updated yet: a certificate needs one round")
    shape = bandit._sums.shape[:2]
    policy = checked_policy(bandit.policy if policy is None else policy, shape)
    options, evidence, weight = _measure_regret(bandit, policy, ledger.delta())
    claim = _claim(bandit.rounds, options)
    if bandit._squares is None:
        return claim.certify(evidence, ledger)
    # The same bound must not show that some policy's mean reward is outside [0, 1].
    sums, squares = abs(tally_as_float64(bandit._sums)), tally_as_float64(bandit._squares)
    for stake, share, price in zip(*_stakes(options["largest"]), strict=True):
        excess = (sums - price * SQUARE_UNIT * squares).max(axis=1).sum() - 0.501 * claim.n
        if stake * excess > shape[0] * np.log(2 * shape[1]) - np.log(FALSE_ALARM * share):
            raise ValueError(
                "some actions were played far more often than their propensities allow: give "
                "update the propensity that act returned with each action"
            )
    return claim.certify(evidence, ledger.weighted("stake", float(weight)))


def _claim(n: Any, options: dict[str, Any]) -> Claim:
    """Build the `Claim` of a regret bound: with a fixed λ if "lam" is given, else Bernstein's."""
    has_stake = "lam" in options
    looser = functools.partial(bounds.martingale_bernstein, anytime=True)
    return Claim(
        n=n,
        bound=functools.partial(bounds.martingale_fixed_stake if has_stake else looser, **options),
        predictor=Predictor("policy"),
        quantity=Quantity("regret per round"),
        assumptions=(*_ASSUMPTIONS, *[_WORST_RIVAL] * has_stake),
        rounding=EXACT,  # the allowances for the learner's float32 dwarf float64's error
    )


def _measure_regret(bandit: Bandit, policy: np.ndarray, delta: float) -> tuple[Any, Evidence, Any]:
    """Compute the inputs of a policy's regret bound, from the bandit's reward estimates.

    Returns the bound's keyword options, the estimated regret with its KL and variance term, and the
    chosen λ's share of δ. Both arguments may have batch axes. The policy's rows sum to 1.
    """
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
        options = {"increment": 1 + last / 2, "max_variance": mean / 2}
        return options, Evidence(regret, kl, {"variance": mean / 2}), 1.0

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
    options = {"lam": stake, "largest": last / 2}
    return options, Evidence(regret, kl, {"second_moment": moment}), weight


def _stakes(largest: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return candidate λ for the regret bound, their δ shares and second-moment coefficients.

    Of λ = 2^(−j/2), j = 1, 2, …, with shares 1/(j(j + 1)), these are the first few that are below
    1/`largest`, the limit on one round's loss. They run along a new leading axis.
    """
    first = np.maximum(1, np.floor(2 * np.log2(largest) + 1e-6) + 1)
    places = np.add.outer(np.arange(_STAKES_TRIED), first)
    stakes = 2 ** (-places / 2)
    prices = (-np.log1p(-stakes * largest) - stakes * largest) / (stakes * largest**2)
    return stakes, (1 - 2.0**-50) / (places * (places + 1)), prices


def _largest_weights(
    n: np.ndarray, n_actions: int, exploration: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Upper bounds on the importance weight 1/propensity: in round n, and averaged up to n."""
    growth = np.cbrt(n_actions) / exploration  # the schedule is max(K, growth·∛t)
    knee = np.clip((n_actions / growth) ** 3, 1, n + 1)
    integral = n_actions * (knee - 1) + 0.75 * growth * ((n + 1.0) ** (4 / 3) - knee ** (4 / 3))
    last = np.maximum(n_actions, growth * np.cbrt(n))
    # The floor is computed in float32 and rounded down to whole tickets, but never to none.
    kept = np.maximum(1 / 4, 1 - 1e-4 - 2 * last / TICKETS)
    return last / kept, np.minimum(last, integral / n) / kept


@dataclasses.dataclass(frozen=True, eq=False)
class Simulation:
    """Regret curves from `simulate`, each of shape (*environments, seeds, checkpoints).

    Attributes:
        rounds: The checkpoints.
        regret: The expected reward lost so far, in total, by the actions played.
        policy_regret: The true regret per round of the policy at that time.
        bound: What `certify_regret` says of it.
        information: That policy's mutual information between state and action, in nats.
        bandits: The learners at the end, stacked as (*environments, seeds).
    """

    rounds: np.ndarray
    regret: np.ndarray
    policy_regret: np.ndarray
    bound: np.ndarray
    information: np.ndarray
    bandits: Bandit


def simulate(
    means: Any,
    rounds: Any,
    *,
    key: Array,
    seeds: int = 1,
    bandit: Bandit | None = None,
    frequencies: Any = None,
    delta: float = 0.05,
    progress: bool = True,
) -> Simulation:
    """Simulate the bandit on Bernoulli rewards. Memory grows with checkpoints, not with rounds.

    Args:
        means: The mean rewards, of shape (*environments, states, actions).
        rounds: How many to play, or the increasing checkpoints at which to record. One number
            gives up to 40 checkpoints, evenly spaced in the logarithm.
        key: The source of all randomness. A seed's draws are the same in every environment, and
            do not depend on the checkpoints or on the number of seeds.
        seeds: The number of runs in each environment.
        bandit: The learner from which every run starts. By default, that of `init`. Its earlier
            rounds count for the certificate, but not in `rounds` or `regret`.
        frequencies: The probability of each state. They are equal by default.
        delta: The probability that a run's certificate ever fails.
        progress: Whether a run of more than two seconds shows a bar on standard error.
    """
    key = one_key(key)
    require("means", means, UNIT)
    means, checkpoints = np.asarray(means, np.float64), _checkpoints(rounds)
    if means.ndim < 2 or not means.size:
        raise ValueError(f"means must have shape (..., states, actions), got {means.shape}")
    stack, table = (*means.shape[:-2], count("seeds", seeds)), means.shape[-2:]
    start = _bandit.init(*table) if bandit is None else _bandit.checked_concrete(bandit)
    if start._sums.shape[:2] != table:
        raise ValueError(f"means has {table} states and actions, which does not fit {start}")
    share = Ledger.of(delta).delta()
    frequencies = np.full(table[0], 1 / table[0]) if frequencies is None else frequencies
    if (shape := np.shape(frequencies)) != table[:1]:
        raise ValueError(f"frequencies needs {table[0]} entries, got shape {shape}")
    frequencies = probabilities("frequencies", frequencies)
    ends = np.minimum(2**32 - 1, np.cumsum(frequencies)[:-1] * 2**32).astype(np.uint32)
    if start.rounds:  # a learner that resumes must not meet its old draws again
        key = jax.random.fold_in(key, int(start.rounds) % 2**31)

    means = means.reshape(-1, *table)
    gaps = means.max(axis=-1, keepdims=True) - means
    outcomes = jax.device_put(np.stack([means, gaps], axis=-1).astype(np.float32))
    runs = len(means), stack[-1]
    bandits = jax.tree.map(lambda x: jax.device_put(np.broadcast_to(x, (*runs, *x.shape))), start)
    lost, records, played = np.zeros(runs), [], 0
    with progress_bar(checkpoints[-1], shown=progress, unit="round", unit_scale=True) as bar:
        for checkpoint in checkpoints:
            while played < checkpoint:
                block, first = divmod(played, _BLOCK)
                length = min(_BLOCK - first, checkpoint - played)
                bandits, more = _play(key, bandits, outcomes, ends, block, first, first + length)
                lost, played = lost + np.asarray(more), played + length
                bar.update(length)
            records.append((lost, *_measure_policies(bandits, frequencies[:, None] * gaps, share)))
    curves = np.moveaxis(np.array(records), 0, -1).reshape(4, *stack, len(checkpoints))
    regret, policy_regret, bound, information = curves
    last = jax.device_put(jax.tree.map(lambda x: np.array(x).reshape(stack + x.shape[2:]), bandits))
    return Simulation(np.array(checkpoints), regret, policy_regret, bound, information, last)


def _checkpoints(rounds: Any) -> list[int]:
    if np.ndim(rounds) == 0:
        last = count("rounds", rounds)
        return sorted({round(x) for x in np.geomspace(min(last, 100), last, _CHECKPOINTS)})
    checkpoints = [count("rounds", checkpoint) for checkpoint in rounds]
    if not checkpoints or checkpoints != sorted(set(checkpoints)):
        raise ValueError(f"rounds must be one number or an increasing list, got {rounds!r:.60}")
    return checkpoints


def _measure_policies(bandits: Bandit, gaps: np.ndarray, delta: float) -> tuple[np.ndarray, ...]:
    """The policies' true regret, the bound on it, and their mutual information."""
    policy = np.asarray(bandits.policy, np.float64)
    options, evidence, weight = _measure_regret(bandits, policy, delta)
    with float64():
        found = _bound_and_information(bandits.rounds, options, evidence, delta * weight, policy)
    return (policy * gaps[:, None]).sum(axis=(-2, -1)), *map(np.asarray, found)


@jax.jit
def _bound_and_information(
    n: Array, options: Any, evidence: Evidence, delta: Array, policy: Array
) -> tuple[Array, Array]:
    return _claim(n, options).value(evidence, delta), mutual_information(policy)


@jax.jit
def _play(
    key: Array, bandits: Bandit, outcomes: Array, ends: Array, block: int, first: int, last: int
) -> tuple[Bandit, Array]:
    """Simulate rounds `first` to `last` of one block. Return the bandits, and the regret added.

    A block is a fixed number of rounds whose random bits are drawn together. `outcomes` holds each
    action's mean reward and its gap to the best. `ends` are the states' cumulative probabilities,
    scaled to 32-bit integers.
    """
    runs = bandits._greed.shape

    def random_words(seed: Array) -> Array:
        own = jax.random.fold_in(jax.random.fold_in(key, seed), block)
        return jax.random.bits(own, (_BLOCK, 3), jnp.uint32)

    words = jax.vmap(random_words, out_axes=-1)(jnp.arange(runs[1]))
    states = jnp.searchsorted(ends, words[:, 0], side="right")
    one = jax.tree.map(lambda x: x[0, 0], bandits)  # all runs keep the same schedule
    least, coldness = _bandit.schedule(one, (jnp.arange(_BLOCK) - first).astype(jnp.float32))

    def run(bandit: Bandit, outcomes: Array, states: Array, words: Array) -> tuple[Bandit, Array]:
        def step(t: Array, carry: tuple[Bandit, Array]) -> tuple[Bandit, Array]:
            (bandit, lost), state = carry, states[t]
            tickets = _bandit.deal_tickets(bandit, bandit._sums[state], least[t], coldness[t])
            action = _bandit.draw_action(tickets, words[t, 1])
            mean, gap = outcomes[state, action]
            reward = jnp.float32(jnp.float32(words[t, 2] >> 8) < mean * TICKETS)
            outcome = state, action, reward, tickets[action] / TICKETS
            return _bandit.add_reward(bandit, tickets, *outcome), lost + gap

        bandit, lost = jax.lax.fori_loop(first, last, step, (bandit, jnp.float32(0)))
        return _bandit.advance_clock(bandit, last - first), lost

    if runs == (1, 1):  # vmap's indexing would slow a lone run down
        alone = run(one, outcomes[0], states[..., 0], words[..., 0])
        return jax.tree.map(lambda x: x[None, None], alone)
    seeded = jax.vmap(run, (0, None, -1, -1))
    return jax.vmap(seeded, (0, 0, None, None))(bandits, outcomes, states, words)
