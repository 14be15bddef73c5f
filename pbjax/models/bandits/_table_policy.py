"""Policies for a finite set of states, learned from a log or judged by one."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax._numerics.checks import UNIT, WHOLE, count, require
from pbjax._numerics.precision import float64
from pbjax._numerics.rounding import pad
from pbjax.certificates import Ledger
from pbjax.certificates._claim import Evidence
from pbjax.divergences._clustering import clustering_kl
from pbjax.divergences._families import categorical_kl
from pbjax.models._counts import require_listed
from pbjax.models.bandits._estimators import Estimator
from pbjax.models.bandits._log import Log, PolicyEstimate, checked_states
from pbjax.models.bandits._policies import CertifiedPolicy
from pbjax.optimize import minimize
from pbjax.posteriors import Categorical

LISTED = "The states and the actions were listed before any round was seen."
_UNLISTED = (
    "The actions were listed before any round was seen. In a state that is not in its table, the "
    "policy gives all actions the same probability."
)
_HELD_OUT = "The log played no part in making or choosing the policy."


def learn_policy(
    states: Any,
    actions: Any,
    rewards: Any,
    propensities: Any,
    *,
    n_states: int,
    n_actions: int,
    estimator: str | None = None,
    floor: float | None = None,
    exact_floor: bool = False,
    clip: Any = None,
    delta: float = 0.05,
    reward_range: tuple[float, float] = (0.0, 1.0),
    compare: bool = False,
    anytime: bool = False,
    listed: bool = True,
    choices: Mapping[str, int] | None = None,
) -> CertifiedPolicy:
    """Find the policy with the largest lower bound on its value, from a log of another's rounds.

    Args:
        states: Each round's state, from 0 to `n_states` − 1.
        actions: The action taken, from 0 to `n_actions` − 1.
        rewards: What it paid.
        propensities: The true probability with which it was taken. Estimates are not covered, and
            ones that the logged actions contradict are refused.
        n_states: The number of states.
        n_actions: The number of actions, known beforehand.
        estimator: How a reward divided by a small propensity is tamed: by logarithmic "smoothing",
            or by "clipping". The default is smoothing, unless `floor` or `clip` is given.
        floor: A probability that the logging policy was known to give every action in every round.
            Never read it off the log.
        exact_floor: Whether you vouch that no action was ever masked or retired. The cost is then
            estimated too, which is tighter where rewards are high, and void if the floor is wrong.
        clip: In place of `floor`, the level to which smaller propensities are raised, or a list
            of levels, which is charged. With neither, clipping tries 2^j/`n_actions` from j = −4.
        delta: The probability of failure.
        reward_range: The lowest and highest reward that can occur, known beforehand.
        compare: Whether to spend half of δ on an upper bound for the logging policy.
        anytime: Whether the log may be grown until the bound is large enough.
        listed: Whether the states were known beforehand. Pass False if they were read off the log.
            States then share nothing, and an unknown one must get equal probabilities. True is
            refused if so many states occur just once that others must be missing.
        choices: Anything else that was picked with this log, such as `{"states": 3}`.
    """
    ledger = Ledger.of(delta, choices=choices)
    options = {"floor": floor, "clip": clip, "reward_range": reward_range, "anytime": anytime}
    options |= {"estimator": estimator, "compare": compare}
    shape = count("n_states", n_states), count("n_actions", n_actions)
    log = Log.of(actions, rewards, propensities, shape[1], ledger, **options)
    states = checked_states(states, shape[0], log.n)
    log = log.in_states(states, floor, exact_floor=exact_floor)
    listing = _listing(states, shape[0], listed=listed)
    cells = states * shape[1] + log.actions

    def totals(terms: np.ndarray) -> np.ndarray:
        return np.bincount(cells, terms, shape[0] * shape[1]).reshape(shape)

    estimates: list[PolicyEstimate] = []
    for one in log.all_estimators:
        # What a policy that never takes the logged action gets: 1 for costs, and otherwise 0.
        idle = log.terms(one, 0.0)
        merits = totals(log.terms(one) - idle)
        sums = merits + np.bincount(states, idle, shape[0])[:, None]
        for start in _starts(merits - merits.min(axis=1, keepdims=True) * (one is log.of_costs)):
            with float64():
                policy = _train(start, sums, one, float(log.n), log.ledger.delta(), bool(listed))
            estimates += _estimates(
                np.asarray(policy), states, log, dict.fromkeys([one, log.of_costs or one]), listed
            )
    return _certify_best(estimates, states, log, listing)


def certify_policy(
    policy: Any,
    states: Any,
    actions: Any,
    rewards: Any,
    propensities: Any,
    *,
    held_out: bool = False,
    estimator: str | None = None,
    floor: float | None = None,
    exact_floor: bool = False,
    clip: Any = None,
    delta: float = 0.05,
    reward_range: tuple[float, float] = (0.0, 1.0),
    compare: bool = False,
    anytime: bool = False,
    listed: bool = True,
    choices: Mapping[str, int] | None = None,
) -> CertifiedPolicy:
    """Bound the value of a given table of states × actions probabilities from below.

    By default the policy may have been made from this very log, and pays its KL for that. With
    `held_out=True` you vouch that the log played no part in it, and the bound is tighter. The last
    policy of an adaptive logger is never held out. The other arguments are as in `learn_policy`.
    """
    policy = checked_policy(policy)
    ledger = Ledger.of(delta, choices=choices)
    options = {"floor": floor, "clip": clip, "reward_range": reward_range, "anytime": anytime}
    options |= {"estimator": estimator, "compare": compare}
    log = Log.of(actions, rewards, propensities, policy.shape[1], ledger, **options)
    states = checked_states(states, len(policy), log.n)
    log = log.in_states(states, floor, exact_floor=exact_floor)
    if held_out:
        return _certify_best(_held_out_estimates(policy, states, log), states, log, _HELD_OUT)
    estimates = _estimates(policy, states, log, log.all_estimators, listed)
    return _certify_best(estimates, states, log, _listing(states, len(policy), listed=listed))


def _listing(states: np.ndarray, n_states: int, *, listed: bool) -> str:
    """What the certificate assumes of the list of states. It raises if the log contradicts that."""
    if not listed:
        return _UNLISTED
    require_listed(states, n_states, "states", "list every state, or pass listed=False")
    return LISTED


def _certify_best(
    estimates: Iterable[PolicyEstimate], states: np.ndarray, log: Log, assumption: str
) -> CertifiedPolicy:
    policy, estimator, evidence = log.best(estimates)
    log.bets.require_for_policy(policy[states, log.actions], evidence.kl + log.chosen)
    return log.certify(policy, estimator, lambda _: evidence, [assumption])


def _estimates(
    policy: np.ndarray, states: np.ndarray, log: Log, estimators: Iterable[Estimator], listed: bool
) -> Iterator[PolicyEstimate]:
    """The policy under each estimator, as a posterior over deterministic policies."""
    with float64():
        kl = float(_divergence(listed)(policy))
    chances = policy[states, log.actions]
    for one in estimators:
        mean = np.mean(chances * log.terms(one) + (1 - chances) * log.terms(one, 0.0))
        yield PolicyEstimate(policy, one, Evidence(max(0, mean), kl))


def _held_out_estimates(
    policy: np.ndarray, states: np.ndarray, log: Log
) -> Iterator[PolicyEstimate]:
    """The policy under each estimator, as one fixed hypothesis, which has no KL."""
    for one in (each.for_fixed_policy(float(policy.max())) for each in log.all_estimators):
        mean = np.mean(log.terms(one, policy[states, log.actions]))
        yield PolicyEstimate(policy, one, Evidence(max(0, mean)))


def _starts(sums: np.ndarray) -> list[np.ndarray]:
    """Logits that suit each of the two priors: every state on its own, and all states as one."""
    starts = sums, np.broadcast_to(sums.sum(axis=0), sums.shape)
    shifted = (start - start.max(axis=1, keepdims=True) for start in starts)
    return [np.maximum(-8, start * 4 / np.sqrt(1 + sums.max(axis=1).sum())) for start in shifted]


def _divergence(listed: bool) -> Callable[[Any], Array]:
    return policy_kl if listed else uniform_kl


@functools.partial(jax.jit, static_argnums=5)
def _train(
    start: Array, sums: Array, estimator: Estimator, n: Array, delta: Array, listed: bool
) -> Array:
    def objective(logits: Array) -> Array:
        policy = jax.nn.softmax(logits)
        evidence = Evidence(jnp.sum(policy * sums) / n, _divergence(listed)(policy))
        return estimator.objective(evidence, n, delta)

    return jax.nn.softmax(minimize(objective, start, steps=300, tol=1e-6).params)


@jax.jit
def uniform_kl(policy: Array) -> Array:
    """The KL from equal weights on all deterministic policies, rounded up."""
    n_states, n_actions = policy.shape[-2:]
    logits = jnp.asarray(Categorical.from_weights(policy).logits)
    by_state = categorical_kl(logits, jnp.zeros_like(policy))
    rounding = 8 * n_states * n_actions * float(jnp.finfo(policy.dtype).eps)
    return pad(by_state.sum(axis=-1) + rounding, 64 + n_states)


@jax.jit
def policy_kl(policy: Array) -> Array:
    """A bound on the KL from an even mixture of that prior and the one that favours few actions.

    The second charges the mutual information between state and action. The mixture costs at most
    ln 2 more than the cheaper of the two.
    """
    return pad(math.log(2) - jnp.logaddexp(-clustering_kl(policy), -uniform_kl(policy)), 64)


def probabilities(name: str, given: Any) -> np.ndarray:
    """Distributions along the last axis, in float64 and scaled to sum to 1."""
    require(name, given, UNIT)
    rows = np.asarray(given, np.float64)
    require(f"each row of {name}", rows.sum(axis=-1), WHOLE)
    return rows / rows.sum(axis=-1, keepdims=True)


def checked_policy(policy: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """A table of states × actions."""
    found = np.shape(policy)
    if len(found) != 2 or 0 in found or found != (shape or found):
        wanted = "" if shape is None else f", {shape[0]} × {shape[1]}"
        raise ValueError(f"policy must be a table of states × actions{wanted}, got shape {found}")
    return probabilities("policy", policy)
