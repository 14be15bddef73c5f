import dataclasses
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, stats
from scipy.special import rel_entr

import pbjax as pb
from pbjax.models.density import alphabet_radius, certify_kde, fit_grid_density


def test_the_radius_covers_every_law_on_three_symbols(x64):
    n, delta = 25, 0.3
    counts = np.array([(a, b, n - a - b) for a in range(n + 1) for b in range(n + 1 - a)])
    radius = float(alphabet_radius(0.0, n, delta, symbols=3))
    for law in np.random.default_rng(0).dirichlet([0.5] * 3, 20):
        chances, gaps = stats.multinomial.pmf(counts, n, law), rel_entr(counts / n, law).sum(axis=1)
        assert chances[gaps > radius].sum() <= delta
        assert chances @ np.exp(n * gaps) / delta == pytest.approx(np.exp(n * radius), rel=1e-9)


@pytest.mark.parametrize("frequencies", [(0.5, 0.3, 0.2), (0.7, 0.3, 0), (0, 0, 1), (1, 0, 0)])
def test_the_bound_is_the_worst_mean_within_the_radius(frequencies, x64):
    losses, figures = np.array([0.1, 0.4, 1]), (2.0, 25, 0.3)
    radius, risk = float(alphabet_radius(*figures, symbols=3)), losses @ frequencies
    inside = {"type": "ineq", "fun": lambda p: radius - rel_entr(frequencies, p).sum()}
    whole = {"type": "eq", "fun": lambda p: p.sum() - 1}
    start, ends = 0.9 * np.array(frequencies) + 0.1 / 3, [(1e-12, 1)] * 3
    worst = optimize.minimize(
        lambda p: -p @ losses, start, bounds=ends, constraints=[inside, whole], tol=1e-12
    )
    bound = partial(pb.bounds.finite_alphabet, symbols=3)
    found = pb.certify(
        risk, *figures, bound=bound, statistics={"frequencies": frequencies, "losses": losses}
    )
    assert found.bound == pytest.approx(-worst.fun, abs=1e-6)
    assert pb.Certificate.from_json(found.to_json()).verify()
    assert found.bound == 1 or not dataclasses.replace(found, parameters={"symbols": 4}).verify()


@pytest.fixture(scope="module")
def source():
    """The law of a 30 × 30 grid with 3 × 2 blocks, and uneven marginals."""
    rng = np.random.default_rng(0)
    blocks = np.array([[8, 1], [1, 8], [3, 3]])[np.ix_(np.arange(30) % 3, np.arange(30) % 2)]
    law = blocks * np.outer(rng.uniform(0.5, 2, 30), rng.uniform(0.5, 2, 30))
    return law / law.sum()


@pytest.mark.parametrize("is_independent", [False, True])
def test_the_estimate_sums_to_one_and_its_log_loss_is_covered(source, is_independent):
    product = np.outer(source.sum(axis=1), source.sum(axis=0))
    law, grid = (
        (product if is_independent else source).ravel(),
        np.indices((30, 30)).reshape(2, -1).T,
    )
    pairs = np.random.default_rng(1).choice(grid, 20_000, p=law)
    found = fit_grid_density(
        pairs, shape=(30, 30), n_clusters=(3, 2), restarts=1, key=jax.random.key(0)
    )
    logs, certificate, entropy = found.log_prob(grid), found.certificate, stats.entropy(law)
    assert np.exp(logs).sum() == pytest.approx(1, abs=1e-12)
    assert -law @ logs < entropy + 0.02 and -law @ logs < certificate.bound < entropy + 0.16
    assert (certificate.bound < stats.entropy(product.ravel())) != is_independent
    assert -found.log_prob(pairs).mean() <= certificate.empirical_risk
    assert [part.parameters["symbols"] for part in certificate.parts.values()] == [30, 30, 6]
    assert certificate.delta == 0.05 and pb.Certificate.from_json(certificate.to_json()).verify()


def bump_mean(z, means, variance, width=0.7):
    """Of a bump around z, under an equal mixture of Gaussians, by quadrature."""
    x = np.linspace(-9, 9, 1501)
    density = stats.norm.pdf(x[:, None], means, np.sqrt(variance)).mean(axis=1)
    return integrate.trapezoid(np.exp(-((x - np.c_[z]) ** 2) / (2 * width**2)) * density, x)


