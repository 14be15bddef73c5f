import exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mpmath import mpf

from pbjax import kl_inverse, kl_inverse_lower


def points(dtype):
    """Pairs (q, c) over every scale of the type, with its edges."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    low, size = np.log(float(info.tiny)), 700

    def logs(start, stop):
        return np.exp(rng.uniform(start, stop, size))

    anywhere, small = logs(low, 0), logs(-25, 0)
    pairs = [
        (rng.uniform(size=size), logs(-25, 3)),
        (rng.uniform(size=size), logs(low, 7)),
        (anywhere, logs(low, 7)),
        (anywhere, np.maximum(anywhere * logs(-12, 7), info.tiny)),
        (small, small * logs(-3, 7)),
        (1 - logs(np.log(info.epsneg), 0), logs(-45, 4)),
    ]
    edge_q = [0, info.tiny, 3 * info.tiny, info.eps, 0.5, 1 - info.epsneg, 1]
    edge_c = [0, info.tiny, 3 * info.tiny, info.eps**2, info.eps, 1, 80, 700, info.max, np.inf]
    pairs.append([grid.ravel() for grid in np.meshgrid(edge_q, edge_c)])
    return (np.concatenate(column).astype(dtype) for column in zip(*pairs, strict=True))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-5)])
def test_upper_inverse_is_safe_and_tight(dtype, tolerance, x64):
    q, c = points(dtype)
    p = kl_inverse(q, c)
    assert p.dtype == dtype
    # kl rises away from q, so two evaluations place the root between p/(1 + tolerance) and p.
    for qi, ci, pi in zip(q.tolist(), c.tolist(), p.tolist(), strict=True):
        assert qi <= pi <= 1, (qi, ci, pi)
        assert pi == 1 or exact.kl(qi, pi) >= ci, (qi, ci, pi)
        nearer = mpf(pi) / (1 + mpf(tolerance))
        assert nearer <= qi or exact.kl(qi, nearer) <= ci, (qi, ci, pi)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 1e-3)])
def test_lower_inverse_is_safe_and_tight(dtype, tolerance, x64):
    q, c = points(dtype)
    p = kl_inverse_lower(q, c)
    assert p.dtype == dtype
    for qi, ci, pi in zip(q.tolist(), c.tolist(), p.tolist(), strict=True):
        assert 0 <= pi <= qi, (qi, ci, pi)
        assert pi == 0 or exact.kl(qi, pi) >= ci, (qi, ci, pi)
        nearer = mpf(max(pi, float(np.finfo(dtype).tiny))) / (1 - mpf(tolerance))
        assert nearer >= qi or exact.kl(qi, nearer) <= ci, (qi, ci, pi)


@pytest.mark.parametrize(
    ("q", "c", "expected"),
    [
        (0.999995, 0.01, 1),
        (1, 0.01, 1),
        (0, 0.01, 0.00995016625),
        (0.1, 5, 0.997305275),
        (0.1, 0, 0.1),
        (0.1, 1e-12, 0.100000424),
        (0.1, np.inf, 1),
        (0.1, 0.05, 0.22007860),
    ],
)
def test_inputs_that_break_other_solvers(q, c, expected, x64):
    assert float(kl_inverse(q, c)) == pytest.approx(expected, rel=2e-8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_subnormal_inputs_stay_on_the_safe_side(dtype, x64):
    subnormal = np.finfo(dtype).tiny / dtype(8)
    for q, c in [(subnormal, 0), (0, subnormal), (subnormal, subnormal), (0.25, subnormal)]:
        q, c = np.array([q], dtype), np.array([c], dtype)
        upper, lower = (np.asarray(f(q, c)).item() for f in (kl_inverse, kl_inverse_lower))
        assert upper >= q.item() and exact.kl(q.item(), upper) >= c.item()
        assert lower == 0 or (lower <= q.item() and exact.kl(q.item(), lower) >= c.item())


@pytest.mark.parametrize("inverse", [kl_inverse, kl_inverse_lower])
@pytest.mark.parametrize(
    ("q", "c", "name"), [(np.nan, 0.1, "q"), (0.1, np.nan, "c"), (1.5, 0.1, "q"), (0.1, -1.0, "c")]
)
def test_bad_arguments_raise_or_give_nan_when_traced(inverse, q, c, name):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        inverse(q, c)
    value, gradient = jax.jit(jax.value_and_grad(inverse, (0, 1)))(q, c)
    assert np.isnan([value, *gradient]).all()


def test_there_is_no_loop():
    for inverse in (kl_inverse, kl_inverse_lower):
        assert "while" not in jax.jit(jax.grad(inverse)).lower(0.1, 0.05).as_text()


def test_arguments_broadcast_and_may_be_lists_or_integers():
    p = kl_inverse([[0], [1]], jnp.array([0, 1, 2]))
    np.testing.assert_allclose(p, [[0, 1 - np.exp(-1), 1 - np.exp(-2)], [1, 1, 1]], 1e-5)
    with pytest.raises(ValueError, match=r"q \(2,\), c \(3,\)"):
        kl_inverse([0, 1], [0, 1, 2])


def in_numpy(jaxpr, *arguments):
    """A program of elementwise steps, run as a GPU would: subnormal results are kept."""
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    own = {"mul": np.multiply, "exp": np.exp, "select_n": lambda k, *xs: np.choose(k, xs)}
    for step in jaxpr.eqns:
        given = [x.val if hasattr(x, "val") else values[x] for x in step.invars]
        if inner := step.params.get("jaxpr") or step.params.get("call_jaxpr"):
            results = in_numpy(inner.jaxpr, *given)
        elif step.primitive.name in own:
            results = [own[step.primitive.name](*given)]
        else:
            results = [step.primitive.bind(*given, **step.params)]
        values.update(zip(step.outvars, map(np.asarray, results), strict=True))
    return [values[x] for x in jaxpr.outvars]


@pytest.mark.parametrize(("dtype", "low", "high"), [(np.float64, 8.6, 9.2), (np.float32, 1, 1.3)])
def test_a_subnormal_lower_root_is_safe_where_subnormals_are_kept(dtype, low, high, x64):
    c = np.linspace(low, high, 200).astype(dtype)
    q = np.full_like(c, 0.01235610040808253)
    (p,) = in_numpy(jax.make_jaxpr(kl_inverse_lower)(q, c).jaxpr, q, c)
    assert p[0] > 0 == p[-1]
    for qi, ci, pi in zip(q.tolist(), c.tolist(), p.tolist(), strict=True):
        assert pi == 0 or exact.kl(qi, pi) >= ci, (qi, ci, pi)
