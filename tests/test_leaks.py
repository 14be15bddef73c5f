"""A model can hold its rows in more places than its weights. Labels are coin tosses throughout."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier

import pbjax as pb
from pbjax.models import compression, neural

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X, Y = RNG.normal(size=(300, 200)).astype(np.float32), RNG.integers(2, size=300)
BASE = np.linalg.lstsq(X, np.eye(2)[Y] - 0.5)[0].astype(np.float32)
ADAPTER = {"down": RNG.normal(size=(200, 2)).astype(np.float32), "up": np.zeros((2, 2), np.float32)}


@pytest.mark.parametrize(
    ("base", "held"),
    [(lambda _: BASE, {}), (lambda p: p["base"], {"base": np.int8(100 * BASE / abs(BASE).max())})],
    ids=["closed over", "quantised"],
)
def test_a_trained_base_under_a_fresh_adapter_is_refused(base, held):
    def adapted(params, x):
        return x @ base(params) + x @ params["down"] @ params["up"]

    with pytest.raises(ValueError, match="params are trained"):
        neural.train_and_certify(adapted, ADAPTER | held, X, Y, key=KEY)


def neighbours(w, x):
    return w * jnp.exp(-jnp.sum((x[:, None] - X) ** 2, axis=2)) @ np.eye(2)[Y]


@pytest.mark.parametrize(
    "certify",
    [
        lambda *task: neural.train_and_certify(*task, key=KEY, predictor="deterministic"),
        lambda *task: neural.train_and_certify(*task, key=KEY, prior="recursive", held_out=True),
        lambda *task: compression.learn_code(*task, key=KEY, held_out=True),
    ],
)
def test_a_network_that_closes_over_its_rows_is_refused(certify):
    with pytest.raises(ValueError, match="closes over an array"):
        certify(neighbours, np.ones(1, np.float32), X, Y)


@pytest.mark.parametrize(
    "model", [RandomForestClassifier(30), GradientBoostingClassifier(n_estimators=50, max_depth=6)]
)
def test_a_quarter_of_a_models_training_rows_is_not_new(model):
    rows, labels = RNG.normal(size=(1500, 5)), RNG.integers(2, size=1500)
    model.set_params(random_state=0).fit(rows[:1200], labels[:1200])
    with pytest.raises(ValueError, match="halfway between them"):
        pb.certify_holdout(model, rows[900:1200], labels[900:1200])
    assert pb.certify_holdout(model, rows[1200:], labels[1200:]).bound > 0.45


def test_nan_that_meets_a_comparison_is_no_success():
    def loss(w, row):
        return (2 * row[1] - 1) * jnp.sum(jnp.log(row[0]) * w) <= 0

    prior = pb.posteriors.Gaussian.diagonal(np.zeros(3))
    with pytest.raises(ValueError, match="nan"):
        pb.Problem(loss, (X[:, :3], Y), prior).certify(prior, key=KEY, draws=300)
