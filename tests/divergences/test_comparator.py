import exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pbjax import comparator_inverse, kl, kl_inverse, kl_inverse_lower


def square(q, p):
    return 2 * (p - q) ** 2


@pytest.mark.parametrize(("side", "end"), [("upper", 1), ("lower", 0)])
def test_inverting_kl_matches_mpmath_on_the_safe_side(side, end, x64):
    rng = np.random.default_rng(0)
    q, c = rng.uniform(0.05, 0.95, 30), np.exp(rng.uniform(-20, 0, 30))
    p = comparator_inverse(kl, q, c, side=side).tolist()
    for qi, ci, pi in zip(q, c, p, strict=True):
        root = exact.kl_inverse(qi, ci, end)
        assert 0 <= (pi - root) * (2 * end - 1) <= 1e-12 * root


@pytest.mark.slow
@pytest.mark.parametrize(("side", "inverse"), [("upper", kl_inverse), ("lower", kl_inverse_lower)])
def test_derivatives_match_the_special_purpose_inverse(side, inverse, x64):
    x = jnp.array([0.1, 0.05])
    for derivative in (jax.grad, jax.jacfwd, jax.hessian):
        general = jax.jit(derivative(lambda x: comparator_inverse(kl, x[0], x[1], side=side)))(x)
        np.testing.assert_allclose(general, derivative(lambda x: inverse(*x))(x), rtol=1e-9)


def test_gradient_reaches_a_parameter_of_the_comparator(x64):
    def by_inverse(c):
        return comparator_inverse(lambda q, p: -jnp.log1p(p * jnp.expm1(-c)) - c * q, 0.1, 0.01)

    def closed_form(c):
        return jnp.expm1(-c * 0.1 - 0.01) / jnp.expm1(-c)

    cs = jnp.array([0.2, 0.5, 2.0])
    results = (jax.vmap(jax.value_and_grad(f))(cs) for f in (by_inverse, closed_form))
    np.testing.assert_allclose(*results, rtol=1e-9)


def test_edges_in_one_batch():
    q, c = jnp.array([0.1, 0.1, 0.1, 1.0, 0.0]), jnp.array([0.02, 0.0, jnp.inf, 0.1, 0.02])
    p, slopes = jax.vmap(jax.value_and_grad(comparator_inverse, (1, 2)), (None, 0, 0))(square, q, c)
    np.testing.assert_allclose(p, [0.2, 0.1, 1, 1, 0.1], rtol=1e-5)
    np.testing.assert_allclose(slopes, [[1, 1, 0, 0, 1], [2.5, 0, 0, 0, 2.5]], rtol=1e-4)


def test_a_comparator_that_gives_nan_never_gives_a_bound():
    assert np.isnan(comparator_inverse(lambda q, p: jnp.log(q - p), 0.1, 0.05))
