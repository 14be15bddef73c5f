"""The online bandit and its simulator. Shapes are shared, and so are the compiled programs."""

import dataclasses
import itertools
import zipfile
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from pbjax import Certificate
from pbjax.models.bandits import Bandit, _bandit, act, certify_regret, init, simulate, update
from pbjax.models.bandits._bandit import TICKETS, draw_action
from pbjax.models.bandits._policies import policy_kl
from pbjax.models.bandits._regret import _largest_weights

KEY, SEEDS = jax.random.key(0), 10
# The best actions are all one, and then all five.
MEANS = np.where(np.arange(10)[:, None] * [[[0]], [[1]]] % 5 == np.arange(5), 0.8, 0.4)


@pytest.fixture(scope="module")
def runs():
    return simulate(MEANS, [30, 1500, 20_000], seeds=SEEDS, key=KEY)


def one_of(bandits, *index):
    return jax.tree.map(lambda x: np.asarray(x)[index], bandits)


def same(a, b):
    return all(map(np.array_equal, jax.tree.leaves(a), jax.tree.leaves(b)))


def test_the_policy_follows_a_plain_float64_learner():
    rng, bandit = np.random.default_rng(0), init(10, 5, exploration=0.5, greed=2.0, sharing=0.9)
    sums, marginal = np.zeros((10, 5)), np.full(5, 0.2)
    for t in range(1, 151):
        floor, state, reward = min(0.2, 0.5 / np.cbrt(5 * t)), rng.integers(10), rng.random()
        weights = special.softmax(2 * np.sqrt(2 / t) * sums + np.log(0.9 * marginal + 0.02), axis=1)
        policy = (1 - 5 * floor) * weights + floor
        np.testing.assert_allclose(bandit.policy, policy, atol=2e-5)
        action, propensity = act(jax.random.key(t), bandit, state)
        assert float(propensity) == pytest.approx(policy[state, action], abs=2e-5)
        bandit = update(bandit, state, action, reward, propensity)
        sums[state, action] += (reward - 0.5) / float(propensity)
        marginal += (policy[state] - marginal) / 10
    assert bandit.rounds == 150
    assert (np.asarray(bandit.policy, float).sum(axis=1) == 1).all()


@pytest.mark.parametrize("n_actions", [2, 128])
def test_a_lost_ticket_goes_to_the_last_action(n_actions):
    held = np.full(n_actions, TICKETS / n_actions, np.float32)
    held[0] -= 1
    assert draw_action(held, np.uint32(2**32 - 1)) == n_actions - 1


def test_a_plain_bandit_draws_actions_with_the_stated_probabilities():
    bandit = update(init(1, 70, exploration=0.01, greed=1.0), 0, 3, 1.0, 0.1)
    actions, _ = jax.jit(jax.vmap(act, (0, None, None)))(jax.random.split(KEY, 20_000), bandit, 0)
    policy = np.asarray(bandit.policy, float)[0]
    assert policy.argmax() == 3
    assert stats.chisquare(np.bincount(actions), 20_000 * policy).pvalue > 0.01


def test_counts_and_sums_stay_exact_past_float32():
    addends = np.random.default_rng(0).choice([-1, 1], 500) * np.geomspace(1, 2e7, 500)
    addends = np.float32([*addends, 2**24, 1, 1, -0.5])
    total, _ = jax.lax.scan(
        lambda t, x: (_bandit._tally_plus(t, x), None), np.zeros(2, np.uint32), addends
    )
    assert _bandit.tally_as_float64(total) == float(sum(map(Fraction, addends.tolist())))
    late = np.uint32([0, 2**25])  # 2³³
    old = dataclasses.replace(init(10, 5), _rounds=late, _sums=np.tile(late, (10, 5, 1)))
    after = update(old, 0, 0, 1.0, 0.5)
    assert after.rounds == _bandit.tally_as_float64(after._sums)[0, 0] == 2**33 + 1


def test_the_certificate_holds_and_sharing_pays_where_states_agree(runs):
    assert runs.regret.shape == (2, SEEDS, 3)
    assert (runs.policy_regret <= runs.bound).all()
    assert (runs.bound[..., 0] == 1).all() and (runs.bound[..., -1] < 0.3).all()
    for curve in (runs.regret, runs.information, runs.bound):
        assert curve[0, :, -1].mean() < curve[1, :, -1].mean()
    # Uniform play loses 0.32 a round, and exploration alone 1.6 times the floor.
    least = 1.6 * np.minimum(0.2, np.cbrt(5.0 * np.arange(1, 20_001)) ** -1).sum()
    assert least < runs.regret[..., -1].mean() < 1.3 * least


