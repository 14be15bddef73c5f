"""Gaussians of distrax and numpyro, in either role, against dense matrices in SciPy and mpmath."""

import distrax
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import numpyro.distributions as numpyro
import pytest
from scipy import linalg, special, stats

import pbjax as pb
from pbjax.posteriors import (
    Adapter,
    FullGaussian,
    Gaussian,
    LowRankGaussian,
    Mixture,
    Product,
    as_gaussian,
)

pytestmark = pytest.mark.usefixtures("x64")
KEY = jax.random.key(0)


def parameters(seed, *batch):
    """A mean, scales of both signs, a square matrix and two thin ones."""
    rng = np.random.default_rng(seed)
    m, s, a, u, v = (rng.normal(size=(*batch, 3, *more)) for more in [(), (), (3,), (2,), (2,)])
    return m, (0.5 + abs(s)) * [1, -1, 1], a + np.diag([3, -3, 3]), u, v


def square(root):
    return root @ root.T


# For each kind, the distribution and its covariance, from `parameters`.
KINDS = {
    "numpyro Normal": (
        lambda m, s, a, u, v: numpyro.Normal(m, abs(s)).to_event(1),
        lambda s, a, u, v: np.diag(s**2),
    ),
    "numpyro full": (
        lambda m, s, a, u, v: numpyro.MultivariateNormal(m, precision_matrix=a @ a.mT),
        lambda s, a, u, v: np.linalg.inv(square(a)),
    ),
    "numpyro low-rank": (
        lambda m, s, a, u, v: numpyro.LowRankMultivariateNormal(m, u, s**2),
        lambda s, a, u, v: np.diag(s**2) + square(u),
    ),
    "distrax Normal": (
        lambda m, s, a, u, v: distrax.Independent(distrax.LogStddevNormal(m, s), 1),
        lambda s, a, u, v: np.diag(np.exp(2 * s)),
    ),
    "distrax diagonal": (
        lambda m, s, a, u, v: distrax.MultivariateNormalDiag(m, s),
        lambda s, a, u, v: np.diag(s**2),
    ),
    "distrax lower": (
        lambda m, s, a, u, v: distrax.MultivariateNormalTri(m, a),
        lambda s, a, u, v: square(np.tril(a)),
    ),
    "distrax upper": (
        lambda m, s, a, u, v: distrax.MultivariateNormalTri(m, a, is_lower=False),
        lambda s, a, u, v: square(np.triu(a)),
    ),
    "distrax full": (
        lambda m, s, a, u, v: distrax.MultivariateNormalFullCovariance(m, a @ a.mT),
        lambda s, a, u, v: square(a),
    ),
    "distrax low-rank": (
        lambda m, s, a, u, v: distrax.MultivariateNormalDiagPlusLowRank(m, s, u, v),
        lambda s, a, u, v: square(np.diag(s) + u @ v.T),
    ),
}


def example(kind, seed, *batch):
    """The distribution, and the mean and the covariance of a flattened draw."""
    (make, covariance), (mean, *rest) = KINDS[kind], parameters(seed, *batch)
    blocks = [covariance(*(x[index] for x in rest)) for index in np.ndindex(batch)]
    return make(mean, *rest), (mean.ravel(), linalg.block_diag(*blocks))


def own(seed=9):
    m, s, a, u, _ = parameters(seed)
    return [
        (Gaussian.diagonal(m, scale=abs(s)), (m, np.diag(s**2))),
        (LowRankGaussian.from_factor(m, u, scale=abs(s)), (m, np.diag(s**2) + square(u))),
        (FullGaussian.from_covariance(m, square(a)), (m, square(a))),
    ]


def together(*moments):
    return np.concatenate([m for m, _ in moments]), linalg.block_diag(*(c for _, c in moments))


