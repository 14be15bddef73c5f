import itertools

import exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpmath import mpf

from pbjax import kl_inverse, kl_inverse_lower

INVERSES = [(kl_inverse, 1), (kl_inverse_lower, 0)]


def differences(q, c, end):
    """The gradient and Hessian of the exact root, by central differences in 60 digits."""
    h = mpf(10) ** -16
    f = {
        (i, j): exact.kl_inverse(q + i * h, c + j * h, end)
        for i, j in itertools.product((-1, 0, 1), repeat=2)
    }
    gradient = [(f[1, 0] - f[-1, 0]) / (2 * h), (f[0, 1] - f[0, -1]) / (2 * h)]
    mixed = (f[1, 1] - f[1, -1] - f[-1, 1] + f[-1, -1]) / (4 * h * h)
    qq, cc = ((f[a] - 2 * f[0, 0] + f[b]) / h**2 for a, b in [((1, 0), (-1, 0)), ((0, 1), (0, -1))])
    return np.array(gradient, float), np.array([[qq, mixed], [mixed, cc]], float)


@pytest.mark.slow
@pytest.mark.parametrize(("inverse", "end"), INVERSES)
def test_first_and_second_derivatives_match_mpmath_in_every_mode(inverse, end, x64):
    points = np.array([(0.1, 0.05), (0.5, 1e-8), (1e-4, 1e-3), (0.9, 0.7), (0.3, 3), (0.999, 0.01)])
    gradients, hessians = zip(*(differences(q, c, end) for q, c in points), strict=True)
    for first in (jax.jacfwd, jax.jacrev):
        slope = first(lambda x: inverse(x[0], x[1]))
        np.testing.assert_allclose(jax.jit(jax.vmap(slope))(points), gradients, rtol=1e-9)
        for second in (jax.jacfwd, jax.jacrev):
            curvature = jax.jit(jax.vmap(second(slope)))(points)
            np.testing.assert_allclose(curvature, hessians, rtol=1e-6)


@pytest.mark.parametrize("order", list(itertools.permutations(["jit", "vmap", "grad"])))
def test_transformations_compose_in_any_order(order):
    def grad(f):
        return jax.grad(lambda x: f(x).sum())

    def f(x):
        return 2 * kl_inverse(x[0], x[1])

    for name in order:
        f = {"jit": jax.jit, "vmap": jax.vmap, "grad": grad}[name](f)
    np.testing.assert_allclose(f(jnp.array([[0.1, 0.05]] * 3)), [[2.664504, 2.858860]] * 3, 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("inverse", "end"), INVERSES)
def test_gradients_are_finite_and_rightly_signed_at_every_edge(inverse, end, dtype, x64):
    info = np.finfo(dtype)
    qs = np.array([0, info.tiny, 1e-20, 0.1, 1 - info.epsneg, 1], dtype)
    cs = np.array([0, info.tiny, 1e-20, 0.05, 50, info.max, np.inf], dtype)
    dq, dc = jax.grad(lambda q, c: inverse(q, c).sum(), (0, 1))(*np.meshgrid(qs, cs))
    assert np.isfinite([dq, dc]).all()
    assert (dq >= 0).all() and (dc * (2 * end - 1) >= 0).all()
    alone = jax.grad(inverse, (0, 1))(qs[3], cs[3])
    np.testing.assert_allclose([dq[3, 3], dc[3, 3]], alone, rtol=1e-5)


def test_documented_conventions_at_the_edges(x64):
    slopes = jax.grad(kl_inverse, (0, 1))
    assert slopes(0.0, 0.01)[1] == pytest.approx(np.exp(-0.01), rel=1e-12)
    assert 100 < slopes(0.0, 0.01)[0] < 1000
    assert slopes(0.1, 0.0)[0] == 1
    assert 1e14 < slopes(0.1, 0.0)[1] < 1e17
    assert slopes(0.0, 0.0) == pytest.approx((1, 1))
    assert slopes(1.0, 0.01) == slopes(0.1, np.inf) == (0, 0)
    assert jax.grad(kl_inverse_lower, 1)(1.0, 0.01) == pytest.approx(-np.exp(-0.01), rel=1e-12)


def test_slope_survives_where_the_value_has_rounded_to_one():
    value, slope = jax.value_and_grad(kl_inverse, 1)(0.1, 20.0)
    p = exact.kl_inverse(0.1, 20)
    assert value == 1
    assert slope == pytest.approx(float(p * (1 - p) / (p - 0.1)), rel=1e-4, abs=0)
