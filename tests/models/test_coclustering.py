import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import planted
import pytest
from scipy.special import rel_entr, softmax

from pbjax.divergences._clustering import log_shtarkov
from pbjax.models import _tallies
from pbjax.models.coclustering import (
    Clustering,
    Ratings,
    block_updates,
    certify_clustering,
    gibbs_risk,
    initial_clusterings,
    objective,
)
from pbjax.models.coclustering._training import ClusterPredictor

LABELS = np.array([-1.0, 0.0, 2.0])
LOSSES = {"absolute": np.abs, "squared": np.square, "zero_one": lambda gap: 1.0 * (gap != 0)}


def random_clustering(rng, shape, graph):
    sides = tuple(rng.normal(size=(n, 2)) for n in shape[: 1 if graph else None])
    return Clustering(sides, rng.normal(size=(*[2] * len(shape), 3)), graph=graph)


def enumerated(posterior, pairs, values, loss):
    """The Gibbs risk, mean squared loss and law of each prediction, over all hard clusterings."""
    sides, cells = [softmax(x, 1) for x in posterior.assignments], softmax(posterior.cells, -1)
    law = np.zeros((len(pairs), 3))
    for drawn in itertools.product(*(itertools.product((0, 1), repeat=len(s)) for s in sides)):
        chance = np.prod([s[range(len(s)), h].prod() for s, h in zip(sides, drawn, strict=True)])
        ends = np.array([np.take(drawn[a % len(drawn)], x) for a, x in enumerate(pairs.T)])
        law += chance * cells[tuple(np.sort(ends, 0) if posterior.graph == "undirected" else ends)]
    losses = LOSSES[loss](values[:, None] - LABELS)
    return np.mean(np.sum(law * losses, 1)), np.mean(np.sum(law * losses**2, 1)), law


@pytest.mark.parametrize(
    ("shape", "loss", "graph"),
    [
        ((2, 3, 2), "zero_one", None),
        ((4, 4), "squared", "undirected"),
        ((4, 4), "absolute", "directed"),
    ],
)
def test_certified_figures_agree_with_enumeration(shape, loss, graph):
    rng = np.random.default_rng(0)
    pairs = rng.integers(shape, size=(400, len(shape)))
    values = rng.choice(LABELS if loss == "zero_one" else [*LABELS, -0.7, 0.3, 1.9], 400)
    ratings = Ratings(pairs, values, shape=shape, labels=LABELS[::-1], loss=loss, graph=graph)
    posterior = random_clustering(rng, shape, graph)
    risk, square, law = enumerated(posterior, pairs, values, loss)
    found = certify_clustering(
        posterior, ratings, bound="empirical_bernstein", shape=[9] * len(shape)
    )

    assert found.verify() and risk <= found.empirical_risk <= risk + 1e-7
    variance = (square - risk**2) * 400 / 399 / found.loss_range[1] ** 2
    assert variance <= found.statistics["variance"] <= 1.3 * variance
    sides, cells = [softmax(x, 1) for x in posterior.assignments], softmax(posterior.cells, -1)
    kl = rel_entr(cells[np.triu_indices(2)] if graph == "undirected" else cells, 1 / 3).sum()
    kl += sum(rel_entr(side, side.mean(axis=0)).sum() + log_shtarkov(2, 9) for side in sides)
    assert kl <= found.kl <= kl + 1e-9
    np.testing.assert_allclose(
        ClusterPredictor.of(posterior, ratings._scale).probabilities(pairs), law, 1e-6
    )


def test_a_rating_whose_weight_is_rounded_away_is_still_covered():
    values = np.array([-1, 0.49 * _tallies.WEIGHT_UNIT])  # the second is laid out as the label 0
    ratings = Ratings([[0, 0]] * 2, values, shape=(1, 1), labels=LABELS)
    lowest = Clustering((np.zeros((1, 1)),) * 2, np.array([[[0.0, -700, -700]]]))
    found = certify_clustering(lowest, ratings, bound="empirical_bernstein")
    assert np.mean(values + 1) <= found.empirical_risk
    assert np.var((values + 1) / 3, ddof=1) <= found.statistics["variance"]


def test_the_gradient_of_the_risk_of_a_graph(x64):
    rng = np.random.default_rng(0)
    pairs, values = rng.integers(4, size=(50, 2)), rng.uniform(-1, 2, 50)
    ratings = Ratings(pairs, values, shape=(4, 4), labels=LABELS, graph="directed")
    point, direction = (random_clustering(rng, (4, 4), "directed") for _ in range(2))

    def moved(step):
        return jax.tree.map(lambda x, dx: x + step * dx, point, direction)

    low, high = (enumerated(moved(step), pairs, values, "absolute")[0] for step in (-1e-5, 1e-5))
    slope = jax.jit(jax.grad(lambda step: gibbs_risk(moved(step), ratings)))(0.0)
    assert 3 * slope == pytest.approx((high - low) / 2e-5, rel=1e-6)