def kl(posterior, prior):
    """The cross-entropy less the entropy."""
    q, p = (stats.multivariate_normal(*each) for each in (posterior, prior))
    value = np.trace(np.linalg.solve(p.cov, q.cov)) / 2 - p.logpdf(q.mean) - q.entropy()
    return pytest.approx(value, rel=1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_has_a_kl_to_and_from_every_family(kind):
    law, moments = example(kind, 0)
    for ours, ours_moments in own():
        assert Adapter(law).kl(ours) == kl(moments, ours_moments)
        assert ours.kl(law) == ours.kl(Adapter(law)) == kl(ours_moments, moments)
    for other in ("numpyro low-rank", "distrax lower"):
        prior, prior_moments = example(other, 1)
        assert Adapter(law).kl(prior) == kl(moments, prior_moments)


@pytest.mark.parametrize("kind", KINDS)
def test_a_converted_batch_has_the_moments_that_the_library_draws(kind):
    law, (mean, covariance) = example(kind, 0, 2)
    converted = as_gaussian(law)
    is_diagonal = "Normal" in kind or "diagonal" in kind
    family = Gaussian if is_diagonal else LowRankGaussian if "rank" in kind else FullGaussian
    assert type(converted) is family and np.array_equal(converted.mean, mean.reshape(2, 3))
    found = FullGaussian.from_gaussian(converted).covariance
    np.testing.assert_allclose(found, covariance, atol=1e-11)
    draws = jax.jit(jax.vmap(Adapter(law).sample))(jax.random.split(KEY, 4000))
    white = np.linalg.solve(np.linalg.cholesky(found), (np.reshape(draws, (-1, 6)) - mean).T)
    np.testing.assert_allclose(white @ white.T / 4000, np.eye(6), atol=0.1)


@pytest.mark.slow
def test_a_pytree_of_several_libraries_and_structures():
    (a, of_a), (b, of_b) = example("numpyro low-rank", 0, 2), example("distrax lower", 1)
    tree = {"a": a, "b": b, "c": numpyro.Normal(1, 2)}
    moments = together(of_a, of_b, (np.ones(1), [[4]]))
    mean = {"a": np.zeros((2, 3)), "b": np.zeros(3), "c": 0.0}
    factor = np.random.default_rng(0).normal(size=(10, 2))
    ours, of_ours = (
        LowRankGaussian.from_factor(mean, factor),
        (np.zeros(10), np.eye(10) + square(factor)),
    )
    standard = np.zeros(10), np.eye(10)
    assert Adapter(tree).kl(ours) == kl(moments, of_ours)
    assert ours.kl(tree) == kl(of_ours, moments)
    assert ours.kl(distrax.Normal(0, 1)) == kl(of_ours, standard)
    assert Gaussian(mean).kl(tree) == kl(standard, moments)
    assert Adapter(tree).kl(Gaussian(0.0)) == kl(moments, standard)
    assert as_gaussian(Adapter(tree)).kl(Gaussian(0.0)) == kl(moments, standard)


def test_a_multivariate_prior_is_repeated_over_rows_beside_other_laws():
    (law, moments), (prior, once) = example("distrax low-rank", 0, 2), example("numpyro full", 1)
    twice, gamma = together(once, once), numpyro.Gamma(2.0, 1.0)
    assert Adapter([law, gamma]).kl([prior, gamma]) == kl(moments, twice)
    assert Adapter(prior.expand([2])).kl(law) == kl(twice, moments)


@pytest.mark.slow
def test_large_batches_and_low_ranks_need_no_matrix_over_all_coordinates():
    size = 300_000
    rows = numpyro.MultivariateNormal(np.ones((size, 2)), np.eye(2))
    assert Adapter(rows).kl(Gaussian(0.0)) == pytest.approx(size)
    u = np.full((size, 1), size**-0.5)
    stretched = distrax.MultivariateNormalDiagPlusLowRank(scale_u_matrix=u)  # τ = 2
    assert as_gaussian(stretched).kl(numpyro.Normal()) == pytest.approx(1.5 - np.log(2))


@pytest.mark.parametrize(("least", "imbalance"), [(1e-6, 1), (0.5, 1e7)])
def test_a_nearly_singular_or_unbalanced_product_keeps_its_digits(least, imbalance):
    u = np.array([[0.6], [0.8], [0.0]])
    u, v = u * imbalance, ((least - 1) * u + [[0], [0], [0.3]]) / imbalance
    with mpmath.workdps(50):
        root = mpmath.eye(3) + mpmath.matrix(u.tolist()) * mpmath.matrix(v.T.tolist())
        exact = (mpmath.mnorm(root, "f") ** 2 - 3) / 2 - mpmath.log(mpmath.det(root))
    law = distrax.MultivariateNormalDiagPlusLowRank(np.zeros(3), np.ones(3), u, v)
    assert Adapter(law).kl(Gaussian(0.0)) == pytest.approx(float(exact), rel=1e-9)


@pytest.mark.parametrize("kind", ["numpyro low-rank", "distrax low-rank", "distrax upper"])
def test_the_gradient_is_that_of_the_dense_formula(kind):
    (make, covariance), (prior, of_prior) = KINDS[kind], own()[1]
    point, way = parameters(0), parameters(1)

    def dense(step):
        mean, *rest = (x + step * dx for x, dx in zip(point, way, strict=True))
        return kl((mean, covariance(*rest)), of_prior).expected

    slopes = jax.jit(jax.grad(lambda p: Adapter(p, build=lambda p: make(*p)).kl(prior)))(point)
    found = sum(map(np.vdot, slopes, way))
    assert found == pytest.approx((dense(1e-5) - dense(-1e-5)) / 2e-5, rel=1e-6)


def test_a_factor_of_zero_converts_to_one_that_can_train():
    law = numpyro.LowRankMultivariateNormal(np.zeros(3), np.zeros((3, 2)), np.full(3, 4.0))
    assert np.all(jax.grad(lambda q: q.kl(Gaussian(0.0)))(as_gaussian(law)).log_tau != 0)


def test_a_mixture_holds_gaussians_of_any_origin():
    kinds = ["numpyro full", "numpyro full", "distrax diagonal", "distrax diagonal"]
    laws, moments = zip(*map(example, kinds, range(4)), own()[0], strict=True)
    mixture = Mixture([*laws[:3], Adapter(laws[3]), laws[4]])
    (ours, of_ours), (theirs, of_theirs) = own(5)[2], example("distrax lower", 5)
    for posterior, given in [(ours, of_ours), (Adapter(theirs), of_theirs)]:
        expected = -special.logsumexp([-kl(given, each).expected for each in moments], b=1 / 5)
        assert posterior.kl(mixture) == pytest.approx(expected, rel=1e-9)
    densities = [stats.multivariate_normal(*each).logpdf(np.ones(3)) for each in moments]
    assert mixture.log_prob(np.ones(3)) == pytest.approx(special.logsumexp(densities, b=1 / 5))


@pytest.mark.parametrize("name", ["Normal", "Laplace"])
def test_the_density_of_a_bare_prior_is_summed_over_its_coordinates(name):
    law, x = getattr(numpyro, name), np.array([0.5, 2.0])
    reference = stats.norm if name == "Normal" else stats.laplace
    narrow, wide = (reference(0, scale).logpdf(x).sum() for scale in (1, 3))
    found = Mixture([law(0.0, 1.0), law(0.0, 3.0)]).log_prob(x)
    assert found == pytest.approx(np.logaddexp(narrow, wide) - np.log(2))
    assert Product({"x": law(0.0, 1.0)}).log_prob({"x": x}) == pytest.approx(narrow)


def test_one_draw_under_a_bare_prior_trusts_nothing_and_is_saved(tmp_path):
    law, moments = example("distrax low-rank", 0)
    prior, of_prior = example("numpyro full", 1)
    rows, one = np.random.default_rng(0).normal(size=(200, 3)), pb.predictors.one_draw()
    problem = pb.Problem(lambda h, x: h["w"] @ x > 9, rows, {"w": prior}, predictor=one)
    found = problem.certified(as_gaussian({"w": law}), key=KEY)
    q, p = (
        stats.multivariate_normal(*m).logpdf(found.hypothesis["w"]) for m in (moments, of_prior)
    )
    assert found.certificate.statistics["log_ratio"] == pytest.approx(q - p)
    assert not any("trusts" in sentence for sentence in found.certificate.assumptions)
    found.save(tmp_path / "found.pbjax")
    assert pb.load(tmp_path / "found.pbjax").posterior.kl({"w": prior}) == kl(moments, of_prior)


def test_what_is_no_gaussian_or_does_not_fit_is_refused():
    class Mine(numpyro.Normal):
        pass

    ours = Gaussian(np.zeros(3))
    for law in (Mine(), numpyro.LogNormal(), numpyro.Normal().mask(False), {}, np.zeros(3)):
        with pytest.raises(TypeError, match="the prior must be a Gaussian"):
            ours.kl(law)
    with pytest.raises(TypeError, match="must be a Gaussian, got Mixture"):
        as_gaussian(Mixture([numpyro.Normal()]))
    for law in (numpyro.Normal(np.zeros(2)), numpyro.MultivariateNormal(0.0, np.eye(1))):
        with pytest.raises(ValueError, match=r"cannot be repeated to the posterior's \(3,\)"):
            ours.kl(law)
    with pytest.raises(ValueError, match="the prior has a dict where the posterior has an array"):
        ours.kl({"w": numpyro.Normal()})
    with pytest.raises(ValueError, match="no KL pays for it"):
        Gaussian({"w": np.zeros(3), "order": np.arange(3)}).kl(numpyro.Normal())
    untriangular = numpyro.MultivariateNormal(scale_tril=jnp.ones((2, 2)), validate_args=False)
    for law in (distrax.Normal(0.0, 0.0), untriangular):
        with pytest.raises(ValueError, match="positive definite covariance"):
            as_gaussian(law)
