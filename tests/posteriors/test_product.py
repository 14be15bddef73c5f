"""Independent parts of different families, as one posterior."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pbjax as pb
from pbjax.posteriors import Categorical, Gaussian, Mixture, Product

KEY = jax.random.key(0)
PRIOR = Product({"slope": Gaussian(0.0), "column": Categorical.uniform(4)})


class Point(NamedTuple):
    place: jax.Array

    def sample(self, key):
        return self.place

    def kl(self, prior):
        return self.place**2


def test_its_discrete_and_its_real_parts_both_train():
    X = np.random.default_rng(0).normal(size=(2000, 4))

    def loss(h, row):
        return jnp.tanh(h["slope"] * row[0][h["column"]] - row[1]) ** 2

    problem = pb.Problem(loss, (X, 1.5 * X[:, 2]), PRIOR)
    found = problem.train(PRIOR, key=KEY, steps=500).params
    assert found["column"].weights[2] > 0.9 and found["slope"].mean == pytest.approx(1.5, abs=0.05)
    certificate = problem.certify(found, key=KEY, draws=10_000)
    assert certificate.bound < 0.1 and "trusts" not in repr(certificate)


def test_parts_are_drawn_independently_and_alike_under_jit():
    twins = Product({"b": Gaussian(0.0), "a": Gaussian(0.0)})
    draws = jax.vmap(twins.sample)(jax.random.split(KEY, 4000))
    assert abs(np.corrcoef(draws["a"], draws["b"])[0, 1]) < 0.06
    assert jax.jit(Product.sample)(twins, KEY)["a"] == pytest.approx(float(twins.sample(KEY)["a"]))


def test_a_mixture_of_the_whole_is_paid_for_once():
    near, far = Gaussian(0.0), Gaussian(100.0)
    posterior, either = Product({"a": near, "b": near}), Mixture([near, far])
    whole = Mixture([posterior, Product({"a": far, "b": far})])
    assert float(posterior.kl(whole)) == pytest.approx(np.log(2), 1e-5)
    assert float(posterior.kl(Product({"a": either, "b": either}))) == pytest.approx(
        np.log(4), 1e-5
    )


def test_the_guards_of_a_certificate_reach_its_parts():
    def certify(part, prior):
        problem = pb.Problem(lambda h, row: row, np.zeros(9), Product({"a": prior}))
        return problem.certify(Product({"a": part}), key=KEY, draws=1)

    assert "the user's Point" in " ".join(certify(Point(jnp.ones(())), None).assumptions)
    with pytest.raises(ValueError, match="no KL pays for it"):
        certify(Gaussian({"w": 0.0, "table": np.arange(9)}), Gaussian(0.0))
    with pytest.raises(TypeError, match="has no sample"):
        certify(np.zeros(3), None)
    with pytest.raises(ValueError, match="the prior has the parts"):
        PRIOR.kl(Product({"slope": Gaussian(0.0)}))