def test_sums_over_many_chunks_agree_with_numpy():
    rng = np.random.default_rng(0)
    targets, items, factor = rng.zipf(1.3, 60_000) % 900, rng.integers(7, size=60_000), np.eye(7)
    runs = _tallies.Runs.of(targets, [items], None)
    expected = np.zeros((901, 7))
    np.add.at(expected, targets, factor[items])
    assert len(runs.targets) > 1
    np.testing.assert_array_equal(runs.totals([jnp.asarray(factor)], 901), expected)


@pytest.fixture(scope="module")
def ratings():
    return Ratings(*planted.sample(), shape=planted.SHAPE, labels=planted.LABELS)


@pytest.fixture(scope="module")
def starts(ratings):
    return list(initial_clusterings(ratings, planted.CLUSTERS, restarts=2, key=jax.random.key(0)))


@pytest.mark.parametrize("learned", [False, True])
def test_block_updates_never_raise_the_trade_off(ratings, starts, learned):
    posterior, prior, values = starts[0], starts[0] if learned else None, []
    for _ in range(8):
        found = certify_clustering(posterior, ratings, prior=prior, bound="seeger")
        values.append(0.5 * ratings.n * found.empirical_risk / 4 + found.kl)
        posterior = block_updates(posterior, ratings, 0.5, prior=prior, steps=1)
    assert np.diff(values).max() < 1e-3 and values[-1] < values[0] - 20


def test_the_kl_from_a_learned_prior_is_exact(ratings, starts):
    ours, theirs = (jax.tree.leaves(jax.tree.map(np.float64, start)) for start in starts)
    kl = sum(
        rel_entr(softmax(q, -1), softmax(p, -1)).sum() for q, p in zip(ours, theirs, strict=True)
    )
    found = certify_clustering(starts[0], ratings, prior=starts[1], bound="seeger")
    assert kl <= found.kl <= kl * (1 + 1e-11)


def test_only_the_kl_bounds_of_a_fixed_prior_allow_a_subset_of_the_table(ratings, starts):
    def allows(**options):
        return "subset" in " ".join(certify_clustering(starts[0], ratings, **options).assumptions)

    assert allows(bound="seeger") and allows()
    assert not allows(bound="empirical_bernstein") and not allows(bound="seeger", prior=starts[1])


def test_optax_descends_the_bound_about_as_far_as_block_updates(ratings, starts):
    def bound(posterior):
        return certify_clustering(posterior, ratings, bound="seeger").bound

    slope = jax.jit(jax.value_and_grad(lambda posterior: objective(posterior, ratings, 0.05)))
    posterior, optimizer = starts[1], optax.sgd(300.0)
    update = jax.jit(lambda q, grads: optax.apply_updates(q, optimizer.update(grads, state)[0]))
    state = optimizer.init(posterior)
    for _ in range(300):
        posterior = update(posterior, slope(posterior)[1])
    by_blocks = bound(block_updates(starts[1], ratings, 0.5))
    assert 4 * -np.expm1(-slope(posterior)[0]) == pytest.approx(bound(posterior), rel=1e-4)
    assert bound(posterior) < by_blocks + 0.01 < bound(starts[1])


def test_no_posterior_can_certify_that_noise_is_predictable():
    rng, pairs = np.random.default_rng(1), planted.sample()[0]
    for seed in range(5):
        values = rng.choice([1, 5], len(pairs))  # every prediction has a true error of 2
        noise = Ratings(pairs, values, shape=planted.SHAPE, labels=planted.LABELS)
        start = next(initial_clusterings(noise, planted.CLUSTERS, key=jax.random.key(seed)))
        found = certify_clustering(block_updates(start, noise, 8.0), noise)
        assert found.empirical_risk < 1.95 and found.bound > 2


def test_bad_arguments_are_named(ratings, starts):
    table = {"shape": (2, 2), "labels": (1, 2)}
    with pytest.raises(ValueError, match=r"pairs\[1\] is \[0, 2\], outside the shape"):
        Ratings([[0, 0], [0, 2]], [1, 1], **table)
    with pytest.raises(TypeError, match="whole numbers"):
        Ratings([[0.5, 0]], [1], **table)
    with pytest.raises(ValueError, match="does not fit ratings of shape"):
        gibbs_risk(starts[0], Ratings([[0, 0]], [1], **table))
    with pytest.raises(ValueError, match="the prior has assignments"):
        block_updates(starts[0], ratings, 1.0, prior=Clustering((), starts[0].cells))
    with pytest.raises(ValueError, match="more than items = 5"):
        certify_clustering(starts[0], ratings, shape=(5, 20))
    with pytest.raises(ValueError, match="holds NaN"):
        certify_clustering(Clustering(starts[0].assignments, starts[0].cells * np.nan), ratings)
