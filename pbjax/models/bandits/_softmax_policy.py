"""Softmax policies on features, learned from a log through a Gaussian posterior."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax._numerics.arrays import key_for, one_key
from pbjax._numerics.checks import (
    FINITE,
    POSITIVE,
    array_without_mask,
    count,
    require,
    scalar,
)
from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import capacity
from pbjax._rows import Counted, Rows, column_names
from pbjax._rows.splitting import row_hashes
from pbjax.certificates import Ledger
from pbjax.certificates._claim import PRODUCTS, Evidence
from pbjax.certificates._ledger import MC_FRACTION
from pbjax.models._counts import require_uncopied, without_groups
from pbjax.models.bandits._estimators import Estimator
from pbjax.models.bandits._log import Log, PolicyEstimate
from pbjax.models.bandits._policies import CertifiedPolicy, SoftmaxPolicy, directions
from pbjax.optimize import minimize
from pbjax.posteriors import Gaussian

_ASSUMPTIONS = (
    "The actions, the features with their scaling, and prior_scale were fixed without the log.",
    "The policy draws its weights afresh in every round.",
)
_TESTING_DRAWS = 16  # for each round, in the test of the propensities


def learn_softmax_policy(
    features: Any,
    actions: Any,
    rewards: Any,
    propensities: Any,
    *,
    n_actions: int,
    key: Array,
    estimator: str | None = None,
    floor: float | None = None,
    clip: Any = None,
    delta: float = 0.05,
    mc_fraction: float = MC_FRACTION,
    passes: int = 200,
    prior_scale: float = 10.0,
    reward_range: tuple[float, float] = (0.0, 1.0),
    compare: bool = False,
    groups: str | None = None,
    choices: Mapping[str, int] | None = None,
) -> CertifiedPolicy:
    """`learn_policy` for states that are rows of features. The policy is a `SoftmaxPolicy`.

    Args:
        features: One row for each round, of numbers around 1 in size. Scale them by constants that
            were known beforehand, and not by this log's own statistics.
        actions: As in `learn_policy`, like the others that are not listed here.
        key: The source of the draws that estimate the value. Do not shop among keys.
        delta: The total probability of failure.
        mc_fraction: The part of `delta` that pays for those draws.
        passes: The number of draws for each round.
        prior_scale: Each weight's standard deviation, in the prior at 0 and in the posterior.
        groups: Only "independent", which vouches that equal rounds are chance. Otherwise a log that
            seems to hold copies gets the looser of the bounds on all rounds and on distinct ones.
    """
    ledger = Ledger.of(delta, choices=choices).sampling(mc_fraction)
    passes, scale = count("passes", passes), scalar("prior_scale", prior_scale, POSITIVE)
    n_actions, key = count("n_actions", n_actions), one_key(key)
    options = {"floor": floor, "clip": clip, "reward_range": reward_range, "compare": compare}
    log = Log.of(actions, rewards, propensities, n_actions, ledger, estimator=estimator, **options)
    columns, features = column_names(features), array_without_mask("features", features)
    if features.ndim != 2 or len(features) != log.n:
        raise ValueError(f"features needs a row for each of {log.n} rounds, got {features.shape}")
    require("features", features, FINITE)
    rows = Rows.labelled(features, log.actions, groups=without_groups(groups, "round"))
    is_original = _originals(rows, features, log)
    originals = slice(None) if is_original is None else is_original
    own, own_features = log.take(originals), features[originals]
    _require_in_quarters(own, own_features)

    paid = _paid(own)
    start = np.zeros((features.shape[1] + 1, n_actions))
    rewarded = own_features[paid].astype(np.float64), own.actions[paid]

    def train(one: Estimator) -> PolicyEstimate:
        terms = own.terms(one)[paid]
        shift, rough = _train(start, *rewarded, terms, one, scale, float(own.n), log.ledger.delta())
        posterior = Gaussian(scale * np.asarray(shift), np.log(scale))
        return PolicyEstimate(SoftmaxPolicy(posterior, columns), one, rough)

    def chances(rounds: np.ndarray, key: Array, draws: int) -> np.ndarray:
        with float64():
            found = policy.probabilities(key, features[rounds].astype(np.float64), draws=draws)
        return np.asarray(found)[np.arange(len(rounds)), log.actions[rounds]]

    with float64():
        policy, best, _ = own.best(map(train, log.estimators))
        kl = float(policy.posterior.kl(Gaussian(0.0, np.log(scale))))
    tested = np.resize(np.arange(log.n)[originals], capacity(own.n, 1))
    estimates = chances(tested, key_for("propensities", key), _TESTING_DRAWS)[: own.n]
    own.bets.require_for_policy(estimates, kl + log.chosen, _TESTING_DRAWS)

    terms, paid = np.zeros(log.n), _paid(log)
    terms[paid] = chances(paid, key, passes) * log.terms(best)[paid]

    def measure(counted: Counted) -> Evidence:
        return Evidence(counted.mean(terms), kl, draws=counted.n * passes)

    assumptions = *_ASSUMPTIONS, *rows.assumptions[1:]
    return log.certify(policy, best, measure, assumptions, PRODUCTS, is_original)


def _originals(rows: Rows, features: np.ndarray, log: Log) -> np.ndarray | None:
    """The rounds that are the first of their kind, or None if no copies are suspected.

    Features that recur by chance draw their actions and rewards afresh, and copies do not.
    """
    rounds = row_hashes([features, log.actions, log.rewards])
    if rows.copies is not None:
        contexts = row_hashes([features])
        if len(np.unique(rounds)) == len(np.unique(contexts)) or log.bets.show_copies(contexts):
            return rows.is_original
    require_uncopied(rounds, "rounds")
    return None


def _require_in_quarters(log: Log, features: np.ndarray) -> None:
    """Test the propensities in all rounds, and in those in each quarter of each feature."""
    tests = 1 + features.shape[1]
    log.bets.require_in_states(np.zeros(log.n, int), "", tests=tests)
    for number, values in enumerate(features.T):
        distinct = np.unique(values)  # so that a rare flag stands apart
        edges = distinct[np.arange(1, 4) * (len(distinct) - 1) // 4]
        where = f" for some values of feature {number}"
        log.bets.require_in_states(np.searchsorted(edges, values), where, tests=tests)


def _paid(log: Log) -> np.ndarray:
    """The rounds with a reward, since the others add nothing to any policy's estimate.

    Some are kept all the same, so that logs of about one size share their compiled code.
    """
    kept = capacity(int(np.count_nonzero(log.rewards)), 1)
    return np.argsort(log.rewards == 0, kind="stable")[:kept]


@jax.jit
def _train(
    start: Array,
    features: Array,
    taken: Array,
    terms: Array,
    estimator: Estimator,
    scale: Array,
    n: Array,
    delta: Array,
) -> tuple[Array, Evidence]:
    """The posterior's mean over its scale, and rough evidence that serves only to choose."""
    # To train, the Gaussian noise is replaced by Gumbel noise of the same variance.
    rows = directions(features) / jnp.sqrt(1 / scale**2 + 6 / jnp.pi**2)
    credit = terms[:, None] * jax.nn.one_hot(taken, start.shape[1]) / n

    def measure(shift: Array) -> Evidence:
        mean = jnp.sum(credit * jax.nn.softmax(rows @ shift))
        return Evidence(mean, Gaussian(shift).kl(Gaussian(0.0)))

    def objective(shift: Array) -> Array:
        return estimator.objective(measure(shift), n, delta)

    shift = minimize(objective, start, steps=200, tol=1e-5).params
    return shift, measure(shift)
