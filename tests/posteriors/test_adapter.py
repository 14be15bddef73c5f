"""Distributions of distrax and numpyro: batches, training, and the KLs that are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pbjax import minimize
from pbjax.posteriors import Adapter, Gaussian, Laplace
from pbjax.posteriors._protocol import assumptions_of_trust


@pytest.fixture
def distrax():
    return pytest.importorskip("distrax", exc_type=ImportError)


@pytest.fixture
def numpyro():
    return pytest.importorskip("numpyro.distributions", exc_type=ImportError)


@pytest.fixture(params=["distrax", "numpyro"])
def d(request):
    return request.getfixturevalue(request.param)


def test_every_factor_pays_when_the_prior_is_broadcast(d):
    posterior = Adapter([d.Normal(jnp.ones((2, 3)), 1.0), d.Normal(1.0, jnp.ones(3))])
    for prior in (d.Normal(0.0, 1.0), Adapter(d.Normal(jnp.zeros(3), 1.0))):
        assert posterior.kl(prior) == pytest.approx(9 / 2)
    assert len(np.unique(np.vstack(posterior.sample(jax.random.key(0))))) == 9
    with pytest.raises(ValueError, match=r"shape \(2, 3\).*to the posterior.s \(3,\)"):
        posterior.kl(d.Normal(jnp.zeros((2, 3)), 1.0))
    with pytest.raises(ValueError, match="the prior is a PyTreeDef"):
        posterior.kl([d.Normal(0.0, 1.0)])


def test_unconstrained_parameters_train_and_a_finished_distribution_does_not(distrax):
    start = Adapter(jnp.zeros(2), build=lambda p: distrax.Normal(p[0], jnp.exp(p[1])))
    prior = Adapter(distrax.Normal(0.0, 1.0))

    def objective(posterior, key):
        draws = jax.vmap(posterior.sample)(jax.random.split(key, 50))
        return 1.5 * jnp.mean((draws - 2) ** 2) + posterior.kl(prior)

    found = minimize(objective, start, key=jax.random.key(0), steps=400).params.distribution
    np.testing.assert_allclose([found.loc, found.scale], [1.5, 0.5], atol=0.03)
    with pytest.raises(ValueError, match="no floating-point leaf"):
        minimize(objective, prior, key=jax.random.key(0))


def test_a_fixed_distribution_is_widened_with_a_certificate(d):
    posterior, prior = (Adapter(d.Normal(jnp.float32(0), jnp.float32(s))) for s in (1, 3))
    with jax.enable_x64(True):
        assert float(posterior.kl(prior)) == pytest.approx(np.log(3) - 4 / 9, rel=1e-14)
        assert posterior.sample(jax.random.key(0)).dtype == np.float64


def test_a_kl_without_a_closed_form_is_refused(d):
    with pytest.raises(TypeError, match="no closed form for the KL from Laplace to Normal"):
        Adapter(d.Laplace(0.0, 1.0)).kl(d.Normal(0.0, 1.0))
    with pytest.raises(TypeError, match="of a Gaussian prior must be a Gaussian, got Laplace"):
        Adapter(d.Laplace(0.0, 1.0)).kl(Gaussian(0.0))
    with pytest.raises(TypeError, match=r"the prior must be a distribution of .* got Laplace"):
        Adapter(d.Normal(0.0, 1.0)).kl(Laplace(0.0))
    with pytest.raises(ValueError, match="event shape"):
        Adapter(d.Dirichlet(jnp.ones(3))).kl(d.Dirichlet(jnp.ones(2)))


def test_what_numpyro_would_understate_is_refused(numpyro):
    normal = numpyro.Normal(0.0, 1.0)
    assert Adapter(numpyro.Normal(1.0, 1.0).expand([5])).kl(normal) == pytest.approx(2.5)
    for name, posterior, prior in [
        ("Delta", numpyro.Delta(0.0).expand([2]), normal),
        ("Masked", numpyro.Normal(9.0, 1.0).mask(False), normal.mask(False)),
        ("Kumaraswamy", numpyro.Kumaraswamy(1.0, 1.0), numpyro.Beta(2.0, 2.0)),
    ]:
        with pytest.raises(TypeError, match=f"{name}.* cannot be certified"):
            Adapter(posterior).kl(prior)


def test_what_distrax_would_understate_is_refused(distrax):
    def moved(mean, bijector):
        return distrax.Transformed(distrax.Normal(jnp.full(2, mean), 1.0), bijector)

    near, far = (distrax.Shift(jnp.full(2, shift)) for shift in (0.0, 9.0))
    with pytest.raises(TypeError, match="share their bijector"):
        Adapter(moved(0.0, far)).kl(moved(0.0, near))
    with pytest.raises(TypeError, match=r"Joint cannot be certified"):
        Adapter(distrax.Joint([moved(0.0, far)])).kl(distrax.Joint([moved(0.0, far)]))
    with jax.enable_x64(True):
        assert Adapter(moved(1.0, far)).kl(moved(0.0, far)) == pytest.approx(1)
    assert Adapter(moved(1.0, distrax.Tanh())).kl(moved(0.0, distrax.Tanh())) == pytest.approx(1)
    posterior = distrax.MultivariateNormalTri(jnp.ones(2), jnp.eye(2))
    assert Adapter(posterior).kl(distrax.MultivariateNormalDiag(jnp.zeros(2))) == pytest.approx(1)


def test_a_point_mass_is_refused_also_inside_another_law(distrax):
    point, wide = distrax.Deterministic(jnp.ones(2)), distrax.Deterministic(jnp.zeros(2), atol=9.0)
    for wrap in (lambda law: law, lambda law: distrax.Independent(law, 1)):
        with pytest.raises(TypeError, match="Deterministic cannot be certified"):
            Adapter(wrap(point)).kl(wrap(wide))


@pytest.mark.parametrize(
    ("law", "good", "bad"),
    [
        (
            lambda d, x: d.MultivariateNormal(np.zeros(2), scale_tril=x),
            np.eye(2),
            1 - np.eye(2) / 9,
        ),
        (lambda d, x: d.Categorical(x), np.array([0.25, 0.75]), np.array([0.5, 0.75])),
        (lambda d, x: d.Gamma(x, 1.0), 2.0, -0.5),
    ],
)
def test_traced_parameters_outside_the_formula_give_nan(numpyro, law, good, bad):
    kl = jax.jit(lambda x: Adapter(law(numpyro, x)).kl(law(numpyro, good)))
    assert kl(good) == pytest.approx(0, abs=1e-6) and np.isnan(kl(bad))


def test_a_certificate_names_the_library_and_a_users_subclass(d):
    class Mine(d.Normal):
        pass

    library, normal = d.__name__.partition(".")[0], d.Normal(0.0, 1.0)
    assert f"that of {library}'s Normal:" in assumptions_of_trust(Adapter(normal), normal)[0]
    assert (
        f"the user's {library} distribution Mine"
        in assumptions_of_trust(Adapter(Mine(0.0, 1.0)), normal)[0]
    )
    with pytest.raises(TypeError, match=r"wrap it in pbjax\.posteriors\.Adapter"):
        assumptions_of_trust(normal, normal)
    with pytest.raises(TypeError, match="what an Adapter holds must be"):
        Adapter(jnp.zeros(2))
