"""Mixture priors, with pbjax's families and a user's own, and what a certificate must trust."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pbjax.posteriors import Categorical, Gaussian, Mixture
from pbjax.posteriors._mixture import divergence
from pbjax.posteriors._protocol import assumptions_of_trust


class Stated(NamedTuple):
    """A user's family, whose prior is a number, and whose KL is that number times its field."""

    field: float = 1.0

    def sample(self, key):
        return 0.0

    def kl(self, prior):
        return self.field * prior


def test_a_users_family_need_not_know_of_mixtures(x64):
    assert divergence(Stated(), 3.0) == 3
    assert divergence(Stated(), Mixture([3.0, 4.0])) == pytest.approx(3.37988549, abs=1e-8)
    nested = Mixture([Mixture([3.0, 4.0], [1, 3]), 5.0])
    expected = -np.log(np.exp([-3, -4, -5]) @ [1 / 8, 3 / 8, 1 / 2])
    assert divergence(Stated(), nested) == pytest.approx(expected, rel=1e-14)


def test_the_bound_keeps_its_digits_in_float32():
    assert divergence(Stated(), Mixture([0.0, 0.0, 0.0])) == 0
    assert divergence(Stated(), Mixture([1e-9, 2e-9, 6e-9])) == pytest.approx(3e-9, rel=1e-5, abs=0)
    rare = Mixture([0.0, 1e6, 2e3], [1e-300, 1, 1])
    assert divergence(Stated(), rare) == pytest.approx(np.log(2e300), rel=1e-6)


@pytest.mark.parametrize("bad", [np.nan, -5.0])
def test_a_wrong_kl_cannot_hide_behind_a_small_weight(bad):
    assert np.isnan(divergence(Stated(), Mixture([bad, 3.0], [1e-9, 1])))


def test_an_infinite_kl_or_a_zero_weight_leaves_the_slope_of_the_rest():
    for prior, cost in [
        (Mixture([3.0, np.inf]), np.log(2)),
        (Mixture([3.0, np.nan], [1, 0]), 0),
        (Mixture([Mixture([np.inf, np.inf]), 3.0], [3, 1]), np.log(4)),
    ]:
        value, slope = jax.jit(jax.value_and_grad(divergence))(Stated(2.0), prior)
        assert value == pytest.approx(6 + cost) and slope.field == pytest.approx(3)
    value, slope = jax.jit(jax.value_and_grad(divergence))(Stated(), Mixture([np.inf] * 2))
    assert value == np.inf and slope.field == 0


def test_so_does_a_gaussian_whose_kl_overflows_in_one_lane():
    def kl(mean, log_scale):
        return Gaussian(mean).kl(Mixture([Gaussian(0.0), Gaussian(0.0, log_scale)]))

    run = jax.jit(jax.vmap(jax.value_and_grad(kl, (0, 1)), (None, 0)))
    values, slopes = run(2.0, jnp.array([0.0, -100.0]))
    np.testing.assert_allclose(values, [2, 2 + np.log(2)], rtol=1e-6)
    np.testing.assert_allclose(slopes, [[2, 2], [-2, 0]], rtol=1e-6)


def test_a_long_list_is_traced_once_for_each_run_of_like_components():
    def mixture(size):
        scales = [Gaussian(0.0, log_scale) for log_scale in np.linspace(-1, 1, size).tolist()]
        return Mixture([*scales, Gaussian(np.ones(2)), Gaussian(0)], np.arange(size + 2) + 1)

    def products(size):
        return str(jax.make_jaxpr(lambda q: q.kl(mixture(size)))(posterior)).count(" mul ")

    posterior, prior = Gaussian(np.array([1.0, 2.0])), mixture(3)
    assert 0 < products(30) == products(3)
    kls = np.array([posterior.kl(component) for component in prior.components])
    expected = -np.log(np.exp(-kls) @ prior.weights)
    assert jax.jit(lambda q: q.kl(prior))(posterior) == pytest.approx(expected, rel=1e-5)


def test_a_shared_weight_is_paid_for_once_in_the_gradient_too(nnx):
    layer = nnx.Linear(2, 2, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    posterior, prior = Gaussian(nnx.Sequential(layer, layer)), Mixture([Gaussian(0.0)] * 2)
    assert jax.jit(jax.value_and_grad(Gaussian.kl))(posterior, prior)[0] == pytest.approx(2)


def test_the_weights_cannot_train():
    mixture = Mixture([3.0, 4.0], jnp.array([1.0, 3.0]))
    assert jax.tree.leaves(mixture) == [3, 4]
    assert jax.tree.map(lambda x: x + 1, mixture).weights == (0.25, 0.75)
    with pytest.raises(TypeError, match="cannot be trained"):
        jax.grad(lambda w: divergence(Stated(), Mixture([3.0, 4.0], w)))(jnp.ones(2))


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="must be a list of priors, got Gaussian"):
        Mixture(Gaussian(0.0))
    unlike = Mixture([Gaussian(0.0), Gaussian(np.zeros(2))])
    for message, call in {
        "components is empty": lambda: Mixture([]),
        "weights must be finite and at least 0": lambda: Mixture([1, 2], [2, -1]),
        "weights are all 0": lambda: Mixture([1, 2], [0, 0]),
        "one for each component": lambda: Mixture([1, 2], [1]),
        "one number": lambda: divergence(Stated(np.ones(2)), Mixture([1.0])),
        "of one shape": lambda: unlike.sample(jax.random.key(0)),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_only_pbjaxs_exact_types_go_unmentioned():
    class Mine(Gaussian):
        pass

    own = Gaussian(0.0)
    assert assumptions_of_trust(own, Mixture([own, Mixture([own])])) == ()
    for posterior, prior in [
        (Mine(0.0), own),
        (own, Mine(0.0)),
        (own, Mixture([Mixture([Mine(0.0)])])),
    ]:
        (assumption,) = assumptions_of_trust(posterior, prior)
        assert "that of the user's Mine:" in assumption
    assert "that of the user's Stated:" in assumptions_of_trust(Stated(), Mixture([1.0, None]))[0]
    with pytest.raises(TypeError, match=r"dict has no sample and no kl$"):
        assumptions_of_trust({}, own)
    with pytest.raises(TypeError, match="has no kl: a Mixture can only be a prior"):
        assumptions_of_trust(Mixture([Categorical.uniform(2)]), own)
