"""Contextual bandits: the simulator's speed and memory, and the coverage of its certificate."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

from benchmarks.measure import at_least, at_most, once, peak_gb, warm
from pbjax.models import bandits

STATES, ACTIONS, DISTINCT = 100, 20, (1, 3, 7, 20)
EXPLORATION, GREED = (bandits.init.__kwdefaults__[name] for name in ("exploration", "greed"))


def environment(distinct: int) -> np.ndarray:
    """The mean rewards of Seldin et al.'s experiment, with this many different best actions."""
    means, states = np.full((STATES, ACTIONS), 0.5), np.arange(STATES)
    means[states, states * distinct // STATES] = 0.6
    return means


def numpy_run(means: np.ndarray, rounds: int) -> float:
    """The regret of the default learner, in a plain loop with its random numbers drawn at once."""
    rng, (n, k) = np.random.default_rng(0), means.shape
    sums, marginal, lost = np.zeros((n, k)), np.full(k, 1 / k), 0.0
    gaps, draws = means.max(axis=1, keepdims=True) - means, rng.random((rounds, 2)).tolist()
    for t, state in enumerate(rng.integers(n, size=rounds).tolist(), 1):
        floor, row = min(1 / k, EXPLORATION * (k * t) ** (-1 / 3)), sums[state]
        weights = marginal * np.exp(GREED * (n / (k * t)) ** 0.5 * (row - row.max()))
        policy = weights * ((1 - k * floor) / weights.sum()) + floor
        choice, luck = draws[t - 1]
        action = min(k - 1, policy.cumsum().searchsorted(choice))
        row[action] += (float(luck < means[state, action]) - 0.5) / policy[action]
        marginal += (policy - marginal) / n
        lost += gaps[state, action]
    return lost


def numpy_runs(means: np.ndarray, rounds: int) -> np.ndarray:
    """The same for a stack of environments, with every step vectorised over them."""
    rng, (runs, n, k) = np.random.default_rng(0), means.shape
    sums, marginal, lost = np.zeros(means.shape), np.full((runs, k), 1 / k), np.zeros(runs)
    gaps, each = means.max(axis=2, keepdims=True) - means, np.arange(runs)
    draws = rng.random((rounds, 2, runs))
    for t, states in enumerate(rng.integers(n, size=(rounds, runs)), 1):
        floor, rows = min(1 / k, EXPLORATION * (k * t) ** (-1 / 3)), sums[each, states]
        weights = marginal * np.exp(GREED * (n / (k * t)) ** 0.5 * (rows - rows.max(1)[:, None]))
        policy = weights * ((1 - k * floor) / weights.sum(1))[:, None] + floor
        choice, luck = draws[t - 1]
        actions = np.minimum(k - 1, (policy.cumsum(1) < choice[:, None]).sum(1))
        cells = each, states, actions
        sums[cells] += ((luck < means[cells]) - 0.5) / policy[each, actions]
        marginal += (policy - marginal) / n
        lost += gaps[cells]
    return lost


def simulator(_: Path | None) -> None:
    """Rounds a second against NumPy, and the peak memory of a short run and a long one."""
    means, key = np.stack([environment(distinct) for distinct in DISTINCT]), jax.random.key(0)

    def rate(label: str, means: np.ndarray, rounds: int, seeds: int) -> float:
        def work() -> np.ndarray:
            return bandits.simulate(means, [rounds], seeds=seeds, progress=False, key=key).regret

        seconds, regret = warm(f"simulate, {label}, {rounds:,} rounds", work, 3)
        print(f"  mean regret {regret.mean():,.0f}")
        return rounds * regret.size / seconds

    one, many = rate("1 run", means[0], 200_000, 1), rate("40 runs", means, 50_000, 10)
    seconds, regret = min(once(lambda: numpy_run(means[0], 200_000)) for _ in range(2))
    loop = 200_000 / seconds
    print(f"NumPy, 1 run, 200,000 rounds: {seconds:.3g} s\n  regret {regret:,.0f}")
    seconds, regret = once(lambda: numpy_runs(np.repeat(means, 10, axis=0), 50_000))
    stacked = 40 * 50_000 / seconds
    print(f"NumPy, 40 runs, 50,000 rounds: {seconds:.3g} s\n  mean regret {regret.mean():,.0f}")
    print(f"rounds a second: {one:,.0f} in 1 run, {many:,.0f} in 40")
    at_least("40 runs, times faster than the NumPy loop", many / loop, 10)
    at_least("1 run, times faster than the NumPy loop", one / loop, 10)
    print(f"40 runs, times faster than NumPy vectorised over them: {many / stacked:.3g}")
    subprocess.run([sys.executable, "-m", __name__], cwd=Path(__file__).parents[1], check=True)


def coverage(_: Path | None) -> None:
    """How often the regret certificate holds throughout a run, in 500 random environments."""
    means, delta = np.random.default_rng(0).random((500, 10, 5)), 0.05
    run = bandits.simulate(
        means, 20_000, seeds=2, delta=delta, progress=False, key=jax.random.key(0)
    )
    at_least("share of runs", (run.policy_regret <= run.bound).all(axis=-1).mean(), 1 - delta)
    print(f"largest true regret over its bound: {(run.policy_regret / run.bound).max():.3f}")


if __name__ == "__main__":
    peaks = []
    for rounds in (10**4, 10**6):
        bandits.simulate(environment(3), [rounds], seeds=10, progress=False, key=jax.random.key(0))
        peaks.append(peak_gb())
    print(f"peak memory of ten runs: {peaks[0]:.3f} GB after 10⁴ rounds, {peaks[1]:.3f} after 10⁶")
    at_most("growth of memory", peaks[1] / peaks[0], 1.05)
