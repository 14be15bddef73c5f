import json

import numpy as np
import pandas as pd
import pytest

from pbjax.models.bandits import learn_policy

ACTIONS = ["a", "b", "=c", "d_e", "3"]
COMMAND = "policy log.csv --actions a,b,=c,d_e,3 --states 10 --floor 0.2"


@pytest.fixture
def log(tmp_path):
    rng = np.random.default_rng(0)
    states, actions = rng.integers(10, size=3000), rng.integers(5, size=3000)
    rewards = 1 * (rng.random(3000) < np.where(states % 5 == actions, 0.9, 0.2))
    frame = pd.DataFrame({"state": states, "action": np.take(ACTIONS, actions), "reward": rewards})
    frame = frame.assign(propensity=0.2, number=actions)
    frame.to_csv(tmp_path / "log.csv", index=False)
    return frame


def test_it_learns_what_python_learns_and_reads_its_own_policy_back(pbjax, log, tmp_path):
    learned = pbjax(f"{COMMAND} --json --save policy.csv")
    columns = log.state, log.number, log.reward, log.propensity
    expected = learn_policy(*columns, n_states=10, n_actions=5, floor=0.2).certificate.bound
    assert json.loads(learned.out)["bound"] == expected
    assert "Not used: 'number'." in learned.text
    saved = pd.read_csv(tmp_path / "policy.csv")
    assert list(saved) == ["state", "a", "b", "'=c", "d_e", "3"]
    saved.iloc[::-1, [0, 5, 4, 3, 2, 1]].to_csv(tmp_path / "policy.csv", index=False)
    given = pbjax(f"{COMMAND} --json --given policy.csv")
    assert json.loads(given.out)["bound"] == pytest.approx(expected, 1e-9)

    compared = pbjax(f"{COMMAND} --json --given policy.csv --compare")
    assert "The policy is proved to beat the logging policy" in compared.text
    (tmp_path / "gain.json").write_text(compared.out)
    assert pbjax("verify gain.json").status == 0

    unlisted = pbjax("policy log.csv --actions a,b,=c,d_e,3 --given policy.csv")
    assert "not in its table" in unlisted.text and "8 (smoothing)" in unlisted.text
    clipped = pbjax("policy log.csv --actions a,b,=c,d_e,3 --given policy.csv --estimator clipping")
    assert "7 (clip)" in clipped.text
    saved[1:].to_csv(tmp_path / "policy.csv", index=False)
    assert "no row for the state '0'" in pbjax(f"{COMMAND} --given policy.csv").text


@pytest.mark.parametrize(
    ("column", "entry", "cause"),
    [
        ("propensity", 0, "is 0 in data row 8, but must be above 0"),
        ("propensity", 0.1, "is 0.1 in data row 8, but must be at least --floor"),
        ("propensity", None, "is missing in data row 8"),
        ("reward", 2, "is 2 in data row 8, outside --range"),
        ("action", "z", "is 'z' in data row 8, which is not among --actions"),
        ("state", 10, "is '10' in data row 8, which is not among --states"),
    ],
)
def test_a_bad_row_is_named(pbjax, log, tmp_path, column, entry, cause):
    log.loc[7, column] = entry
    log[:20].to_csv(tmp_path / "log.csv", index=False)
    result = pbjax(COMMAND)
    assert result.status == 2 and cause in result.text


def test_an_exact_floor_reaches_the_library(pbjax, log):
    columns = log.state, log.number, log.reward, log.propensity
    expected = learn_policy(*columns, n_states=10, n_actions=5, floor=0.2, exact_floor=True)
    assert (
        json.loads(pbjax(f"{COMMAND} --exact-floor --json").out)["bound"]
        == expected.certificate.bound
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("policy log.csv", "name every action that could be taken"),
        (f"{COMMAND} --reward click", "with --reward: there is no column 'click'"),
        (f"{COMMAND} --reward propensity", "need different columns"),
        (f"{COMMAND} --held-out", "--held-out needs --given"),
        (f"{COMMAND} --save log.csv", "would overwrite"),
    ],
)
def test_bad_options_are_named(pbjax, log, line, cause):
    result = pbjax(line)
    assert result.status == 2 and cause in result.text


def test_flags_as_rewards_a_dropped_column_and_a_state_new_to_the_policy(pbjax, log, tmp_path):
    users = ["guest", *range(1, len(log))]
    log.assign(reward=log.reward > 0, user=users).to_csv(tmp_path / "log.csv", index=False)
    (tmp_path / "policy.csv").write_text("state,a,b,'=c,d_e,3\n0,1,0,0,0,0\n")
    run = pbjax(
        "policy log.csv --actions a,b,=c,d_e,3 --floor 0.2 --given policy.csv --drop user --json"
    )
    chances = np.where(log.state == 0, log.number == 0, 0.2)
    assert json.loads(run.out)["empirical_risk"] == pytest.approx(
        np.mean(log.reward * chances / 0.2)
    )
