"""Off-policy learning and certification from a bandit log, for tabular and softmax policies."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbjax._numerics import checks
from pbjax._numerics.arrays import floats, key_for, one_key
from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import capacity
from pbjax._numerics.rounding import pad
from pbjax._numerics.special import unit_vector
from pbjax._rows import Counted, Rows, column_names, in_order
from pbjax._rows.splitting import row_hashes
from pbjax.certificates import PRODUCTS, Certificate, Evidence, Ledger, figure
from pbjax.divergences import categorical_kl, clustering_kl
from pbjax.models._counts import require_listed, require_uncopied, without_groups
from pbjax.models.bandits._log import Estimate, Estimator, Log, index_column
from pbjax.posteriors import Categorical, Gaussian
from pbjax.problems import WithCertificate
from pbjax.storage import Stored, Variants, require_match

LISTED = "The states and the actions were listed before any round was seen."
_UNLISTED = (
    "The actions were listed before any round was seen. In a state that is not in its table, the "
    "policy gives all actions the same probability."
)
_HELD_OUT = "The log played no part in making or choosing the policy."
_OF_SOFTMAX = (
    "The actions, the features with their scaling, and prior_scale were fixed without the log.",
    "The policy draws its weights afresh in every round.",
)
_TESTING_DRAWS = 16  # for each round, in the test of the propensities


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SoftmaxPolicy:
    """A linear policy that draws Gaussian weights, then an action from the scores' softmax.

    The features get a constant 1 at their end, and are scaled to length 1. An action's score is
    their product with its weights.

    Attributes:
        posterior: Isotropic, with a mean of shape (features + 1) × actions.
        columns: The names that the features had, by which a new table's are matched, or None.
    """

    posterior: Gaussian
    columns: tuple[str, ...] | None = dataclasses.field(default=None, metadata={"static": True})

    def act(self, key: Array, features: Any) -> Array:
        """Sample an action for each row of features, with freshly drawn weights for each row."""
        scoring, choosing = jax.random.split(key)
        return jax.random.categorical(choosing, self._draw_scores(scoring, self._scores(features)))

    def probabilities(self, key: Array, features: Any, *, draws: int = 1000) -> Array:
        """An unbiased estimate of each action's probability, for each row of features."""
        return self._mean_softmax(key, self._scores(features), checks.count("draws", draws))

    def _scores(self, features: Any) -> Array:
        checks.require("features", features := in_order(features, self.columns), checks.FINITE)
        features, mean = floats(features, self.posterior.mean)
        if features.shape[-1:] != (len(mean) - 1,):
            raise ValueError(f"each row needs {len(mean) - 1} features, got shape {features.shape}")
        return jnp.matmul(_directions(features), mean, precision="highest")

    def _draw_scores(self, key: Array, scores: Array) -> Array:
        # On a row of length 1 the scores are independent, with the weights' standard deviation.
        return Gaussian(scores, self.posterior.log_scale).sample(key)

    @jax.jit
    def _mean_softmax(self, key: Array, scores: Array, draws: int) -> Array:
        def add(draw: Array, total: Array) -> Array:
            return total + jax.nn.softmax(self._draw_scores(jax.random.fold_in(key, draw), scores))

        return lax.fori_loop(0, draws, add, jnp.zeros_like(scores)) / draws

    def _check_loaded(self) -> None:
        mean, log_scale = self.posterior.mean, self.posterior.log_scale
        checks.require("its weights", np.append(mean, log_scale), checks.FINITE)
        require_match(mean.ndim == 2 and mean.size and np.ndim(log_scale) == 0, "weights and scale")


