"""The bandit's regret, and the value of policies that are learned from an adaptive logger."""

from functools import partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from scipy import special, stats

from audits._adversary import jointly, worst
from audits.case import DELTA, Case, Trials, repeated
from pbjax.models import bandits

# Mean rewards, for equally likely states × actions.
_CLOSE = np.array([[0.6, 0.4], [0.45, 0.55]])
_NOISE = np.full((8, 2), 0.5)
_RARE = np.array([[0.08, 0.02, 0.02], [0.02, 0.08, 0.02]])
_COMMON = np.array([[0.97, 0.9], [0.9, 0.97]])
_FLOOR = 0.2


def _value(means: np.ndarray, policy: Any) -> Any:
    return np.sum(means * np.asarray(policy), axis=-1).mean(axis=-1)


def _simulated(rng: np.random.Generator, repetitions: int) -> dict[str, Trials]:
    key = jax.random.key(rng.integers(2**31))
    run = bandits.simulate(_CLOSE, 5000, key=key, seeds=repetitions, delta=DELTA, progress=False)
    regret = _CLOSE.max(axis=1).mean() - _value(_CLOSE, run.bandits.policy)
    np.testing.assert_allclose(run.policy_regret[:, -1], regret, atol=1e-6)
    looks, found = worst(Trials.upper(run.bound, run.policy_regret)), []
    for k, (room, vacuous) in enumerate(zip(*looks[:2], strict=True)):
        last = bandits.certify_regret(jax.tree.map(itemgetter(k), run.bandits), delta=DELTA)
        np.testing.assert_allclose(last.bound, run.bound[k, -1], rtol=1e-6)
        # The mistakes are made at the last look alone, since only that leaves a certificate.
        wrong = np.minimum(room, Trials.of(last, regret[k]).mistaken)
        found.append(Trials(room, vacuous, wrong))
    return {"`simulate`, 40 looks": Trials.stacked(found)}


@jax.jit
def _played(bandit: bandits.Bandit, key: Any, states: Any, rewards: Any) -> bandits.Bandit:
    def step(bandit: bandits.Bandit, given: tuple[Any, Any, Any]) -> tuple[bandits.Bandit, None]:
        key, state, offers = given
        action, propensity = bandits.act(key, bandit, state)
        return bandits.update(bandit, state, action, offers[action], propensity), None

    return jax.lax.scan(step, bandit, (jax.random.split(key, len(states)), states, rewards))[0]


def _regret(rng: np.random.Generator) -> dict[str, Trials]:
    """One δ covers every look, and the worst policy as well as the bandit's own."""
    bandit, looks = bandits.init(*_CLOSE.shape), []
    for _ in range(2):
        states = rng.integers(len(_CLOSE), size=1000)
        rewards = 1.0 * (rng.random((1000, 2)) < _CLOSE[states])
        bandit = _played(bandit, jax.random.key(rng.integers(2**31)), states, rewards)
        for policy in (bandit.policy, np.eye(2)[_CLOSE.argmin(axis=1)]):
            certificate = bandits.certify_regret(bandit, delta=DELTA, policy=policy)
            looks.append(Trials.of(certificate, _CLOSE.max(axis=1).mean() - _value(_CLOSE, policy)))
    return {"`certify_regret`, 2 looks at 2 policies": jointly(*looks)}


