"""The bandit against simulated rewards, compiled, and vectorised over environments and seeds."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax._numerics.arrays import one_key
from pbjax._numerics.checks import UNIT, count, require
from pbjax._numerics.looping import blocked_fori
from pbjax._numerics.precision import float64
from pbjax._progress import progress_bar
from pbjax.certificates import Ledger
from pbjax.divergences._clustering import mutual_information
from pbjax.models.bandits._bandit import (
    TICKETS,
    Bandit,
    add_reward,
    advance_clock,
    checked_concrete,
    deal_tickets,
    draw_action,
    init,
    schedule,
)
from pbjax.models.bandits._regret import Regret, measure_regret
from pbjax.models.bandits._table_policy import probabilities

_BLOCK = 1024  # rounds whose random numbers are made at once
_CHECKPOINTS = 40


@dataclasses.dataclass(frozen=True, eq=False)
class Simulation:
    """The course of many runs. Each curve has the shape (*environments, seeds, checkpoints).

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
    """Play against rewards of 0 or 1. Memory grows with the checkpoints, and not with the rounds.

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
    start = init(*table) if bandit is None else checked_concrete(bandit)
    if start._sums.shape[:2] != table:
        raise ValueError(f"means has {table} states and actions, which does not fit {start}")
    share = Ledger.of(delta).delta()
    ends, frequencies = _state_thresholds(frequencies, table[0])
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
    last = jax.tree.map(
        lambda x: jax.device_put(np.asarray(x).reshape(stack + x.shape[2:])), bandits
    )
    return Simulation(np.array(checkpoints), regret, policy_regret, bound, information, last)


def _checkpoints(rounds: Any) -> list[int]:
    if np.ndim(rounds) == 0:
        last = count("rounds", rounds)
        return sorted({round(x) for x in np.geomspace(min(last, 100), last, _CHECKPOINTS)})
    checkpoints = [count("rounds", checkpoint) for checkpoint in rounds]
    if not checkpoints or checkpoints != sorted(set(checkpoints)):
        raise ValueError(f"rounds must be one number or an increasing list, got {rounds!r:.60}")
    return checkpoints


def _state_thresholds(frequencies: Any, n_states: int) -> tuple[Array, np.ndarray]:
    """Where each state's share of the 32-bit words ends, and the frequencies that result."""
    if frequencies is None:
        frequencies = np.full(n_states, 1 / n_states)
    if np.shape(frequencies) != (n_states,):
        raise ValueError(f"frequencies needs {n_states} entries, got shape {np.shape(frequencies)}")
    ends = np.minimum(2**32 - 1, np.cumsum(probabilities("frequencies", frequencies))[:-1] * 2**32)
    ends = ends.astype(np.uint32)
    return jnp.asarray(ends), np.diff(ends.astype(float), prepend=0, append=2**32) / 2**32


def _measure_policies(bandits: Bandit, gaps: np.ndarray, delta: float) -> tuple[np.ndarray, ...]:
    """The policies' true regret, the bound on it, and their mutual information."""
    policy = np.asarray(bandits.policy, np.float64)
    regret = measure_regret(bandits, policy, delta)
    with float64():
        bound, information = map(np.asarray, _bound_and_information(regret, policy, delta))
    return (policy * gaps[:, None]).sum(axis=(-2, -1)), bound, information


@jax.jit
def _bound_and_information(regret: Regret, policy: Array, delta: Array) -> tuple[Array, Array]:
    return regret.claim.value(regret.evidence, delta * regret.weight), mutual_information(policy)


@jax.jit
def _play(
    key: Array, bandits: Bandit, outcomes: Array, ends: Array, block: int, first: int, last: int
) -> tuple[Bandit, Array]:
    """Play one block's rounds from `first` up to `last`. Return the bandits, and their regret.

    `outcomes` holds each action's mean reward and its gap to the best. `ends` are the thresholds at
    which a random word picks the next state.
    """
    runs = bandits._greed.shape

    def random_words(seed: Array) -> Array:
        own = jax.random.fold_in(jax.random.fold_in(key, seed), block)
        return jax.random.bits(own, (_BLOCK, 3), jnp.uint32)

    words = jax.vmap(random_words, out_axes=-1)(jnp.arange(runs[1]))
    states = jnp.searchsorted(ends, words[:, 0], side="right")
    one = jax.tree.map(lambda x: x[0, 0], bandits)  # all runs keep the same schedule
    least, rate = schedule(one, (jnp.arange(_BLOCK) - first).astype(jnp.float32))

    def run(bandit: Bandit, outcomes: Array, states: Array, words: Array) -> tuple[Bandit, Array]:
        def step(t: Array, carry: tuple[Bandit, Array]) -> tuple[Bandit, Array]:
            (bandit, lost), state = carry, states[t]
            tickets = deal_tickets(bandit, bandit._sums[state], least[t], rate[t])
            action = draw_action(tickets, words[t, 1])
            mean, gap = outcomes[state, action]
            reward = jnp.float32(jnp.float32(words[t, 2] >> 8) < mean * TICKETS)
            propensity = tickets[action] / TICKETS
            return add_reward(bandit, tickets, state, action, reward, propensity), lost + gap

        bandit, lost = blocked_fori(first, last, step, (bandit, jnp.float32(0)), block=128)
        return advance_clock(bandit, last - first), lost

    if runs == (1, 1):  # vmap's indexing would slow a lone run down
        alone = run(one, outcomes[0], states[..., 0], words[..., 0])
        return jax.tree.map(lambda x: x[None, None], alone)
    seeded = jax.vmap(run, (0, None, -1, -1))
    return jax.vmap(seeded, (0, 0, None, None))(bandits, outcomes, states, words)
