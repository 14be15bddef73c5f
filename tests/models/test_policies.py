"""Policies from logs, on simulations whose true values are known."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special

from pbjax import Certificate, load
from pbjax.models.bandits import certify_policy, learn_policy, learn_softmax_policy

MEANS = np.where(np.arange(10)[:, None] % 5 == np.arange(5), 0.8, 0.4)
SIZES, BEST = {"n_states": 10, "n_actions": 5}, (MEANS == 0.8) * 1.0


def logged(seed, n=20_000, means=MEANS):
    rng = np.random.default_rng(seed)
    states, actions = rng.integers(10, size=n), rng.integers(5, size=n)
    return states, actions, rng.random(n) < means[states, actions], np.full(n, 0.2)


def value(policy, means=MEANS):
    return np.sum(policy * means) / 10


def verifies(certificate):
    return Certificate.from_json(certificate.to_json()).verify()


def test_the_certified_value_is_near_the_true_one_and_below_it():
    found = [learn_policy(*logged(seed), **SIZES, floor=0.2) for seed in range(10)]
    assert all(f.certificate.bound < value(f.policy) and verifies(f.certificate) for f in found)
    assert np.mean([f.certificate.bound for f in found]) >= 0.70
    states, actions, rewards, _ = logged(0)
    estimate = np.mean(rewards * found[0].policy[states, actions] / 0.2)
    assert found[0].certificate.empirical_risk == pytest.approx(estimate, 1e-9)
    again = certify_policy(found[0].policy, *logged(0), floor=0.2)
    assert again.certificate.bound == pytest.approx(found[0].certificate.bound, 1e-9)


def test_an_exact_floor_lets_the_costs_be_estimated():
    states, actions, rewards, _ = log = logged(0)
    found = learn_policy(*log, **SIZES, floor=0.2, exact_floor=True)
    c, estimate = found.certificate, 1 - np.mean(~rewards * found.policy[states, actions] / 0.2)
    assert c.empirical_risk == pytest.approx(estimate, 1e-9) and c.ledger.choices == {"estimate": 2}
    assert 0.73 < c.bound < value(found.policy) and verifies(c)
    with pytest.raises(ValueError, match="needs a floor"):
        certify_policy(BEST, *log, exact_floor=True)


@pytest.mark.parametrize(
    "is_masked", [lambda states: states == 3, lambda _: np.arange(20_000) > 16_000]
)
def test_a_masked_action_is_harmless_unless_the_floor_is_called_exact(is_masked):
    """It would seem to cost nothing, and so to be worth 1."""
    states, actions, rewards, propensities = logged(0)
    kept = ~(is_masked(states) & (actions == 4))
    log = [x[kept] for x in (states, actions, rewards, propensities + 0.05 * is_masked(states))]
    found = learn_policy(*log, **SIZES, floor=0.15)
    assert found.certificate.bound < value(found.policy)
    with pytest.raises(ValueError, match=r"action 4 is played.* far less often"):
        learn_policy(*log, **SIZES, floor=0.15, exact_floor=True)


def test_noise_is_not_mistaken_for_value():
    for seed in range(10):
        found = learn_policy(*logged(seed, 300, 0 * MEANS + 0.5), **SIZES, floor=0.2, compare=True)
        assert 0 < found.certificate.bound < 0.5 and not found.beats_logging


def test_states_that_agree_share_their_evidence():
    means = np.tile(MEANS[0], (10, 1))
    shared = learn_policy(*logged(0, 1000, means), **SIZES, floor=0.2)
    apart = certify_policy(shared.policy, *logged(0, 1000, means), floor=0.2, listed=False)
    assert shared.certificate.kl < 0.6 * apart.certificate.kl
    assert apart.certificate.bound < shared.certificate.bound < value(shared.policy, means)


@pytest.mark.parametrize(
    ("estimator", "charged"), [(None, {"smoothing": 8}), ("clipping", {"clip": 7})]
)
def test_an_adaptive_log_with_no_floor_is_covered(estimator, charged):
    """The logger all but drops an action as soon as it has paid, which freezes lucky estimates."""
    rng, runs, n = np.random.default_rng(0), 20, 1000
    each, wins, rounds = np.arange(runs), np.zeros((runs, 10, 5)), []
    for _ in range(n):
        states = rng.integers(10, size=runs)
        chances = special.softmax(-2 * wins[each, states], axis=1)
        actions = (chances.cumsum(axis=1) < rng.random((runs, 1))).sum(axis=1)
        rewards = rng.random(runs) < MEANS[states, actions]
        wins[each, states, actions] += rewards
        rounds.append([states, actions, rewards, chances[each, actions]])
    for log in np.transpose(rounds):
        found = certify_policy(BEST, *log, held_out=True, delta=0.2, estimator=estimator)
        assert 0.2 < found.certificate.bound < 0.8
        assert found.certificate.ledger.choices == charged
    assert np.min(np.array(rounds)[:, 3]) < 0.01


def peaked(seed, n=5000):
    """A logger that all but ignores some actions, which are not the best."""
    rng = np.random.default_rng(seed)
    logger = special.softmax(3 * np.random.default_rng(0).normal(size=(10, 5)) + 2 * BEST, axis=1)
    states = rng.integers(10, size=n)
    actions = rng.multinomial(1, logger[states]).argmax(axis=1)
    return states, actions, rng.random(n) < MEANS[states, actions], logger[states, actions]


@pytest.mark.parametrize("held_out", [False, True])
@pytest.mark.parametrize("anytime", [False, True])
def test_smoothing_is_the_best_of_its_list(held_out, anytime):
    """Only a fixed policy's probability may go inside the logarithm."""
    (states, actions, rewards, propensities), policy = peaked(0), 0.1 + BEST / 2
    log, chances = (states, actions, 3 * rewards - 1, propensities), policy[states, actions]
    given = {"held_out": held_out, "anytime": anytime, "reward_range": (-1, 2)}
    c = certify_policy(policy, *log, **given).certificate
    lams = 2.0 ** np.arange(-14, 2) if anytime else 2.0 ** np.arange(-1, 7) / np.sqrt(5000)
    weighted = lams[:, None] * rewards / propensities
    terms = np.log1p(chances * weighted) if held_out else chances * np.log1p(weighted)
    values = np.expm1(terms.mean(axis=1) - (c.kl + np.log(len(lams) / 0.05)) / 5000) / lams
    assert c.bound == pytest.approx(3 * values.max() - 1, 1e-9) and verifies(c)
    assert (c.kl == 0) == held_out and c.bound < 3 * value(policy) - 1