def _logged(means: np.ndarray, n: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """States, actions, rewards and propensities, and last the logger's value in each round.

    Every 20 rounds, the logger turns to the actions that have paid best, but for `_FLOOR`.
    """
    paid, tried, batches = np.zeros(means.shape), np.ones(means.shape), []
    for _ in range(n // 20):
        greedy = np.eye(means.shape[1])[np.argmax(paid / tried, axis=1)]
        policy = _FLOOR + (1 - _FLOOR * means.shape[1]) * greedy
        states = rng.integers(len(means), size=20)
        cells = states, rng.multinomial(1, policy[states]).argmax(axis=1)
        rewards = 1.0 * (rng.random(20) < means[cells])
        np.add.at(paid, cells, rewards)
        np.add.at(tried, cells, 1)
        batches.append((*cells, rewards, policy[cells], np.full(20, _value(means, policy))))
    return tuple(map(np.concatenate, zip(*batches, strict=True)))


def fitted(shape: tuple[int, ...], log: Any) -> np.ndarray:
    """The deterministic policy with the largest estimate, which overfits the log the most."""
    states, actions, rewards, propensities = log
    sums = np.zeros(shape)
    np.add.at(sums, (states, actions), rewards / propensities)
    return np.eye(shape[1])[sums.argmax(axis=1)]


def _judged(means: np.ndarray, found: Any, logger: np.ndarray) -> Trials:
    """The value's certificate, and that of any gain, which shares its δ."""
    truth = _value(means, found.policy)
    own = Trials.of(found.certificate, truth)
    if found.gain is None:
        return own
    return jointly(own, Trials.of(found.gain, truth - logger.mean()))._replace(vacuous=own.vacuous)


def _certify(means: np.ndarray, n: int, rng: np.random.Generator) -> dict[str, Trials]:
    *log, logger = _logged(means, n, rng)

    def judged(rounds: int, policy: Any = None, **options: Any) -> Trials:
        seen = [column[:rounds] for column in log]
        policy = fitted(means.shape, seen) if policy is None else policy
        found = bandits.certify_policy(policy, *seen, delta=DELTA, **options)
        return _judged(means, found, logger[:rounds])

    fixed = special.softmax(20 * means, axis=1)
    looks = (judged(n >> k, fixed, held_out=True, anytime=True, floor=_FLOOR) for k in range(4))
    return {
        "`certify_policy`, floor, not listed": judged(n, floor=_FLOOR, listed=False),
        "`certify_policy`, exact floor": judged(n, floor=_FLOOR, exact_floor=True),
        "`certify_policy`, held out, exact floor": judged(
            n, fixed, held_out=True, floor=_FLOOR, exact_floor=True
        ),
        "`certify_policy`, clipped, compared": judged(n, compare=True, estimator="clipping"),
        "`certify_policy`, held out, clipped": judged(
            n, fixed, held_out=True, estimator="clipping"
        ),
        "`certify_policy`, smoothed, compared": judged(n, compare=True),
        "`certify_policy`, held out, smoothed, 4 looks": jointly(
            *(judged(n >> k, fixed, held_out=True, anytime=True) for k in range(4))
        ),
        "`certify_policy`, held out, 4 looks": jointly(*looks),
    }


def _learn(means: np.ndarray, n: int, rng: np.random.Generator) -> dict[str, Trials]:
    *log, logger = _logged(means, n, rng)
    sizes = {"n_states": len(means), "n_actions": means.shape[1]}

    def judged(rounds: int, **options: Any) -> Trials:
        seen = [column[:rounds] for column in log]
        found = bandits.learn_policy(*seen, **sizes, delta=DELTA, **options)
        return _judged(means, found, logger[:rounds])

    looks = (judged(n >> k, floor=_FLOOR, anytime=True, listed=False) for k in range(3))
    return {
        "`learn_policy`, exact floor": judged(n, floor=_FLOOR, exact_floor=True),
        "`learn_policy`, clipped, compared": judged(n, compare=True, estimator="clipping"),
        "`learn_policy`, smoothed": judged(n),
        "`learn_policy`, not listed, 3 looks": jointly(*looks),
    }


def _softmax(name: str, options: dict[str, Any], rng: np.random.Generator) -> dict[str, Trials]:
    """Each state's features are a row of the identity. Rewards are 0.1 or 1."""
    states, actions, rewards, propensities, _ = _logged(_NOISE, 200, rng)
    features, key = np.eye(len(_NOISE)), jax.random.key(rng.integers(2**31))
    means = 0.1 + 0.9 * _NOISE - [0, 0.05]
    log = features[states], actions, 0.1 + 0.9 * rewards - 0.05 * actions, propensities
    found = bandits.learn_softmax_policy(
        *log, n_actions=2, key=key, passes=5, delta=DELTA, **options
    )
    # Two scores differ by a normal number. The trapezoid rule is exact to rounding for this mean.
    mean, scale = np.asarray(found.policy.posterior.mean, np.float64), 10 * np.sqrt(2)
    lead, z = (mean[:-1] + mean[-1]) @ [1, -1] / np.sqrt(2), np.linspace(-9, 9, 1801)
    first = np.trapezoid(special.expit(lead[:, None] + scale * z) * stats.norm.pdf(z), z)
    truth = _value(means, np.c_[first, 1 - first])
    return {f"`learn_softmax_policy`, {name}": Trials.of(found.certificate, truth)}


_LOGS = {
    "Pure noise, 8 states, 200 rounds": (_NOISE, 200),
    "Rare rewards, 1,000 rounds": (_RARE, 1000),
    "Rare costs, 400 rounds": (_COMMON, 400),
}

CASES = [
    Case("2 states with close rewards, 5,000 rounds", _simulated, 300),
    Case("2 states with close rewards, 2,000 rounds", repeated(_regret), 500),
    *(Case(name, repeated(partial(_certify, *log)), 200) for name, log in _LOGS.items()),
    *(Case(name, repeated(partial(_learn, *log)), 200) for name, log in _LOGS.items()),
    *(
        Case("Noisy rewards, 8 features, 200 rounds", repeated(partial(_softmax, *given)), 300)
        for given in {"clipped": {"clip": [_FLOOR, 0.5]}, "smoothed": {}}.items()
    ),
]
