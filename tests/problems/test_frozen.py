"""Frozen weights are held once, stay out of a saved file, and are checked when it is loaded."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pbjax as pb
from pbjax.models.neural import train_and_certify
from pbjax.posteriors import Gaussian

KEY, _rng = jax.random.key(0), np.random.default_rng(0)
BASE = {"table": _rng.normal(size=(20_000, 8)).astype(np.float32), "scale": 2.0}
TOKENS, PRIOR = _rng.integers(20_000, size=400), Gaussian.diagonal(np.zeros(8, np.float32))
ROWS = TOKENS, np.sign(BASE["table"][TOKENS, 0])


def predict(head, token, base):
    return jnp.tanh(base["scale"] * base["table"][token] @ head)


def loss(head, row, base):
    return (predict(head, row[0], base) - row[1]) ** 2 / 4


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    problem = pb.Problem(loss, ROWS, PRIOR, predict=predict, frozen=BASE)
    found = problem.fit(PRIOR, key=KEY, steps=100, draws=2000)
    found.save(path := tmp_path_factory.mktemp("frozen") / "head.pbjax")
    return found, path


def test_the_file_is_small_and_predicts_the_same(saved, tmp_path):
    found, path = saved
    assert found.certificate.bound < 0.4 and path.stat().st_size < BASE["table"].nbytes / 50
    on_device = BASE | {"table": jnp.asarray(BASE["table"])}
    pb.load(path).save(tmp_path / "again.pbjax")  # which needs no weights
    loaded = pb.load(tmp_path / "again.pbjax", predict=predict, frozen=on_device)
    np.testing.assert_array_equal(*(x.predict(TOKENS, key=KEY) for x in (found, loaded)))


def test_other_weights_are_refused(saved):
    """The made-up inputs read only rows 0 and 1 of the table, and so would miss this change."""
    table = BASE["table"].copy()
    table[777, 3] = np.nextafter(table[777, 3], 9)
    for other in (BASE | {"table": table}, BASE | {"scale": 2.000001}, None):
        with pytest.raises(ValueError, match="frozen must be the weights that were certified"):
            pb.load(saved[1], predict=predict, frozen=other)


def test_the_weights_are_held_once_and_cannot_change():
    seen, table = [], jnp.asarray(BASE["table"])

    def spying(posterior, rows, base):
        seen.append(base["table"])
        return jax.nn.sigmoid(base["table"][rows[0]] @ posterior.mean)

    problem = partial(pb.Problem.exact, spying, ROWS, PRIOR)
    expected = problem(frozen={"table": table}).certify(Gaussian(np.ones(8)))
    assert seen and all(x is table for x in seen)
    later = problem(frozen={"table": (mine := np.float64(BASE["table"]))})
    mine[:] = 0
    assert later.certify(Gaussian(np.ones(8))) == expected


def test_refusals():
    with pytest.raises(TypeError, match="loss must take three arguments"):
        pb.Problem(lambda h, row: 0.0, ROWS, PRIOR, frozen=BASE)
    with pytest.raises(TypeError, match="pytree of arrays, got a SimpleNamespace"):  # no digest
        pb.Problem(loss, ROWS, PRIOR, frozen=SimpleNamespace(**BASE))
    rows = _rng.random((400, 8))
    leaking = pb.Problem(lambda h, x, base: base.mean(), rows, PRIOR, frozen=jnp.asarray(rows))
    with pytest.raises(ValueError, match="holds the problem's own rows"):
        leaking.certify(PRIOR, key=KEY)


def test_a_network_leaves_its_frozen_arrays_out(tmp_path):
    params = {"body": _rng.normal(size=(8, 9000)), "head": _rng.normal(size=(4, 2))}
    params, X = jax.tree.map(np.float32, params), _rng.normal(size=(100, 8))

    def apply_fn(params, x):
        return jnp.tanh(x @ params["body"])[:, :4] @ params["head"]

    options = {"only": "head", "prior": "init", "steps": 5, "draws": 1, "key": KEY}
    found = train_and_certify(apply_fn, params, X, 1 * (X[:, 0] > 0), **options)
    found.save(whole := tmp_path / "whole.pbjax")
    found.save(path := tmp_path / "head.pbjax", frozen=params)
    assert path.stat().st_size < whole.stat().st_size / 10
    loaded = pb.load(path, apply_fn=apply_fn, params=params | {"head": 0 * params["head"]})
    np.testing.assert_array_equal(*(x.predict(X, key=KEY) for x in (found, loaded)))
    other = params | {"body": params["body"] * np.where(np.arange(9000) == 99, 2, 1).astype("f4")}
    with pytest.raises(ValueError, match="at 'body' the frozen array"):
        pb.load(path, apply_fn=apply_fn, params=other)
    with pytest.raises(ValueError, match="no array that the network has kept unchanged"):
        found.save(path, frozen=other)
    assert np.array_equal(
        pb.load(whole, apply_fn=apply_fn, params=other).params["body"], params["body"]
    )
