"""A run that goes wrong says why."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from pbjax import bounds, minimize

KEY = jax.random.key(0)


def logarithm(p, *_):
    return jnp.log(p["w"])


def norm(p, *_):
    return p["b"] ** 2 + jnp.sqrt(p["w"] ** 2)


def last_line(f):
    return f"test_diagnosis.py, line {inspect.getsourcelines(f)[1] + 1}"


def bound(risk, kl):
    return bounds.seeger_objective(risk, kl, 100, 0.05)


CAUSES = {
    f"objective is nan. The first NaN arose at {last_line(logarithm)}.* log": (logarithm, 0.5),
    f"not its gradient in 'w'.*{last_line(norm)}": (norm, 0.0),
    "kl must be at least 0, got -": (lambda p, *_: bound(0.1, p["w"]) + p["w"], 0.5),
    "risk must be in .* got nan.*arose at test_diag": (lambda p, *_: bound(logarithm(p), 1), -1.0),
    "is inf.*seeger_objective at a risk of 1": (lambda p, *_: bound(p["w"], 1), 1.0),
}


@pytest.mark.parametrize("key", [None, KEY], ids=["exact", "noisy"])
@pytest.mark.parametrize("message", CAUSES)
def test_a_nan_is_traced_to_its_cause(message, key):
    f, start = CAUSES[message]
    with pytest.warns(RuntimeWarning, match=message):
        assert minimize(f, {"w": start, "b": 1.0}, optax.sgd(0.2), key=key).status == "nan"


def test_the_line_search_says_what_it_came_to_rest_against():
    with pytest.warns(RuntimeWarning, match="kl must be at least 0"):
        minimize(lambda w: bound(0.1, w) + w, 5.0)


def test_the_batch_that_failed_is_the_one_repeated():
    data = np.where(np.arange(50) == 17, -1.0, 1.0)
    with pytest.warns(RuntimeWarning, match="encountered in sqrt"):
        minimize(lambda w, rows: w**2 + jnp.sqrt(rows).sum(), 1.0, data=data, batch_size=3)


@pytest.mark.parametrize("key", [None, KEY], ids=["exact", "noisy"])
def test_a_faulty_optimiser_is_named(key):
    with pytest.warns(RuntimeWarning, match="the optimiser's update"):
        minimize(lambda w, *_: w**2, 1.0, optax.scale(np.nan), key=key)


def test_steps_that_rounding_swallows_are_reported():
    with pytest.warns(RuntimeWarning, match="returns its start"):
        minimize(lambda w: (w / 1e8) ** 2, 1e8, optax.adam(1e-3), steps=50)


def test_training_leaves_a_prior_where_the_kl_rounds_below_zero():
    fit = minimize(lambda w: bound(jax.nn.sigmoid(-w), w**2 / 2 - 1e-7), 0.0)
    assert fit.converged and fit.params > 1
