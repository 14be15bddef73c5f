"""Certified values from logs, by logarithmic smoothing and by clipping."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression

from benchmarks import datasets
from benchmarks.measure import at_least, at_most
from pbjax.models import bandits

ESTIMATORS = ("smoothing", "clipping")


def uniform_logs(_: Path | None) -> None:
    """Certified values on ten simulated logs of uniform play."""
    means = np.where(np.arange(10)[:, None] % 5 == np.arange(5), 0.8, 0.4)
    rows, sizes = [], {"n_states": 10, "n_actions": 5}
    for seed in range(10):
        rng = np.random.default_rng(seed)
        states, actions = rng.integers(10, size=20_000), rng.integers(5, size=20_000)
        log = states, actions, rng.random(20_000) < means[states, actions], np.full(20_000, 0.2)
        found = bandits.learn_policy(*log, **sizes, floor=0.2, exact_floor=True)
        others = [bandits.learn_policy(*log, **sizes, estimator=name) for name in ESTIMATORS]
        value = np.sum(found.policy * means) / 10
        rows.append([value, *(policy.certificate.bound for policy in (found, *others))])
    true, certified, smoothed, clipped = np.transpose(rows)
    at_least("certified value", certified.mean(), 0.74)
    at_most("its largest excess over the true value", max(certified - true), 0)
    print(f"true {true.mean():.4f}; smoothing {smoothed.mean():.4f}; clipping {clipped.mean():.4f}")


def peaked_logs(folder: Path | None) -> None:
    """A logger names digits, and is paid 1 if it is right. The colder it is, the less it explores.

    The logger, the features and the states are fitted to 300 images. A log draws 20,000 rounds from
    the others, over which a policy's true value is a plain mean.
    """
    X, digits = datasets.table("optdigits", folder)
    order = np.random.default_rng(0).permutation(len(X))
    pixels, digits = X.to_numpy(float)[order] / 16, np.asarray(digits, int)[order]
    early, pixels, known, digits = pixels[:300], pixels[300:], digits[:300], digits[300:]
    scores = LogisticRegression(C=0.1).fit(early[:60], known[:60])
    scores = scores.decision_function(pixels)
    features = PCA(20, random_state=0).fit(early).transform(pixels)
    states = KMeans(50, random_state=0).fit(early).predict(pixels)
    tallies = np.zeros((50, 10))
    np.add.at(tallies, (states, digits), 1 / len(digits))
    fixed = softmax(4 * tallies / tallies.sum(axis=1, keepdims=True).clip(1e-9), axis=1)

    rows = []
    for coldness in (2, 8, 32):
        logger = softmax(coldness * scores, axis=1)
        for seed in range(3):
            rng, key = np.random.default_rng(seed), jax.random.key(seed)
            seen = rng.integers(len(digits), size=20_000)
            actions = rng.multinomial(1, logger[seen]).argmax(axis=1)
            log = actions, actions == digits[seen], logger[seen, actions]
            for name in ESTIMATORS:
                given: dict[str, Any] = {"estimator": name, "n_actions": 10}
                linear = bandits.learn_softmax_policy(features[seen], *log, key=key, **given)
                table = bandits.learn_policy(states[seen], *log, n_states=50, **given)
                judged = bandits.certify_policy(
                    fixed, states[seen], *log, held_out=True, estimator=name
                )
                chances = linear.policy.probabilities(key, features, draws=100)
                found = {
                    "softmax": (linear, np.mean(chances[np.arange(len(digits)), digits])),
                    "table": (table, np.sum(table.policy * tallies)),
                    "held out": (judged, np.sum(fixed * tallies)),
                }
                logging = logger[np.arange(len(digits)), digits].mean()
                rows += [
                    (coldness, round(logging, 3), kind, name, policy.certificate.bound, float(true))
                    for kind, (policy, true) in found.items()
                ]
    columns = ["coldness", "logger's value", "policy", "estimator", "certified", "true"]
    frame = pd.DataFrame(rows, columns=columns)
    print(frame.pivot_table(["certified", "true"], columns[:3], "estimator").round(3).to_string())
    at_most("largest excess over the true value", max(frame.certified - frame.true), 0)


def real_logs(folder: Path | None) -> None:
    """Certified click rates on the two logs of the Open Bandit Dataset."""
    for name in ("obd_random", "obd_bts") if folder else ():
        frame = pd.read_csv(folder / f"{name}.csv.gz")
        log = frame.position - 1, frame.item_id, frame.click, frame.propensity_score
        print(f"{name}: {len(frame):,} rounds, with a click rate of {frame.click.mean():.4g}")
        for estimator in ESTIMATORS:
            learned = bandits.learn_policy(*log, n_states=3, n_actions=80, estimator=estimator)
            uniform = np.full((3, 80), 1 / 80)
            uniform = bandits.certify_policy(uniform, *log, held_out=True, estimator=estimator)
            low, fixed = learned.certificate.bound, uniform.certificate.bound
            print(f"  {estimator}: learned at least {low:.3g}, uniform at least {fixed:.3g}")


def logs(folder: Path | None) -> None:
    """Certified values on logs of uniform play, of a peaked logger, and of a real shop."""
    for part in (uniform_logs, peaked_logs, real_logs):
        part(folder)
