import pickle

import jax
import numpy as np
import pandas as pd
import planted
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import adjusted_rand_score

from pbjax.estimators import CoClustering, GraphClustering, PACBayesClassifier
from pbjax.models.coclustering import Ratings, certify_clustering, initial_clusterings
from pbjax.models.coclustering._training import Training

PAIRS, RATINGS = planted.sample()
BAYES = planted.true_error(planted.BLOCKS[planted.GRID[:, 0] % 3, planted.GRID[:, 1] % 2])


def estimator(**settings):
    usual = {"shape": planted.SHAPE, "restarts": 2, "steps": 10, "random_state": 0}
    return CoClustering(planted.CLUSTERS, **usual | settings)


@pytest.fixture(scope="module")
def named():
    return pd.DataFrame({"user": [f"u{k}" for k in PAIRS[:, 0]], "film": 7 * PAIRS[:, 1] - 9})


@pytest.fixture(scope="module")
def learned(named):
    return estimator(prior="learned").fit(named, RATINGS)


@pytest.mark.parametrize("beta", ["bound", "validation", 2])
def test_planted_blocks_are_found_and_their_error_is_covered(beta):
    model = estimator(beta=beta).fit(PAIRS, RATINGS)
    error, certificate = planted.true_error(model.predict(planted.GRID)), model.certificate_
    assert error < BAYES + 0.02 and error < certificate.bound < BAYES + 0.4
    assert certificate.verify() and certificate.theorem == "kl_variance"
    assert certificate.ledger.choices == {}
    assert (certificate.n, certificate.predictor) == (planted.N, "mean")
    for items, rows, k in zip(model.items_, model.assignments_, planted.CLUSTERS, strict=True):
        assert adjusted_rand_score(items % k, rows.argmax(axis=1)) == 1
    assert model.score(PAIRS, RATINGS) == pytest.approx(-abs(model.predict(PAIRS) - RATINGS).mean())


def test_each_predictor_does_what_its_certificate_is_about():
    noise = np.random.default_rng(1).choice([1, 2, 5, 5], planted.N)
    gibbs, median = (
        estimator(predictor=name, beta=0.5).fit(PAIRS, noise) for name in ("gibbs", "median")
    )
    chances = gibbs.predict_proba(PAIRS)
    expected = np.sum(chances * abs(noise[:, None] - gibbs.scale_), axis=1).mean()
    assert gibbs.certificate_.empirical_risk == pytest.approx(expected, abs=1e-7)
    draws = gibbs.predict(np.tile(PAIRS[:1], (40_000, 1)))
    np.testing.assert_allclose(np.bincount(draws, minlength=6)[1:] / 40_000, chances[0], atol=0.02)
    middles = [
        np.quantile(gibbs.scale_, 0.5, weights=w, method="inverted_cdf") for w in chances[:99]
    ]
    assert chances.max(axis=1).min() < 0.9 and median.predict(PAIRS[:99]).tolist() == middles
    assert median.certificate_.bound == pytest.approx(min(4, 2 * gibbs.certificate_.bound))
    assert median.certificate_.verify()


def test_a_learned_prior_is_certified_on_the_other_entries(learned):
    grid = [(f"u{row}", 7 * column - 9) for row, column in planted.GRID]
    certificate = learned.certificate_
    assert planted.true_error(learned.predict(grid)) < certificate.bound <= learned.untrained_bound_
    assert certificate.n == learned.holdout_.n == planted.N // 4 and certificate.kl < 5
    assert certificate.verify() and learned.holdout_.verify()


