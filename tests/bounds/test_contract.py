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
    return bounds.test_set(risk * n, n, delta, kl=kl)


def from_picks(risk, kl, n, delta):
    return bounds.pick_to_learn(risk * n, n, delta * jnp.exp(-jnp.minimum(kl, 60)))


def of_a_coin(risk, n):
    """Every further statistic, for one hypothesis with a 0/1 loss."""
    return {
        "variance": risk * (1 - risk) * (1 + 1 / (jnp.maximum(n, 2) - 1)),
        "second_moment": risk,
        "curvature": risk,
        "excess": risk / 2,
        "tandem": risk,
        "disagreement": 0 * risk,
    }


def common(bound, **fixed):
    """A bound in the common signature."""
    names = [name for name in POSITIONAL[bound.__name__] if name in of_a_coin(0, 1)]

    def call(risk, kl, n, delta):
        further = of_a_coin(risk, n) | fixed
        return bound(risk, *(further[name] for name in names), kl, n, delta)

    return call if names else bound


def of_margins(bound, wrong, right):
    """For one voter, whose margin is ±1."""
    return lambda risk, kl, n, delta: bound(right + (wrong - right) * risk, kl, n, delta)


POSITIONAL = {
    name: [
        parameter.name
        for parameter in inspect.signature(getattr(bounds, name)).parameters.values()
        if parameter.kind != parameter.KEYWORD_ONLY
    ]
    for name in bounds.__all__
}
# These are of another kind. They have their own tests of values, and share those of `OTHER`.
OTHER = {
    "aligned": lambda risk, kl, n, delta: bounds.aligned(risk, n, delta),
    "aligned_c_bound": lambda risk, kl, n, delta: bounds.aligned_c_bound(risk, risk / 9, n, delta),
    "coin_betting": lambda risk, kl, n, delta: bounds.coin_betting(
        risk * jnp.linspace(0, 2, 64).reshape(32, 2), jnp.array([0.75, 0.25]), kl, delta
    ),
    "dirichlet_margin": lambda risk, kl, n, delta: bounds.dirichlet_margin(
        risk, 200.0, kl, n, delta, margin=0.05
    ),
    "disintegrated": bounds.disintegrated,
    "discrepancy": bounds.discrepancy,
    "finite_alphabet": lambda risk, kl, n, delta: bounds.finite_alphabet(
        jnp.array([1 - risk - 0.5, 0.5, risk]), jnp.array([0, 0.2, 1]), kl, 1000, delta, symbols=3
    ),
    "lever": bounds.lever,
    "confusion_ratio": lambda risk, kl, n, delta: bounds.confusion_ratio(risk, 0.4, kl, n, delta),
    "cvar": partial(bounds.cvar, threshold=0.25, tail=0.5),
    "log_smoothing": partial(bounds.log_smoothing, lam=0.5),
    "martingale_fixed_stake": lambda risk, kl, n, delta: bounds.martingale_fixed_stake(
        risk, risk, kl, n, delta, lam=0.5
    ),
    "meta_learning": lambda risk, kl, n, delta: bounds.meta_learning(
        risk, kl, kl, n, delta, rows=9
    ),
    "quantile": partial(bounds.quantile, threshold=3.0, tail=0.5),
    "sub_gamma": partial(bounds.sub_gamma, variance=0.25, scale=0.5),
    "variance": bounds.variance,
    "weighted_draws": partial(bounds.weighted_draws, c=0.5),
}
# With their default options these equal `hoeffding` and `seeger`.
TWINS = ("martingale_hoeffding", "martingale_kl")
COUNTED = {"test_set": from_errors, "pick_to_learn": from_picks}
GENERAL = {
    name: common(getattr(bounds, name))
    for name in bounds.__all__
    if name not in (*OTHER, *TWINS, *COUNTED)
}
GENERAL |= {
    "bernstein": common(bounds.bernstein, variance=0.25),
    "exponential_loss": of_margins(bounds.exponential_loss, np.e, 1 / np.e),
    "quadratic_loss": of_margins(bounds.quadratic_loss, 4, 0),
    "beta_mixing": partial(bounds.beta_mixing, beta=1e-18),
    "u_statistic": partial(bounds.u_statistic, order=3),
    "catoni(c)": partial(bounds.catoni, c=0.5),
    "tandem(grid)": partial(bounds.tandem, grid=True),
    "transductive": partial(bounds.transductive, unlabelled=2000),
    "hoeffding(lam)": partial(bounds.hoeffding, lam=200.0),
    "pac_bayes_lambda(lam)": partial(bounds.pac_bayes_lambda, lam=0.4),
    "seeger(2sqrt(n))": partial(bounds.seeger, moment="2sqrt(n)"),
    "seeger(n+1)": partial(bounds.seeger, moment="n+1"),
}
VOTES = [
    GENERAL[name]
    for name in ("c_bound", "chebyshev_cantelli", "exponential_loss", "quadratic_loss")
]
general = pytest.mark.parametrize("bound", GENERAL.values(), ids=GENERAL)
every = pytest.mark.parametrize("bound", (GENERAL | COUNTED).values(), ids=GENERAL | COUNTED)
transformable = pytest.mark.parametrize(
    "bound", (GENERAL | OTHER | COUNTED).values(), ids=GENERAL | OTHER | COUNTED
)
WITH_OPTIONS = {
    "beta_mixing": partial(bounds.beta_mixing, beta=1e-12),
    "confusion_ratio": partial(bounds.confusion_ratio, weight=0.5),
    "martingale_fixed_stake": partial(bounds.martingale_fixed_stake, lam=1e-3, largest=30),
    "meta_learning": partial(bounds.meta_learning, rows=20),
}
POINT = (0.125, 5.0, 1000.0, 0.05)