@pytest.mark.parametrize("bandwidth", [0.05, 0.4, 1.2])
def test_kernel_estimates_of_a_gaussian_are_covered(bandwidth):
    X, z = np.random.default_rng(0).normal(size=500), np.linspace(-9, 9, 301)
    errors = bump_mean(z, X, bandwidth**2) - bump_mean(z, [0], 1)
    gaps = stats.norm.pdf(z[:, None], X, bandwidth).mean(axis=1) - stats.norm.pdf(z)
    mmd = np.sqrt(integrate.trapezoid(errors * gaps, z))
    certify, weights = partial(certify_kde, X, bandwidth, width=0.7), stats.norm.pdf(z)
    cases = [
        (certify(), mmd),
        (certify(centres=z), abs(errors).max()),
        (certify(centres=z, weights=weights), np.average(abs(errors), weights=weights)),
    ]
    for found, truth in cases:
        assert found.verify() and truth < found.bound < truth + 0.2
        assert found.empirical_risk == pytest.approx(truth, abs=0.035)
    assert cases[1][0].kl == pytest.approx(np.log(301))


def test_the_mmd_from_one_point_in_three_dimensions():
    noise = 0.5 * np.random.default_rng(0).normal(size=(2, 400_000, 3))
    mixed, smooth = (
        np.exp(-np.sum(x**2, axis=1) / 8).mean() for x in (noise[0], noise[0] - noise[1])
    )
    found = certify_kde(np.ones((1, 3)), 0.5, width=2)
    assert found.empirical_risk**2 == pytest.approx(1 - 2 * mixed + smooth, abs=5e-4)
    assert found.vacuous


def test_bad_arguments_are_named():
    for arguments, message in [
        ({"X": [np.nan]}, "X must be finite"),
        ({"width": 0}, "width must be positive"),
        ({"centres": np.ones((2, 2))}, r"centres must have shape \(points, 1\)"),
        ({"weights": [1]}, "there are none"),
        ({"centres": [0], "weights": [0]}, "sum of weights"),
    ]:
        with pytest.raises(ValueError, match=message):
            certify_kde(**{"X": [0.0], "bandwidth": 1, "width": 1} | arguments)
    with pytest.raises(ValueError, match="at most 2 symbols"):
        pb.bounds.finite_alphabet([0.5, 0.25, 0.25], [0, 0, 1], 0, 9, 0.1, symbols=2)
    with pytest.raises(ValueError, match="frequencies must be 1 in total"):
        pb.bounds.finite_alphabet([0.5, 0.25], [0, 1], 0, 9, 0.1, symbols=2)
    with pytest.raises(ValueError, match="outside the shape"):
        fit_grid_density([[0, 2]], shape=(2, 2), n_clusters=(1, 1), key=jax.random.key(0))


def test_copied_points_prove_no_more_than_the_distinct_ones():
    X = np.random.default_rng(0).normal(size=(60, 2))
    copied = np.tile(X, (9, 1))
    for options in ({}, {"centres": np.eye(2)}):
        certify = partial(certify_kde, bandwidth=0.3, width=1, **options)
        assert certify(copied).bound == pytest.approx(certify(X).bound) and certify(copied).verify()
        assert certify(copied, groups="independent").n == 540


def test_the_estimate_from_uneven_copies_is_the_one_that_is_certified():
    X = np.random.default_rng(0).normal(size=(60, 2))
    copied = np.r_[X, np.tile(X[0], (300, 1))]
    gram = np.exp(-np.sum((X[:, None] - X) ** 2, axis=-1) / 2)
    gap = (np.ones(60) + 300 * np.eye(60)[0]) / 360 - 1 / 60
    found = certify_kde(copied, 0, width=1)
    assert found.n == 60 and found.empirical_risk == pytest.approx(np.sqrt(gap @ gram @ gap))


def test_a_grid_matches_axes_by_name(tmp_path):
    words = np.random.default_rng(0).geometric(0.5, 500).clip(max=6) - 1
    frame = pd.DataFrame({"word": words, "page": 5 - words})
    found = fit_grid_density(frame, shape=(6, 6), n_clusters=(1, 1), key=jax.random.key(0))
    found.save(tmp_path / "density")
    logs = pb.load(tmp_path / "density").log_prob(frame[["page", "word"]])
    np.testing.assert_array_equal(logs, found.log_prob(frame.to_numpy()))


def test_a_grid_refuses_a_copied_sample_and_items_that_were_read_off_it():
    pairs = np.random.default_rng(0).integers((1000, 2), size=(1000, 2))
    fit = partial(fit_grid_density, n_clusters=(1, 1), key=jax.random.key(0))
    with pytest.raises(ValueError, match="most pairs come in 2 copies"):
        fit(np.r_[pairs, pairs], shape=(1000, 2))
    seen, pairs[:, 0] = np.unique(pairs[:, 0], return_inverse=True)
    with pytest.raises(ValueError, match="items of axis 0 occur just once"):
        fit(pairs, shape=(len(seen), 2))