def test_the_prior_cannot_tell_what_the_other_entries_hold(fixed_split, monkeypatch):
    seen, certify = [], Training._certify

    def spy(training, posterior, block, prior, ledger):
        seen.extend([(prior, block)] * (prior is not None))
        return certify(training, posterior, block, prior, ledger)

    monkeypatch.setattr(Training, "_certify", spy)
    estimator(prior="learned").fit(PAIRS, RATINGS)
    aside = np.isin(np.arange(planted.N), seen[0][1]._rows.index)
    estimator(prior="learned").fit(PAIRS // (1 + aside[:, None]), np.where(aside, 1, RATINGS))
    (first, block), (second, changed) = seen[0], seen[-1]
    assert block.n == planted.N // 4 and not changed._values.any()
    np.testing.assert_array_equal(first.cells, second.cells)
    np.testing.assert_array_equal(first.assignments[0], second.assignments[0])


def test_unseen_items_count_as_typical_ones_and_cost_only_a_logarithm():
    small, huge = (estimator(shape=s, beta=2).fit(PAIRS, RATINGS) for s in (planted.SHAPE, None))
    column = huge.predict(planted.GRID[planted.GRID[:, 1] == 0])
    assert huge.predict([(99, 0)]) == pytest.approx(column.mean())
    assert huge.predict([(99, -5)]) == pytest.approx(huge.predict(planted.GRID).mean())
    extra = np.log(1e9 / 30) + np.log(1e9 / 20) / 2
    assert huge.certificate_.kl - small.certificate_.kl == pytest.approx(extra, abs=0.6)
    with pytest.warns(UserWarning, match="are the columns in order"):
        huge.predict(planted.GRID + 1000)


def test_communities_are_found_in_a_graph_with_text_labels():
    rng = np.random.default_rng(0)
    edges = rng.integers(30, size=(2000, 2))
    is_inside = edges[:, 0] % 3 == edges[:, 1] % 3
    kinds = np.where(is_inside ^ (rng.random(2000) < 0.1), "friend", "foe")
    settings = {"labels": ["friend", "foe"], "loss": "zero_one", "restarts": 1, "random_state": 0}
    model = GraphClustering(3, n_nodes=30, beta=5, **settings).fit(edges, kinds)
    assert adjusted_rand_score(model.items_[0] % 3, model.assignments_[0].argmax(axis=1)) == 1
    assert model.predict([(0, 3), (0, 1), (77, 77), (77, 78)]).tolist() == ["friend", "foe"] * 2
    np.testing.assert_allclose(model.predict_proba(edges), model.predict_proba(edges[:, ::-1]))
    assert model.certificate_.factor == 2 and 0.2 < model.certificate_.bound < 0.4
    assert model.certificate_.verify() and not model.certificate_.ledger.choices

    noise = rng.choice(["friend", "foe"], 2000)  # where all nodes moving at once would oscillate
    fits = (model.set_params(steps=k).fit(edges, noise) for k in range(1, 9))
    values = [5 * 2000 * fit.certificate_.empirical_risk + fit.certificate_.kl for fit in fits]
    assert np.diff(values).max() < 1e-2 and values[-1] < values[0] - 10


def test_a_saved_model_is_the_same_and_others_are_refused(learned, named, tmp_path):
    learned.save(path := tmp_path / "model.pbjax")
    for copy in (CoClustering.load(path), pickle.loads(pickle.dumps(learned))):
        np.testing.assert_array_equal(copy.predict(named), learned.predict(named))
        assert (copy.certificate_, copy.holdout_) == (learned.certificate_, learned.holdout_)
    assert clone(CoClustering.load(path)).prior == "learned"
    for cls, cause in [(GraphClustering, "its settings"), (PACBayesClassifier, "pbjax clustering")]:
        with pytest.raises(ValueError, match=cause):
            cls.load(path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ValueError, match="damaged"):
        CoClustering.load(path)


def test_the_frozen_model_still_predicts_the_planted_blocks(frozen):
    model = CoClustering.load(frozen / "clustering-v1.pbjax")
    pairs = [(f"u{row}", f"f{column}") for row in range(3) for column in range(2)]
    np.testing.assert_allclose(model.predict(pairs), planted.BLOCKS.ravel(), atol=1e-3)
    assert model.certificate_.verify() and model.holdout_.verify()


@pytest.mark.parametrize(
    ("settings", "pairs", "ratings", "message"),
    [
        ({"shape": (29, 20)}, PAIRS, RATINGS, r"\(30, 20\) different items, but \(29, 20\)"),
        ({"shape": (30,)}, PAIRS, RATINGS, "shape needs a number for each of 2 axes"),
        ({"n_clusters": (0, 2)}, PAIRS, RATINGS, "n_clusters must be"),
        ({"n_clusters": (9999, 9999)}, PAIRS, RATINGS, "too many cells"),
        ({"labels": (1, 1, 5)}, PAIRS, RATINGS, "different values"),
        ({"labels": ("a", "b")}, PAIRS, RATINGS, "labels must be numbers"),
        ({"beta": "best"}, PAIRS, RATINGS, "beta, if it is no number"),
        ({"beta": 0}, PAIRS, RATINGS, "beta must be positive"),
        ({"loss": "zero_one", "predictor": "mean"}, PAIRS, RATINGS, "predictor must be one of"),
        ({"loss": "zero_one"}, [(0, 0)], [1.5], "1.5 is not among the labels"),
        ({"prior": "learned"}, [(0, 0)], [1], "too few entries"),
        ({}, PAIRS, RATINGS + 1, "ratings must be in the range of labels"),
        ({}, PAIRS, RATINGS[1:], "one value for each of the 2400"),
        ({}, [(0, 0)], [np.nan], "ratings is missing"),
        ({}, [(0, None)], [1], "column 1 of pairs is missing"),
        ({}, [(0, 0), ("a", 0)], [1, 1], "all text, or all whole numbers"),
        ({}, [(0.5, 0)], [1], "all text, or all whole numbers"),
        ({}, PAIRS[:0], RATINGS[:0], "a row of 2 identifiers"),
    ],
)
def test_bad_input_is_named(settings, pairs, ratings, message):
    with pytest.raises(ValueError, match=message):
        estimator().set_params(**settings).fit(pairs, ratings)


def test_predict_needs_a_fit_and_identifiers_of_the_same_kind(learned):
    with pytest.raises(NotFittedError):
        estimator().predict(PAIRS)
    with pytest.raises(ValueError, match="the model knows ones like 'u0'"):
        learned.predict(PAIRS)


def test_the_plot_shows_the_blocks_in_one_piece_each():
    from matplotlib.figure import Figure

    from pbjax.plot import reordered

    model = estimator(beta=2).fit(PAIRS, RATINGS)
    clean = planted.BLOCKS[planted.GRID[:, 0] % 3, planted.GRID[:, 1] % 2]
    ax = reordered(model, planted.GRID, clean, ax=Figure().subplots())
    image = np.asarray(ax.images[0].get_array())
    np.testing.assert_array_equal(image, np.kron(image[::10, ::10], np.ones((10, 10))))
    rows = [int(label.get_text()) for label in ax.get_yticklabels()]
    columns = [int(label.get_text()) for label in ax.get_xticklabels()]
    np.testing.assert_array_equal(image, clean.reshape(planted.SHAPE)[np.ix_(rows, columns)])
    assert len(ax.lines) == 3


@pytest.mark.parametrize("copies", [2, 3, 4])
def test_copied_entries_are_refused(copies):
    with pytest.raises(ValueError, match="not independent draws"):
        estimator().fit(np.tile(PAIRS, (copies, 1)), np.tile(RATINGS, copies))


@pytest.mark.parametrize("prior", ["combinatorial", "learned"])
def test_copies_in_a_sparse_table_prove_nothing(prior):
    """The ratings are coin tosses, so every predictor's mean error is 2."""
    rng = np.random.default_rng(0)
    pairs, ratings = rng.integers(60, size=(150, 2)), rng.choice([1, 5], 150)
    copies = np.repeat(np.arange(150), rng.integers(1, 4 if prior == "learned" else 30, 150))
    model = estimator(shape=(60, 60), prior=prior, restarts=1, beta="bound")
    found = model.fit(pairs[copies], ratings[copies]).certificate_
    assert found.bound > 2 and found.n <= (38 if prior == "learned" else 150) and found.verify()
    vouched = model.fit(pairs[copies], ratings[copies], groups="independent").certificate_
    assert vouched.n >= len(copies) / 4 and vouched.bound < found.bound


def certified_graph(pairs, weights, labels=(0, 0.5, 1)):
    entries = Ratings(pairs, weights, shape=(40, 40), labels=labels, graph="undirected")
    (start,) = initial_clusterings(entries, (1, 1), restarts=1, key=jax.random.key(0))
    return certify_clustering(start, entries)


def test_a_mirrored_edge_counts_once():
    pairs = np.random.default_rng(0).permutation(np.argwhere(np.tri(40, k=-1)))[:200]
    weights = np.arange(200) % 2
    assert certified_graph(np.r_[pairs, pairs[:, ::-1]], np.r_[weights, weights]).n == 200


def test_a_graph_of_edges_only_is_refused():
    every = np.random.default_rng(0).permutation(np.argwhere(np.tri(40, k=-1)))
    weights = np.linspace(0.2, 1, len(every))
    with pytest.raises(ValueError, match="whatever their weight"):
        GraphClustering().fit(every[:200], weights[:200])
    with pytest.raises(ValueError, match="whatever their weight"):
        certified_graph(every[:200], np.ones(200), labels=(-1, 1))
    assert certified_graph(every[:200], weights[:200], labels=(0.1, 0.5, 1)).n == 200
    assert certified_graph(every, weights).n == len(every)


@pytest.mark.parametrize("n", [200, 1000, 30_000])
def test_chance_repeats_keep_their_one_bound(n):
    pairs = np.sort(np.random.default_rng(n).integers(40, size=(n, 2)), axis=1)
    found = certified_graph(pairs, (pairs.prod(axis=1) / 39**2) ** 0.5)
    assert found.n == n and "looser" not in " ".join(found.assumptions)


def test_named_columns_are_matched_by_name_even_after_loading(learned, named, tmp_path):
    learned.save(tmp_path / "model")
    model = CoClustering.load(tmp_path / "model")
    assert abs(model.predict(named[["film", "user"]]) - RATINGS).mean() < BAYES + 0.1
    with pytest.raises(ValueError, match="lacks the column 'film'"):
        model.predict(named.rename(columns={"film": "book"}))


@pytest.mark.slow
def test_the_bound_finds_the_planted_numbers_of_clusters_and_pays_for_the_choice():
    rng = np.random.default_rng(0)
    pairs = rng.integers((30, 20), size=(2400, 2))
    ratings = np.array([[1, 5], [5, 1], [3, 3]])[pairs[:, 0] % 3, pairs[:, 1] % 2]
    given = {"shape": (1000, 1000), "restarts": 2, "bound": "seeger"}
    chosen = CoClustering((7, 5), choose_clusters=True, **given).fit(pairs, ratings)
    assert chosen.n_clusters_ == (3, 2) and chosen.certificate_.ledger.choices == {"n_clusters": 35}
    assert (
        chosen.certificate_.bound
        < CoClustering((7, 5), **given).fit(pairs, ratings).certificate_.bound
    )
    assert chosen.certificate_.verify() and abs(chosen.predict(pairs) - ratings).mean() < 0.05
    with pytest.raises(ValueError, match="choose_clusters needs"):
        chosen.set_params(prior="learned").fit(pairs, ratings)


@pytest.mark.slow
def test_a_graph_has_one_number_of_clusters_to_choose():
    pairs = np.random.default_rng(0).permutation(np.argwhere(np.tri(40)))[:700]
    model = GraphClustering(5, n_nodes=40, choose_clusters=True, restarts=2)
    model.fit(pairs, 1.0 * (pairs[:, 0] % 2 == pairs[:, 1] % 2))
    assert model.n_clusters_ == (2, 2) and model.certificate_.ledger.choices["n_clusters"] == 5