@pytest.mark.parametrize("name", bounds.__all__)
def test_signature(name):
    own = {"test_set": ["errors"], "variance": ["variance"], "coin_betting": ["losses", "weights"]}
    own |= {"finite_alphabet": ["frequencies"], "pick_to_learn": ["picked"]}
    *statistics, last = POSITIONAL[name]
    assert last == "delta" and statistics[0] == own.get(name, ["risk"])[0]
    assert name in (*OTHER, *COUNTED) or statistics[-2:] == ["kl", "n"]


@pytest.mark.slow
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


@pytest.mark.slow
@every
def test_broadcasts_and_is_monotone(bound, x64):
    risk, kl, delta = np.ix_([0, 0.125, 0.5, 0.875], [0, 1, 40], [1e-6, 0.01, 0.3])
    values = np.asarray(bound(risk, kl, 1024, delta))
    assert values.shape == (4, 3, 3)
    assert (values > risk).all()
    for axis, sign in enumerate([1, 1, -1]):
        rises = sign * np.diff(values, axis=axis) > 0
        trivial = np.delete(values, 0, axis) >= 1, np.delete(values, -1, axis) >= 1
        assert (rises | (trivial[0] & trivial[1])).all()
    assert (bound(0.125, 5, 1024, 0.05) < bound(0.125, 5, 64, 0.05)).all()


@pytest.mark.slow
@transformable
def test_transformations_agree(bound):
    batch = [jnp.full(2, x) for x in POINT]
    gradient = jax.grad(bound, (0, 1))
    np.testing.assert_allclose(jax.jit(jax.vmap(bound))(*batch), bound(*POINT), rtol=1e-5)
    outside = jax.grad(lambda *x: jax.vmap(jax.jit(bound))(*x)[0], (0, 1))(*batch)
    inside = jax.vmap(jax.jit(gradient))(*batch)
    np.testing.assert_allclose(np.array(outside)[:, 0], np.array(inside)[:, 0], rtol=1e-5)
    np.testing.assert_allclose(jax.jacfwd(bound, (0, 1))(*POINT), np.array(inside)[:, 0], 1e-5)


@pytest.mark.slow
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


@pytest.mark.slow
@every
def test_float32_is_never_below_float64(bound, x64):
    rng = np.random.default_rng(0)
    n = 2.0 ** rng.integers(1, 23, 500)
    risk = np.floor(n * rng.uniform(size=500) ** 3) / n
    kl = np.exp(rng.uniform(-5, 8, 500)) * (bound is not from_picks)
    narrow = [x.astype(np.float32) for x in (risk, kl, n, np.exp(rng.uniform(-20, -0.1, 500)))]
    single, double = bound(*narrow), bound(*(x.astype(np.float64) for x in narrow))
    assert (single.dtype, double.dtype) == (np.float32, np.float64)
    assert (single >= double).all()
    np.testing.assert_allclose(single, double, rtol=3e-5, atol=2e-4 * (bound in VOTES))


@pytest.mark.slow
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
    if name == "risk" and bound in VOTES[2:]:
        values = [-1.0]  # a loss of the margin may exceed 1
    if name == "risk" and bound in (GENERAL["bet"], GENERAL["kl_variance"]):
        values = [-np.inf, 1.1]  # the loss needs no lower limit
    jitted = jax.jit(bound)
    for value in [*values, np.nan]:
        arguments = dict(zip(["risk", "kl", "n", "delta"], POINT, strict=True)) | {name: value}
        with pytest.raises(ValueError, match=f"^{name} must be"):
            bound(**arguments)
        assert np.isnan(jitted(**arguments))


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER)
def test_first_derivatives_of_the_other_kinds(name, x64):
    bound, point = jax.jit(OTHER[name]), np.array(POINT)
    slopes = [
        (bound(*(point + h)) - bound(*(point - h))) / h.sum() / 2 for h in np.diag(point) / 1e5
    ]
    np.testing.assert_allclose(jax.jit(jax.grad(bound, (0, 1, 2, 3)))(*point), slopes, 1e-4, 1e-12)


@pytest.mark.parametrize(
    "name", sorted({*GENERAL, *OTHER} - {"seeger_objective", "coin_betting", "finite_alphabet"})
)
def test_the_second_route_agrees_with_the_certificate(name):
    bound = (GENERAL | OTHER | WITH_OPTIONS)[name]
    bound = bound if isinstance(bound, partial) else getattr(bounds, name)
    rng = np.random.default_rng(0)
    cases = [(0, 0, 1, 0.5), (1, 0, 10, 0.05), (0.1, np.inf, 10, 0.05), (0, 0, 10**12, 0.05)]
    cases += [
        (rng.uniform() ** 3, rng.exponential(30), int(10 ** rng.uniform(1, 9)), rng.uniform() ** 9)
        for _ in range(15)
    ]
    for case in cases:
        if name == "lever" and case[1] == np.inf:
            continue
        share = rng.uniform(size=6)
        further = {k: u * x for u, (k, x) in zip(share, of_a_coin(case[0], 9).items(), strict=True)}
        further |= {"excess": case[0] / 2, "disagreement": share[0] * case[0] * (1 - case[0])}
        further |= {"tandem": case[0] ** (1 + share[1]), "log_ratio": 100 * share[2] - 30}
        further |= {"concentration": 10 ** (6 * share[3] - 1), "task_kl": 9 * share[4]}
        further |= {"hits": share[5] * (1 - case[0]), "second_moment": case[0] ** (1 + share[1])}
        statistics = {k: float(further[k]) for k in POSITIONAL.get(name, [])[1:] if k in further}
        certificate = certify(*case, bound=bound, choices={"prior": 7}, statistics=statistics)
        assert Certificate.from_json(certificate.to_json()).verify().status == "verified", case
