"""Slips that void a certificate draw a warning where the data give them away, and not otherwise."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import linen
from sklearn.datasets import make_classification

from pbjax import certify_holdout
from pbjax.models import neural
from pbjax.models._networks.choice import chosen_weights
from pbjax.models._networks.network import Network
from pbjax.models.bandits import certify_policy

X, Y = make_classification(1200, 12, flip_y=0.3, random_state=0)
OLD, NEW, KEY = slice(600), slice(600, None), jax.random.key(0)


def test_a_model_that_only_resembles_a_tree_is_certified():
    model = SimpleNamespace(predict=lambda _: Y, tree_="my own", n_features_in_=12)
    assert certify_holdout(model, X, Y).empirical_risk == 0


def test_labels_in_another_coding():
    with pytest.warns(UserWarning, match="predicts 0, which is not in y, and never -1"):
        certify_holdout(lambda _: Y, X, 2 * Y - 1)


def test_propensities_that_the_actions_contradict():
    rng, chances = np.random.default_rng(0), np.array([0.6, 0.3, 0.1])
    actions = rng.choice(3, 2000, p=chances)
    log = np.full((1, 3), 1 / 3), np.zeros(2000), actions, rng.random(2000) < 0.3
    with pytest.raises(ValueError, match=r"action 0 is played .* far more often"):
        certify_policy(*log, np.full(2000, 0.25))
    with pytest.raises(ValueError, match="learn_softmax_policy takes features"):
        certify_policy(log[0], np.zeros((2000, 2)), *log[2:], chances[actions])
    assert certify_policy(*log, chances[actions]).certificate.bound < 0.3


def test_a_network_that_starts_out_trained():
    weights = np.random.default_rng(0).normal(size=12)
    task = (lambda w, x: x @ w), weights, X, (X @ weights > 0).astype(int)
    quick = {"key": KEY, "prior": "init", "prior_scale": 0.1, "steps": 1, "draws": 1}
    with pytest.raises(ValueError, match=r"they err on 0\.0%"):
        neural.train_and_certify(*task, **quick)
    network = neural.train_and_certify(*task, held_out=True, **quick)
    assert repr(network) == f"CertifiedNetwork, with this certificate:\n{network.certificate}"


def test_running_statistics_stay_fixed_unless_asked_for(nnx):
    module = linen.BatchNorm(use_running_average=True)
    for params in (module.init(KEY, X[:2]), nnx.BatchNorm(12, rngs=nnx.Rngs(0))):
        network = Network.of(lambda _, x: x, params)
        assert ["scale" in name or "bias" in name for name in chosen_weights(network)] == [
            True,
            True,
        ]
        assert len(chosen_weights(network, lambda path: True)) == 4
    with pytest.raises(TypeError, match=r"pass model\.apply"):
        Network.of(module, {})