def test_smoothing_beats_clipping_under_a_peaked_logger():
    smoothed, clipped = (
        learn_policy(*peaked(1), **SIZES, estimator=name) for name in ("smoothing", "clipping")
    )
    assert clipped.certificate.bound + 0.01 < smoothed.certificate.bound < value(smoothed.policy)


def test_the_comparison_gives_each_side_half_of_delta():
    log = logged(0)
    found = certify_policy(BEST, *log, floor=0.2, compare=True)
    logging = found.gain.parts["logging value"]
    assert (found.certificate.delta, logging.delta, found.gain.delta) == (0.025, 0.025, 0.05)
    assert found.beats_logging and 0.48 < logging.bound < 0.5 and verifies(found.gain)
    assert found.gain.bound == pytest.approx(found.certificate.bound - logging.bound)
    itself = certify_policy(0 * BEST + 0.2, *log, floor=0.2, compare=True, held_out=True)
    assert not itself.beats_logging and 0.46 < itself.certificate.bound < 0.48
    with pytest.raises(ValueError, match="compare=True"):
        _ = certify_policy(BEST, *log, floor=0.2).beats_logging


def test_options_move_the_bound_as_they_should():
    states, actions, rewards, propensities = log = logged(0)
    plain, unseen, always = (
        certify_policy(BEST, *log, floor=0.2, **options).certificate
        for options in ({}, {"held_out": True}, {"anytime": True})
    )
    assert always.bound < plain.bound < unseen.bound < 0.8 and verifies(always)
    money = states, actions, 30 * rewards - 10, propensities
    scaled = certify_policy(BEST, *money, floor=0.2, reward_range=(-10, 20)).certificate
    assert scaled.bound == pytest.approx(30 * plain.bound - 10) and verifies(scaled)