def test_the_certificate_covers_any_policy_and_verifies(runs):
    bandit = one_of(runs.bandits, 1, 4)
    own = certify_regret(bandit)
    assert own.bound == pytest.approx(runs.bound[1, 4, -1], 1e-6)
    assert (own.n, own.predictor) == (20_000, "policy")
    assert Certificate.from_json(own.to_json()).verify()
    worst = np.eye(5)[MEANS[1].argmin(axis=1)]
    assert 0.4 < certify_regret(bandit, policy=worst).bound < 1


def test_the_certificate_is_the_worst_case_over_best_policies_by_enumeration():
    rng, bandit, rounds = np.random.default_rng(0), init(2, 3), []
    means, play = np.array([[0.9, 0.5, 0.1], [0.4, 0.5, 0.6]]), jax.jit(act)
    for key in jax.random.split(KEY, 1500):
        action, propensity = play(key, bandit, state := rng.integers(2))
        reward = rng.beta(3 * means[state, action], 3 - 3 * means[state, action])
        bandit = update(bandit, state, action, reward, propensity)
        rounds.append((state, action, (reward - 0.5) / float(propensity)))
    states, actions, weighted = np.array(rounds).T
    policy = np.array([[0.8, 0.15, 0.05], [0.2, 0.3, 0.5]])
    c = certify_regret(bandit, policy=policy)
    lam, b = c.parameters["lam"], c.parameters["largest"]
    rules = np.array(list(itertools.product(range(3), repeat=2)))
    chances, agrees = (
        policy[[0, 1], rules].prod(axis=1),
        1.0 * (rules[:, states.astype(int)] == actions),
    )
    estimates = (agrees[:, None] - agrees) * weighted  # best policy × drawn policy × round
    terms = estimates + (-np.log1p(-lam * b) - lam * b) / (lam * b**2) * estimates**2
    place = -2 * np.log2(lam)
    cost = (c.kl + np.log(place * (place + 1) / 0.05)) / (lam * 1500)
    expected = (terms.mean(axis=-1) @ chances).max() + cost
    assert abs(estimates).max() <= b and expected < c.bound < expected + 0.001 and c.verify()


def test_the_propensities_that_were_used_beat_their_floor(runs, tmp_path):
    """A learner of the first format has no record of them, and keeps to the floor."""
    bandit = one_of(runs.bandits, 1, 4)
    update(dataclasses.replace(bandit, _squares=None), 0, 0, 1.0, 0.5).save(tmp_path / "old")
    old = certify_regret(Bandit.load(tmp_path / "old"))
    assert old.theorem == "martingale_bernstein" and old.verify()
    assert runs.policy_regret[1, 4, -1] < certify_regret(bandit).bound < 0.6 * old.bound


def test_weights_never_exceed_what_the_certificate_assumes():
    for exploration, n in itertools.product([1e-6, 0.01, 1.0, 30.0], [1, 7, 10**5]):
        floors = np.minimum(0.2, exploration / np.cbrt(5 * np.arange(1, n + 1)))
        weights = 2**24 / np.maximum(1, np.floor(floors * 2**24))
        last, mean = _largest_weights(np.array(n), 5, np.array(exploration))
        assert last >= weights[-1] and mean >= weights.mean()
        assert exploration < 0.01 or mean < 1.2 * weights.mean()


def test_the_divergence_bounds_the_true_one_by_enumeration(x64):
    hypotheses = np.array(list(itertools.product(range(3), repeat=6)))
    shares = (hypotheses[..., None] == np.arange(3)).mean(axis=1)
    clustered = np.exp(-6 * stats.entropy(shares, axis=1))
    prior = (clustered / clustered.sum() + 3.0**-6) / 2
    policies = np.random.default_rng(0).dirichlet([0.2, 0.1, 1], (20, 6))
    true = stats.entropy(policies[:, np.arange(6), hypotheses].prod(axis=2), prior, axis=1)
    found = np.asarray(jax.jit(policy_kl)(policies))
    assert (true <= found).all() and (found < true + 1.5).all()


