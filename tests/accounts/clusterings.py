"""Clusterings of tables and graphs, and density estimates."""

import math
from functools import partial

import jax
import numpy as np
from scipy import optimize, special, stats

from accounts import DELTA, KEPT, TRAINED, Parts, account, figures, spy
from pbjax.certificates import Ledger
from pbjax.estimators import CoClustering, GraphClustering
from pbjax.models import density
from pbjax.models.coclustering import Clustering, Ratings, _training, certify_clustering

N, _rng = 600, np.random.default_rng(0)
PAIRS, STARS = _rng.integers(6, size=(N, 2)), np.arange(1, 4)
Y = np.where(_rng.random(N) < 0.9, 1 + 2 * (PAIRS.sum(axis=1) % 2), _rng.integers(1, 4, N))
EFFORT = {"delta": DELTA, "restarts": 1, "steps": 8, "labels": (1, 2, 3)}
CHANCE = {"groups": "independent"}
POWERS = {"zero_one": 0, "absolute": 1, "squared": 2}


def shtarkov(symbols, n):
    """The summed maximum likelihoods, as a coefficient in a power of the series Σ kᵏe⁻ᵏzᵏ/k!."""
    k = np.arange(n + 1)
    series = np.exp(special.xlogy(k, k) - k - special.gammaln(k + 1))
    return np.polynomial.polynomial.polypow(series, symbols)[n] / series[n]


def clustering_kl(rows):
    information = special.rel_entr(rows, rows.mean(axis=0)).sum()
    return information + math.log(shtarkov(rows.shape[1], len(rows)))


def largest_mean(shares, losses, radius):
    """That of the losses, over the laws within this KL of their shares."""

    def dual(top):
        return top - math.exp(shares @ np.log(top - losses) - radius)

    ends = losses.max(), losses.max() + 100
    return optimize.minimize_scalar(dual, bounds=ends, options={"xatol": 1e-10}).fun


def gibbs(sides, cells, kl, delta, *, power=1, rows=(PAIRS, Y), bound="kl_variance", factor=1):
    """The figures of the bound. A loop's two ends are in one cluster."""
    pairs, y = rows
    chances = np.einsum("ra,rb,abl->rl", sides[0][pairs[:, 0]], sides[-1][pairs[:, 1]], cells)
    if len(sides) == 1:
        loops = pairs[:, 0] == pairs[:, 1]
        chances[loops] = sides[0][pairs[loops, 0]] @ np.diagonal(cells).T
    losses, n = (abs(STARS - y[:, None]) / 2) ** power * (y[:, None] != STARS), len(y)
    risk, square = (np.sum(chances * losses**k) / n for k in (1, 2))
    given = {"delta": delta, "factor": factor, "loss_range": (0, 2**power)}
    expect = partial(figures, n=n, risk=risk * 2**power, kl=kl, **given)
    return expect(bound, variance=(square - risk**2) * n / (n - 1)) if power else expect("seeger")


def combinatorial_kl(sides, cells, *, is_symmetric=False):
    of_cells = special.rel_entr(cells, 1 / len(STARS)).sum(axis=-1)
    return sum(map(clustering_kl, sides)) + np.sum(np.triu(of_cells) if is_symmetric else of_cells)


@account("certify_clustering")
def given_clustering(patch):
    logits = (3 * np.eye(2)[np.arange(6) % 2],) * 2, 3 * np.eye(3)[[[0, 2], [2, 0]]]
    ratings = Ratings(PAIRS, Y, shape=(6, 6), labels=(1, 2, 3))
    found = certify_clustering(Clustering(*logits), ratings, delta=DELTA, choices={"mine": 4})
    sides, cells = jax.tree.map(partial(special.softmax, axis=-1), logits)
    yield found, gibbs(sides, cells, combinatorial_kl(sides, cells), DELTA / 4)


@account(r"(Co|Graph)Clustering\((?!prior='learned').*")
def clustering(patch):
    for kind, options, share, own in [
        (CoClustering, {"predictor": "median", "beta": "validation"}, DELTA, {"factor": 2}),
        (CoClustering, {"choose_clusters": True}, DELTA / 4, {}),
        (CoClustering, {"loss": "squared", "bound": "empirical_bernstein"}, DELTA, {}),
        (GraphClustering, {"loss": "squared"}, DELTA, {}),
        (GraphClustering, {"loss": "absolute", "directed": True, "predictor": "gibbs"}, DELTA, {}),
    ]:
        is_table = kind is CoClustering
        size = (
            {"n_clusters": (2, 2), "shape": (6, 6)} if is_table else {"n_clusters": 2, "n_nodes": 6}
        )
        model = kind(**size, **options, **EFFORT).fit(PAIRS, Y, **CHANCE)
        sides, cells = model.assignments_, model.cells_
        own |= {"bound": options.get("bound", "kl_variance")}
        kl = combinatorial_kl(sides, cells, is_symmetric=not (is_table or model.directed))
        yield model.certificate_, gibbs(sides, cells, kl, share, power=POWERS[model.loss], **own)