@pytest.mark.parametrize("reward", [0, 1])
def test_a_log_of_one_round(reward):
    found = learn_policy([0], [0], [reward], [0.2], **SIZES, floor=0.2)
    assert found.certificate.bound < 0.05 and verifies(found.certificate)
    np.testing.assert_allclose(found.policy.sum(axis=1), 1)


@pytest.mark.parametrize("floor", [0.5, None])
def test_a_softmax_policy_is_certified_as_it_acts(floor):
    rng, key = np.random.default_rng(0), jax.random.key(0)
    features, actions = rng.normal(size=(3000, 2)), rng.integers(2, size=3000)

    def means(actions):
        return np.where((features[:, 0] > 0.5) == np.asarray(actions), 0.9, 0.2)

    log = features, actions, rng.random(3000) < means(actions), np.full(3000, 0.5)
    found = learn_softmax_policy(*log, n_actions=2, key=key, floor=floor, passes=50, compare=True)
    played = means(jax.jit(found.policy.act)(jax.random.key(1), features)).mean()
    assert 0.65 < found.certificate.bound < played - 0.03 and found.beats_logging
    assert found.certificate.empirical_risk == pytest.approx(played, abs=0.04 if floor else 0.1)
    assert found.certificate.kl == pytest.approx(np.sum(found.policy.posterior.mean**2) / 200)
    assert (found.certificate.draws, found.gain.delta) == (150_000, 0.05) and verifies(found.gain)


@pytest.mark.parametrize(
    ("column", "entry", "cause"),
    [
        (0, 10, "states must be whole numbers from 0 to 9, got 10.0 at index 7"),
        (1, 0.5, "actions must be whole numbers .* at index 7"),
        (2, 1.5, "rewards must be in reward_range.* at index 7"),
        (2, np.nan, "rewards is missing .* at index 7"),
        (3, 0, "propensities must be above 0 .* at index 7"),
        (3, 1.2, "propensities must be above 0 .* at index 7"),
        (3, 0.1, "at least floor.* at index 7"),
    ],
)
def test_a_bad_row_is_named(column, entry, cause):
    log = np.array(logged(0, 20))
    log[column, 7] = entry
    with pytest.raises(ValueError, match=cause):
        learn_policy(*log, **SIZES, floor=0.2)


@pytest.mark.parametrize(
    ("policy", "options", "cause"),
    [
        (BEST, {"floor": 0.3}, "5 actions cannot all have that"),
        (BEST, {"floor": 0.2, "clip": 0.2}, "not both"),
        (BEST, {"clip": []}, "clip must be one number or a list"),
        (BEST, {"floor": 0.2, "estimator": "smoothing"}, "smoothing needs no floor"),
        (BEST, {"estimator": "dr"}, "estimator must be one of"),
        (BEST, {"exact_floor": True, "estimator": "smoothing"}, "exact_floor needs a floor"),
        (BEST / 2, {}, "each row of policy must be 1 in total"),
        (BEST[0], {}, "states × actions"),
    ],
)
def test_bad_arguments_are_named(policy, options, cause):
    with pytest.raises(ValueError, match=cause):
        certify_policy(policy, *logged(0, 20), **options)


def test_a_uniform_log_proves_something_of_uniform_play(real_data):
    frame = pd.read_csv(real_data / "obd_random.csv.gz")
    log = frame.position - 1, frame.item_id, frame.click, frame.propensity_score
    found = certify_policy(np.full((3, 80), 1 / 80), *log, floor=1 / 80, held_out=True)
    assert found.certificate.empirical_risk == pytest.approx(frame.click.mean())
    assert 0.002 < found.certificate.bound < frame.click.mean()


def test_impossible_propensities_are_refused():
    *log, propensities = logged(0)
    with pytest.raises(ValueError, match="far more often than the propensities allow"):
        learn_policy(*log, propensities / 2, **SIZES, floor=0.1)
    propensities[7] = 0.3
    with pytest.raises(ValueError, match=r"at most the 0\.2 .* at index 7"):
        learn_policy(*log, propensities, **SIZES, floor=0.2)


def leaning(rng, favourites):
    """Rounds whose logger plays its favourite of two actions 9 times in 10."""
    actions = favourites ^ (rng.random(len(favourites)) < 0.1)
    return actions, rng.random(len(actions)) < 0.5, np.where(actions == favourites, 0.9, 0.1)