def _directions(features: Array) -> Array:
    """Append a constant 1 to each row of features, and scale the row to length 1."""
    ones = jnp.ones((*features.shape[:-1], 1), features.dtype)
    return unit_vector(jnp.concatenate([features, ones], axis=-1))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CertifiedPolicy(WithCertificate, Stored, format="pbjax policy"):
    """A policy, with a lower bound on its expected reward from logged bandit data.

    Attributes:
        policy: A table of states × actions probabilities, or a `SoftmaxPolicy`.
        certificate: A lower bound on its value: the expected reward per round.
        gain: With `compare=True`, a lower bound on that value less the logging policy's average
            value. Its parts are `certificate` and an upper bound on the latter, with δ/2 each.
    """

    policy: Annotated[Any, Variants(table=np.ndarray, softmax=SoftmaxPolicy)]
    certificate: Certificate
    gain: Certificate | None = None

    @property
    def beats_logging(self) -> bool:
        """Whether the policy is proved to be better than the logging policy was on average."""
        if self.gain is None:
            raise ValueError("pass compare=True: the comparison needs its own share of δ")
        return self.gain.bound > 0

    def _remarks(self) -> Iterator[str]:
        if self.gain is not None:
            yield f"Its gain over the logging policy is at least {figure(self.gain)}."

    def _certificates_by_name(self) -> dict[str, Any]:
        return {"certificate": self.certificate, "gain": self.gain}

    def _check_loaded(self) -> None:
        if isinstance(self.policy, np.ndarray):
            checked_policy(self.policy)
        is_own = self.gain is None or self.certificate in self.gain.parts.values()
        require_match(is_own, "value and gain")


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
    """Learn the tabular policy with the largest lower bound on its value, from a bandit log.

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
    shape = checks.count("n_states", n_states), checks.count("n_actions", n_actions)
    rounds, ledger = (actions, rewards, propensities), Ledger.of(delta, choices=choices)
    flags = {"compare": compare, "exact_floor": exact_floor, "anytime": anytime}
    log = Log(rounds, shape[1], ledger, estimator, floor, clip, reward_range, **flags)
    listed, estimates = bool(listed), []
    states = _checked_states(states, shape[0], log, listed=listed)
    for one in log.estimators:
        merits = log.merits(one)
        sums = np.bincount(states * shape[1] + log.actions, merits, math.prod(shape)).reshape(shape)
        for start in _starts(sums - one.baseline * sums.min(axis=1, keepdims=True)):
            with float64():
                policy = _train_table(start, sums, one, float(log.n), log.ledger.delta(), listed)
            estimates.append(_estimate(np.asarray(policy), states, log, one, listed))
    return _certify_best(estimates, states, log, LISTED if listed else _UNLISTED)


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
    """Bound from below the value of a policy, given as states × actions probabilities.

    By default the policy may have been made from this very log, and pays its KL for that. With
    `held_out=True` you vouch that the log played no part in it, and the bound is tighter. The last
    policy of an adaptive logger is never held out. The other arguments are as in `learn_policy`.
    """
    policy = checked_policy(policy)
    rounds, ledger = (actions, rewards, propensities), Ledger.of(delta, choices=choices)
    flags = {"compare": compare, "exact_floor": exact_floor, "anytime": anytime}
    log = Log(rounds, policy.shape[1], ledger, estimator, floor, clip, reward_range, **flags)
    states = _checked_states(states, len(policy), log, listed=listed and not held_out)
    if not held_out:
        estimates = [_estimate(policy, states, log, one, bool(listed)) for one in log.estimators]
        return _certify_best(estimates, states, log, LISTED if listed else _UNLISTED)
    estimates = []
    for one in log.estimators:  # of one fixed hypothesis, which has no KL
        if one.kind != "smoothing":  # its weights are smaller, but a cap below 1 wastes rewards
            one = Estimator(one.kind, min(1.0, one.level / float(policy.max())))
        mean = one.baseline + np.mean(log.merits(one, policy[states, log.actions]))
        estimates.append(Estimate(policy, one, Evidence(mean)))
    return _certify_best(estimates, states, log, _HELD_OUT)


def _checked_states(given: Any, n_states: int, log: Log, *, listed: bool) -> np.ndarray:
    """Return the states as integers. Raise if the log is copied, or belies what is declared."""
    if np.ndim(given) == 2 and np.shape(given)[1] > 1:
        raise ValueError(
            "states must be one number for each round: learn_softmax_policy takes features"
        )
    states = index_column("states", given, n_states, log.n)
    require_uncopied(row_hashes([states, log.actions, log.rewards]), "rounds")
    log.require_frequencies(states, " in state {}", tests=2)
    log.require_frequencies(0 * states, "", tests=2)
    if listed:
        require_listed(states, n_states, "states", "list every state, or pass listed=False")
    return states


def _estimate(policy: Any, states: np.ndarray, log: Log, one: Estimator, listed: bool) -> Estimate:
    """Estimate a tabular policy's value by one estimator, and measure the policy's KL."""
    with float64():
        kl = float(policy_kl(policy, listed))
    mean = one.baseline + np.mean(policy[states, log.actions] * log.merits(one))
    return Estimate(policy, one, Evidence(mean, kl))


def _certify_best(
    estimates: list[Estimate], states: np.ndarray, log: Log, assumption: str
) -> CertifiedPolicy:
    policy, estimator, evidence = log.best(estimates)
    log.require_agreement(policy[states, log.actions], evidence.kl)
    claim = log.claim(estimator, [assumption])
    return CertifiedPolicy(policy, *log.certify(claim, lambda _: evidence))


def _starts(sums: np.ndarray) -> list[np.ndarray]:
    """Return two initial states × actions logit tables: from per-state and from pooled rewards."""
    starts = sums, np.broadcast_to(sums.sum(axis=0), sums.shape)
    shifted = (start - start.max(axis=1, keepdims=True) for start in starts)
    return [np.maximum(-8, start * 4 / np.sqrt(1 + sums.max(axis=1).sum())) for start in shifted]


@functools.partial(jax.jit, static_argnums=5)
def _train_table(
    start: Array, sums: Array, estimator: Estimator, n: Array, delta: Array, listed: bool
) -> Array:
    """Train a tabular policy on its lower bound, from summed rewards by state and action."""

    def measure(logits: Array) -> Evidence:
        policy = jax.nn.softmax(logits)
        return Evidence(estimator.baseline + jnp.sum(policy * sums) / n, policy_kl(policy, listed))

    return jax.nn.softmax(estimator.trained(measure, start, n, delta, steps=300, tol=1e-6))


@functools.partial(jax.jit, static_argnums=1)
def policy_kl(policy: Array, listed: bool = True) -> Array:
    """An upper bound on a tabular policy's KL from the prior over deterministic policies.

    That prior is uniform. If the states are `listed`, it is mixed evenly with one that charges the
    mutual information between state and action, at a cost of at most ln 2 over the cheaper.
    """
    n_states, n_actions = policy.shape[-2:]
    by_state = categorical_kl(Categorical.from_weights(policy).logits, jnp.zeros_like(policy))
    rounding = 8 * n_states * n_actions * float(jnp.finfo(policy.dtype).eps)
    kl = pad(by_state.sum(axis=-1) + rounding, 64 + n_states)
    return pad(math.log(2) - jnp.logaddexp(-clustering_kl(policy), -kl), 64) if listed else kl


def probabilities(name: str, given: Any) -> np.ndarray:
    """Check distributions along the last axis, and scale them to sum to 1 in float64."""
    checks.require(name, given, checks.UNIT)
    rows = np.asarray(given, np.float64)
    checks.require(f"each row of {name}", rows.sum(axis=-1), checks.WHOLE)
    return rows / rows.sum(axis=-1, keepdims=True)


def checked_policy(policy: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Check a table of states × actions probabilities, and scale its rows to sum to 1."""
    found = np.shape(policy)
    if len(found) != 2 or 0 in found or found != (shape or found):
        wanted = "" if shape is None else f", {shape[0]} × {shape[1]}"
        raise ValueError(f"policy must be a table of states × actions{wanted}, got shape {found}")
    return probabilities("policy", policy)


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
    mc_fraction: float = 0.2,
    passes: int = 200,
    prior_scale: float = 10.0,
    reward_range: tuple[float, float] = (0.0, 1.0),
    compare: bool = False,
    groups: str | None = None,
    choices: Mapping[str, int] | None = None,
) -> CertifiedPolicy:
    """Learn a `SoftmaxPolicy` from a log whose states are rows of features, and certify it.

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
    rounds, key = (actions, rewards, propensities), one_key(key)
    ledger = Ledger.of(delta, choices=choices).sampling(mc_fraction)
    log = Log(rounds, n_actions, ledger, estimator, floor, clip, reward_range, compare=compare)
    passes = checks.count("passes", passes)
    scale = checks.scalar("prior_scale", prior_scale, checks.POSITIVE)
    columns, features = column_names(features), checks.array_without_mask("features", features)
    if features.ndim != 2 or len(features) != log.n:
        raise ValueError(f"features needs a row for each of {log.n} rounds, got {features.shape}")
    checks.require("features", features, checks.FINITE)
    rows = Rows.labelled(features, log.actions, groups=without_groups(groups, "round"))
    is_original = _originals(rows, features, log)
    originals = slice(None) if is_original is None else is_original
    own = log.take(originals)
    _require_in_quarters(own, features[originals])
    paid = _paid(own)
    rewarded = features[originals][paid].astype(np.float64), own.actions[paid]
    start, share = np.zeros((features.shape[1] + 1, log.n_actions)), log.ledger.delta()

    def train(one: Estimator) -> Estimate:
        merits = own.merits(one)[paid]
        shift, rough = _train_softmax(start, *rewarded, merits, one, scale, float(own.n), share)
        posterior = Gaussian(scale * np.asarray(shift), np.log(scale))
        return Estimate(SoftmaxPolicy(posterior, columns), one, rough)

    def chances(rounds: np.ndarray, key: Array, draws: int) -> np.ndarray:
        with float64():
            found = policy.probabilities(key, features[rounds].astype(np.float64), draws=draws)
        return np.asarray(found)[np.arange(len(rounds)), log.actions[rounds]]

    def measure(counted: Counted) -> Evidence:
        return Evidence(counted.mean(terms), kl, draws=counted.n * passes)

    with float64():
        policy, best, _ = own.best(map(train, log.estimators))
        kl = float(policy.posterior.kl(Gaussian(0.0, np.log(scale))))
    tested = np.resize(np.arange(log.n)[originals], capacity(own.n))
    estimates = chances(tested, key_for("propensities", key), _TESTING_DRAWS)
    own.require_agreement(estimates[: own.n], kl, _TESTING_DRAWS)
    terms, paid = np.zeros(log.n), _paid(log)
    terms[paid] = chances(paid, key, passes) * log.merits(best)[paid]
    claim = log.claim(best, [*_OF_SOFTMAX, *rows.assumptions[1:]]).but(rounding=PRODUCTS)
    return CertifiedPolicy(policy, *log.certify(claim, measure, is_original))


def _originals(rows: Rows, features: np.ndarray, log: Log) -> np.ndarray | None:
    """Mark the rounds that are not copies of another, or return None if no copies are suspected.

    Features that recur by chance draw their actions and rewards afresh, and copies do not.
    """
    rounds = row_hashes([features, log.actions, log.rewards])
    if rows.copies is not None:
        contexts = row_hashes([features])
        if len(np.unique(rounds)) == len(np.unique(contexts)) or log.shows_copies(contexts):
            return rows.is_original
    require_uncopied(rounds, "rounds")
    return None


def _require_in_quarters(log: Log, features: np.ndarray) -> None:
    """Raise if actions contradict the propensities, overall or in a quartile of any feature."""
    tests = 1 + features.shape[1]
    log.require_frequencies(np.zeros(log.n, int), "", tests=tests)
    for number, values in enumerate(features.T):
        distinct = np.unique(values)  # so that a rare flag stands apart
        edges = distinct[np.arange(1, 4) * (len(distinct) - 1) // 4]
        where = f" for some values of feature {number}"
        log.require_frequencies(np.searchsorted(edges, values), where, tests=tests)


def _paid(log: Log) -> np.ndarray:
    """Index the rounds with a nonzero reward. The others add nothing to any policy's estimate.

    Zero-reward rounds pad the result, so that logs of similar size share their compiled code.
    """
    kept = capacity(int(np.count_nonzero(log.rewards)))
    return np.argsort(log.rewards == 0, kind="stable")[:kept]


@jax.jit
def _train_softmax(
    start: Array,
    features: Array,
    taken: Array,
    merits: Array,
    estimator: Estimator,
    scale: Array,
    n: Array,
    delta: Array,
) -> tuple[Array, Evidence]:
    """Train a softmax policy. Return its mean weights/`scale`, and its approximate value and KL."""
    # To train, the Gaussian noise is replaced by Gumbel noise of the same variance.
    rows = _directions(features) / jnp.sqrt(1 / scale**2 + 6 / jnp.pi**2)
    credit = merits[:, None] * jax.nn.one_hot(taken, start.shape[1]) / n

    def measure(shift: Array) -> Evidence:
        mean = jnp.sum(credit * jax.nn.softmax(rows @ shift))
        return Evidence(mean, Gaussian(shift).kl(Gaussian(0.0)))

    shift = estimator.trained(measure, start, n, delta, steps=200, tol=1e-5)
    return shift, measure(shift)
