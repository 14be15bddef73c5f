"""What every bound promises. A new name in `pbjax.bounds` is tested here without being listed."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import binom

from pbjax import Certificate, bounds, certify


def from_errors(risk, kl, n, delta):
    """The test-set bound in the common signature. `kl` pays for a union of e^kl candidates."""
    errors = risk * n
    return bounds.test_set(errors, n, delta * jnp.exp(-jnp.minimum(kl, 60)))


GENERAL = {name: getattr(bounds, name) for name in bounds.__all__ if name != "test_set"}
GENERAL |= {
    "catoni(c)": partial(bounds.catoni, c=0.5),
    "transductive": partial(bounds.transductive, unlabelled=2000),
    "hoeffding(lam)": partial(bounds.hoeffding, lam=200.0),
    "pac_bayes_lambda(lam)": partial(bounds.pac_bayes_lambda, lam=0.4),
    "seeger(2sqrt(n))": partial(bounds.seeger, moment="2sqrt(n)"),
    "seeger(n+1)": partial(bounds.seeger, moment="n+1"),
}
general = pytest.mark.parametrize("bound", GENERAL.values(), ids=GENERAL)
every = pytest.mark.parametrize(
    "bound", [*GENERAL.values(), from_errors], ids=[*GENERAL, "test_set"]
)
POINT = (0.125, 5.0, 1000.0, 0.05)


@pytest.mark.parametrize("name", bounds.__all__)
def test_signature(name):
    parameters = inspect.signature(getattr(bounds, name)).parameters.values()
    positional = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]
    assert positional == (["errors"] if name == "test_set" else ["risk", "kl"]) + ["n", "delta"]


@every
def test_covers_a_coin_of_any_bias(bound, x64):
    n, delta = 64, 0.2
    limits = np.asarray(bound(np.arange(n + 1) / n, 0.0, n, delta))
    # Failure is likeliest just above one of the bound's values.
    for bias in limits[limits < 1] * (1 + 1e-9):
        assert binom.pmf(np.flatnonzero(limits < bias), n, bias).sum() <= delta


@every
def test_covers_the_best_of_many_coins(bound, x64):
    n, delta, coins, bias = 64, 0.2, 500, 0.4
    limits = np.asarray(bound(np.arange(n + 1) / n, np.log(coins), n, delta))
    one_fails = binom.pmf(np.flatnonzero(limits < bias), n, bias).sum()
    assert 1 - (1 - one_fails) ** coins <= delta


@every
def test_broadcasts_and_is_monotone(bound, x64):
    risk, kl, delta = np.ix_([0, 0.125, 0.5, 0.875], [0, 1, 40], [1e-6, 0.01, 0.3])
    values = np.asarray(bound(risk, kl, 1024, delta))
    assert values.shape == (4, 3, 3)
    assert (values > risk).all()
    assert (np.diff(values, axis=0) > 0).all()
    assert (np.diff(values, axis=1) > 0).all()
    assert (np.diff(values, axis=2) < 0).all()
    assert (bound(0.125, 5, 1024, 0.05) < bound(0.125, 5, 64, 0.05)).all()


@every
def test_transformations_agree(bound):
    batch = [jnp.full(2, x) for x in POINT]
    gradient = jax.grad(bound, (0, 1))
    np.testing.assert_allclose(jax.jit(jax.vmap(bound))(*batch), bound(*POINT), rtol=1e-5)
    outside = jax.grad(lambda *x: jax.vmap(jax.jit(bound))(*x)[0], (0, 1))(*batch)
    inside = jax.vmap(jax.jit(gradient))(*batch)
    np.testing.assert_allclose(np.array(outside)[:, 0], np.array(inside)[:, 0], rtol=1e-5)
    np.testing.assert_allclose(jax.jacfwd(bound, (0, 1))(*POINT), np.array(inside)[:, 0], 1e-5)


@general
def test_derivatives_match_finite_differences(bound, x64):
    def gradient(x):
        return jax.grad(lambda x: bound(*x))(x), bound(*x)

    point = np.array(POINT)
    steps = 1e-6 * np.diag(point)
    slopes, values = jax.jit(jax.vmap(gradient))(point + np.vstack([steps, -steps, 0 * point]))
    hessian, _ = jax.jit(jax.jacfwd(gradient, has_aux=True))(point)
    np.testing.assert_allclose(slopes[8], (values[:4] - values[4:8]) / (2e-6 * point), rtol=1e-6)
    np.testing.assert_allclose(
        hessian.T, (slopes[:4] - slopes[4:8]) / (2e-6 * point[:, None]), 1e-5, 1e-9
    )


@every
def test_float32_is_never_below_float64(bound, x64):
    rng = np.random.default_rng(0)
    n = 2.0 ** rng.integers(1, 23, 500)
    risk = np.floor(n * rng.uniform(size=500) ** 3) / n
    kl = np.exp(rng.uniform(-5, 8, 500)) * (bound is not from_errors)
    narrow = [x.astype(np.float32) for x in (risk, kl, n, np.exp(rng.uniform(-20, -0.1, 500)))]
    single, double = bound(*narrow), bound(*(x.astype(np.float64) for x in narrow))
    assert (single.dtype, double.dtype) == (np.float32, np.float64)
    assert (single >= double).all()
    np.testing.assert_allclose(single, double, rtol=3e-5)


@general
def test_edges(bound):
    risk, kl, n = (x.ravel() for x in np.meshgrid([0.0, 1.0], [0.0, 1e30, np.inf], [1.0, 1e9]))
    values, slopes = jax.vmap(jax.value_and_grad(bound, (0, 1)), (0, 0, 0, None))(risk, kl, n, 0.05)
    assert (values >= risk).all()
    assert (values[kl > 0] >= 1).all()
    assert np.isfinite(slopes).all()


@every
def test_n_as_int32_does_not_overflow(bound):
    n = jnp.int32(60_000)
    assert bound(0.125, 5.0, n, 0.05) == bound(0.125, 5.0, 6e4, 0.05)


@general
@pytest.mark.parametrize(
    ("name", "values"),
    [("risk", [-0.1, 1.1]), ("kl", [-1.0]), ("n", [0.0, np.inf]), ("delta", [0.0, 1.0])],
)
def test_bad_arguments_raise_or_give_nan_when_traced(bound, name, values):
    jitted = jax.jit(bound)
    for value in [*values, np.nan]:
        arguments = dict(zip(["risk", "kl", "n", "delta"], POINT, strict=True)) | {name: value}
        with pytest.raises(ValueError, match=f"^{name} must be"):
            bound(**arguments)
        assert np.isnan(jitted(**arguments))


@pytest.mark.parametrize("name", sorted(set(GENERAL) - {"seeger_objective"}))
def test_the_second_route_agrees_with_the_certificate(name):
    rng = np.random.default_rng(0)
    cases = [(0, 0, 1, 0.5), (1, 0, 10, 0.05), (0.1, np.inf, 10, 0.05), (0, 0, 10**12, 0.05)]
    cases += [
        (rng.uniform() ** 3, rng.exponential(30), int(10 ** rng.uniform(1, 9)), rng.uniform() ** 9)
        for _ in range(15)
    ]
    for case in cases:
        certificate = certify(*case, bound=GENERAL[name], choices={"prior": 7})
        assert Certificate.from_json(certificate.to_json()).verify().status == "verified", case