def test_propensities_that_are_false_in_one_state_alone_are_refused():
    states, actions, rewards, propensities = logged(0)
    actions[(states == 7) & (actions == 1)] = 2
    with pytest.raises(ValueError, match="action 2 is played in state 7 far more often"):
        certify_policy(BEST, states, actions, rewards, propensities, held_out=True)


def test_false_propensities_show_in_states_that_are_each_too_rare_to_tell():
    rng = np.random.default_rng(0)
    states = rng.integers(1000, size=6000)
    *log, true = np.eye(2)[np.arange(1000) % 2], states, *leaning(rng, states % 2)
    assert 0.2 < certify_policy(*log, true).certificate.bound < 0.5
    with pytest.raises(ValueError, match="this policy prefers are played far more often"):
        certify_policy(*log, np.full(6000, 0.5))


@pytest.mark.parametrize(("columns", "cause"), [(2, "values of feature 0"), (100, "this policy")])
def test_false_propensities_on_features_are_refused(columns, cause):
    """The logger follows the sum of the features, which none of 100 shows by itself."""
    rng, given = np.random.default_rng(0), {"n_actions": 2, "key": jax.random.key(0), "floor": 0.1}
    features = rng.normal(size=(3000, columns))
    actions, rewards, _ = leaning(rng, features.sum(axis=1) > 0)
    with pytest.raises(ValueError, match=cause):
        learn_softmax_policy(features, actions, rewards, np.full(3000, 0.5), passes=1, **given)


def test_states_that_were_read_off_the_log_are_not_listed():
    rng = np.random.default_rng(0)
    users, log = rng.integers(1000, size=1000), leaning(rng, np.zeros(1000, bool))
    seen, states = np.unique(users, return_inverse=True)
    policy = np.tile([1.0, 0.0], (1000, 1))
    with pytest.raises(ValueError, match=r"occur just once.*listed=False"):
        certify_policy(policy[: len(seen)], states, *log)
    assert certify_policy(policy[: len(seen)], states, *log, listed=False).certificate.bound < 0.2
    assert 0.4 < certify_policy(policy, users, *log).certificate.bound < 0.5


def test_a_table_log_that_was_copied_as_a_whole_is_refused():
    with pytest.raises(ValueError, match="most rounds come in 3 copies"):
        certify_policy(BEST, *(np.tile(column, 3) for column in logged(0, 500)))


@pytest.mark.slow
def test_copied_rounds_count_once_and_recurring_features_do_not():
    rng, given = np.random.default_rng(0), {"n_actions": 2, "key": jax.random.key(0), "floor": 0.5}
    features, actions = rng.normal(size=(300, 2)), rng.integers(2, size=900)
    log = features, actions[:300], rng.random(300) < 0.5, np.full(300, 0.5)
    once = learn_softmax_policy(*log, compare=True, **given)
    copies = np.r_[:300, rng.integers(300, size=600)]
    found = learn_softmax_policy(*(column[copies] for column in log), compare=True, **given)
    assert found.certificate.n == found.gain.parts["logging value"].n == 300
    assert found.gain.bound == pytest.approx(once.gain.bound, abs=0.005) and verifies(found.gain)
    fresh = features[copies], actions, rng.random(900) < 0.5, np.full(900, 0.5)
    assert learn_softmax_policy(*fresh, **given).certificate.n == 900
    with pytest.raises(ValueError, match="groups can only be 'independent'"):
        learn_softmax_policy(*fresh, groups=copies, **given)


def test_a_softmax_policy_matches_features_by_name(tmp_path):
    rng, key = np.random.default_rng(0), jax.random.key(0)
    frame, actions = pd.DataFrame(rng.normal(size=(300, 2)), columns=["a", "b"]), np.arange(300) % 2
    log = frame, actions, (frame.a > 0) == actions, np.full(300, 0.5)
    learn_softmax_policy(*log, n_actions=2, key=key, floor=0.5).save(tmp_path / "policy")
    policy = load(tmp_path / "policy").policy
    assert np.mean(np.asarray(policy.act(key, frame[["b", "a"]])) == (frame.a > 0)) > 0.75
    with pytest.raises(ValueError, match="lacks the column 'a'"):
        policy.act(key, frame[["b"]])