@account(r"(holdout_ of )?(Co|Graph)Clustering\(prior='learned'.*")
def learned_clustering(patch):
    splits, priors = spy(patch, _training, "_split"), spy(patch, _training.Training, "_learn_prior")

    def fit(**options):
        splits.clear()
        model = CoClustering((2, 2), shape=(6, 6), prior="learned", **options, **EFFORT).fit(
            PAIRS, Y, **CHANCE
        )
        unseen = splits[0][1]._rows.index
        return model, PAIRS[unseen], Y[unseen]

    model, pairs, y = fit(loss="zero_one")
    wrong = np.mean(model.predict(pairs) != y)
    yield model.certificate_, figures("test_set", N // 4, wrong, delta=KEPT)
    model, pairs, y = fit()
    losses, stake = abs(model.predict(pairs) - y) / 2, model.holdout_.parameters["lam"]
    curvature = np.mean(np.log1p(-stake * losses) + stake * losses) / (math.log1p(-stake) + stake)
    for found, share in ((model.certificate_, KEPT), (model.holdout_, DELTA)):
        yield (
            found,
            figures("fixed_stake", N // 4, 2 * losses.mean(), delta=share, curvature=curvature),
        )

    honest = Ledger.keeping_prior  # The prior is kept unless it has next to none of δ.
    patch.setattr(Ledger, "keeping_prior", lambda own: (Ledger.of(1e-200), honest(own)[1]))
    for loss, own in {"absolute": {}, "zero_one": {"factor": 2}}.items():
        model, *rows = fit(loss=loss)
        before = (special.softmax(np.float64(x), axis=-1) for x in jax.tree.leaves(priors[-1][0]))
        after = (*model.assignments_, model.cells_)
        kl = sum(special.rel_entr(q, p).sum() for q, p in zip(after, before, strict=True))
        expected = gibbs(after[:2], after[2], kl, TRAINED, power=POWERS[loss], rows=rows, **own)
        yield model.certificate_, expected


@account("fit_grid_density")
def grid_density(patch):
    pairs, key = np.c_[PAIRS[:, 0], (PAIRS[:, 0] + (Y == 2)) % 2], jax.random.key(0)
    given = {"delta": DELTA, "choices": {"n_clusters": 5}, "restarts": 1, "steps": 5}
    found = density.fit_grid_density(pairs, key=key, shape=(6, 2), n_clusters=(2, 2), **given)

    def term(shares, ratios, kl=0):
        shares, losses = shares.ravel(), -np.log(ratios).ravel()
        bound = largest_mean(
            shares, losses, (kl + math.log(shtarkov(len(shares), N) * 15 / DELTA)) / N
        )
        return figures("finite_alphabet", N, shares @ losses, kl, delta=DELTA / 15, bound=bound)

    rows, columns = (side[x] for side, x in zip(found.assignments, pairs.T, strict=True))
    terms = [*map(term, (np.bincount(x) / N for x in pairs.T), found.marginals)]
    terms.append(term(rows.T @ columns / N, found.lift, sum(map(clustering_kl, found.assignments))))
    yield found.certificate, Parts(dict.fromkeys(found.certificate.parts, terms))


@account("certify_kde.*")
def kernel_density(patch):
    X, centres = np.random.default_rng(0).normal(size=200), np.linspace(-2, 2, 6)
    certify = partial(density.certify_kde, X, 0.5, width=1, delta=DELTA, choices={"width": 3})

    def bumps(points, blur):
        """Each unit bump's mean over the rows, under normal noise of this variance."""
        return stats.norm.pdf(points[:, None], X, math.sqrt(1 + blur)).mean(1) * math.sqrt(
            2 * math.pi
        )

    distance = math.sqrt(np.mean(bumps(X, 0) - 2 * bumps(X, 0.25) + bumps(X, 0.5)))
    yield certify(), figures("mmd", 200, distance, delta=DELTA / 3, loss_range=(0, math.sqrt(2)))
    errors, expect = (
        abs(bumps(centres, 0) - bumps(centres, 0.25)),
        partial(figures, delta=DELTA / 3),
    )
    yield certify(centres=centres), expect("discrepancy", 200, errors.max(), math.log(6))
    found = certify(centres=centres, weights=[1, 1, 0, 0, 0, 0])
    yield found, expect("discrepancy", 200, errors[:2].mean(), math.log(3))