def test_a_run_does_not_depend_on_the_checkpoints_or_the_other_runs(runs):
    alone = simulate(MEANS[1], [30], key=KEY)
    assert alone.regret[0, 0] == pytest.approx(runs.regret[1, 0, 0])
    again = simulate(MEANS, [700, 1500], seeds=SEEDS, key=KEY)
    np.testing.assert_allclose(again.regret[..., 1], runs.regret[..., 1], 1e-4)


def test_a_resumed_run_meets_new_draws():
    first = one_of(simulate(MEANS, [20], seeds=SEEDS, key=KEY).bandits, 0, 0)
    second = one_of(simulate(MEANS, [20], seeds=SEEDS, bandit=first, key=KEY).bandits, 0, 0)
    assert second.rounds == 40  # all of them uniform, so that the same draws would double the sums
    assert not np.allclose(
        _bandit.tally_as_float64(second._sums), 2 * _bandit.tally_as_float64(first._sums)
    )


def test_states_come_with_their_frequencies():
    run = simulate(MEANS, [400], seeds=SEEDS, frequencies=np.eye(10)[9], key=KEY)
    assert np.flatnonzero(_bandit.tally_as_float64(run.bandits._sums).any(axis=(0, 1, 3))) == [9]


def test_a_saved_bandit_resumes_exactly(runs, tmp_path):
    for bandit in (runs.bandits, one_of(runs.bandits, 0, 0)):
        bandit.save(tmp_path / "b")
        assert same(Bandit.load(tmp_path / "b"), bandit)
    with pytest.raises(ValueError, match="stack of bandits"):
        act(KEY, runs.bandits, 0)


def test_the_frozen_file_opens_and_damage_is_refused(frozen, tmp_path):
    bandit = Bandit.load(frozen / "bandit-v1.zip")
    assert bandit.rounds == 5000
    assert (np.argmax(bandit.policy, axis=1) == np.arange(10) % 5).all()
    dataclasses.replace(bandit, _marginal=np.float32([1, 1])).save(tmp_path / "shape")
    dataclasses.replace(bandit, _exploration=np.float32(0)).save(tmp_path / "setting")
    with zipfile.ZipFile(tmp_path / "other", "w") as archive:
        archive.writestr("bandit.json", "{}")
    for name in ("shape", "setting", "other"):
        with pytest.raises(ValueError, match="not a pbjax bandit"):
            Bandit.load(tmp_path / name)


@pytest.mark.parametrize(
    ("round_", "cause"),
    [
        ((10, 0, 1.0, 0.2), "state must be from 0 to 9"),
        ((0, -1, 1.0, 0.2), "action must be from 0 to 4"),
        ((0, 0, 1.5, 0.2), "reward must be in"),
        ((0, 0, np.nan, 0.2), "reward must be in"),
        ((0, 0, 1.0, 0.1), "every action at least 0.2"),
    ],
)
def test_a_bad_round_raises_or_poisons_the_bandit(round_, cause):
    with pytest.raises(ValueError, match=cause):
        update(init(10, 5), *round_)
    later = jax.jit(update)(jax.jit(update)(init(10, 5), *round_), 0, 0, 1.0, 0.2)
    assert jnp.isnan(act(KEY, later, 0)[1])
    with pytest.raises(ValueError, match="is NaN"):
        certify_regret(later)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: init(3, 1), "n_actions must be"),
        (lambda: init(3, 2, exploration=0), "exploration must be"),
        (lambda: certify_regret(init(10, 5)), "not been updated"),
        (lambda: simulate(MEANS + 1, 10, key=KEY), "means must be"),
        (lambda: simulate(MEANS, [5, 5], key=KEY), "increasing"),
        (lambda: simulate(MEANS[:, :3], 10, bandit=init(10, 5), key=KEY), "does not fit"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.parametrize("kind", [np.uint8, np.int8])
def test_a_narrow_index_does_not_wrap(kind):
    bandit = init(256, 2)
    action, propensity = act(KEY, bandit, kind(3))
    after = update(bandit, kind(3), kind(action), 1, propensity)
    assert propensity == pytest.approx(0.5) and np.isfinite(after.policy).all()


def test_a_constant_in_place_of_the_propensities_is_refused():
    def play(bandit, key):
        action, _ = act(key, bandit, 0)
        return update(bandit, 0, action, 0.2 + 0.7 * (action == 0), 0.2), None

    keys = jax.random.split(jax.random.key(0), 1000)
    with pytest.raises(ValueError, match="far more often than their propensities allow"):
        certify_regret(jax.lax.scan(play, init(n_states=1, n_actions=5), keys)[0])
