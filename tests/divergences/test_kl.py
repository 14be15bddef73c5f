import exact
import jax
import numpy as np
import pytest
from jax.test_util import check_grads

from pbjax import kl


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-13), (np.float32, 1e-5)])
def test_relative_accuracy_holds_as_p_nears_q(dtype, tolerance, x64):
    rng = np.random.default_rng(0)
    small = np.exp(rng.uniform(-14, 0, 300))
    q = np.concatenate([rng.uniform(size=300), small, 1 - small])
    gap = np.exp(rng.uniform(-14, 3, 900)) * rng.choice([-1, 1], 900)
    q, p = q.astype(dtype), (1 / (1 + (1 - q) / q * np.exp(gap))).astype(dtype)
    expected = [float(exact.kl(a, b)) for a, b in zip(q.tolist(), p.tolist(), strict=True)]
    np.testing.assert_allclose(kl(q, p), expected, rtol=tolerance)


def test_inputs_that_break_other_code():
    assert kl(0.1, 0.10001) == pytest.approx(5.6e-10, rel=0.01)
    assert kl(0, 0.001) == pytest.approx(0.0010005003, rel=1e-6)


def test_edges_have_exact_values_and_finite_gradients():
    q, p = np.array([0, 1, 0.3, 0.3, 0, 1, 0.3]), np.array([0, 1, 0, 1, 1, 0, 0.3])
    np.testing.assert_array_equal(kl(q, p), [0, 0, np.inf, np.inf, np.inf, np.inf, 0])
    assert np.isfinite(jax.vmap(jax.grad(kl, (0, 1)))(q, p)).all()


@pytest.mark.parametrize(("q", "p"), [(0.1, 0.3), (0.8, 0.2), (0.4, 0.4)])
def test_derivatives_match_finite_differences(q, p, x64):
    check_grads(kl, (q, p), order=2, atol=1e-4, rtol=1e-4)


def test_a_bad_entry_is_named_with_its_place():
    with pytest.raises(ValueError, match=r"p must be in \[0, 1\], got 2.0 at index 1"):
        kl(0.1, [0.5, 2])
    with pytest.raises(TypeError, match="q must be a real number"):
        kl("0.1", 0.5)
