"""Majority votes: ensembles, Dirichlet weights, boosting, MinCq and sample compression."""

import itertools
from types import SimpleNamespace

import numpy as np
from scipy import optimize, special
from sklearn.ensemble import RandomForestClassifier

from accounts import DELTA, account, blobs, figures, shuffling
from accounts.problems import dirichlet_kl
from pbjax import Problem, estimators
from pbjax.models.vote import certify_dirichlet, certify_ensemble

N, _rng = 1500, np.random.default_rng(0)
X, Y = blobs(N, noise=0.4)
SLIPS = _rng.random((N, 4)) < [0.03, 0.05, 0.1, 0.4]
VOTES, GROUPS = Y[:, None] ^ SLIPS, np.arange(N) // 2
THREE = (Y[:, None] + SLIPS * _rng.integers(1, 3, SLIPS.shape)) % 3
GIVEN = {"delta": DELTA, "choices": {"mine": 4}}


def _moments(vote, bound, votes, unseen, rows_in_group=1):
    """A voter counts on the rows that it never saw, and a pair on those that neither saw."""
    w, wrong = vote.weights, (votes != Y[:, None]) & unseen
    shared = np.einsum("ri,rj->ij", 1 * unseen, 1 * unseen)
    both, is_same = wrong[:, None] & wrong[..., None], votes[:, None] == votes[..., None]
    differ = ~is_same & unseen[:, None] & unseen[..., None]
    tandem, same, disagreement = (
        w @ (x.sum(axis=0) / shared) @ w for x in (both, both & is_same, differ)
    )
    n, pairs = np.diag(shared).min() // rows_in_group, shared.min() // rows_in_group
    risk, own = w @ (wrong.sum(axis=0) / np.diag(shared)), {}
    if bound == "tandem":
        n, risk = pairs, (tandem + same) / 2
    elif bound != "first_order":
        own = {"pairs": pairs} | (
            {"disagreement": disagreement} if bound == "c_bound" else {"tandem": tandem}
        )
    kl = special.rel_entr(w, 1 / len(w)).sum()
    return vote.certificate, figures(bound, n, risk, kl, delta=DELTA / 4, **own)


@account("certify_ensemble.*")
def ensembles(patch):
    forest = RandomForestClassifier(4, max_samples=0.3, max_depth=2, random_state=0).fit(X, Y)
    votes = np.column_stack([tree.predict(X) for tree in forest.estimators_])
    unseen = np.column_stack([~np.isin(range(N), bag) for bag in forest.estimators_samples_])
    for bound in ("tandem", "chebyshev_cantelli", "first_order", "c_bound"):
        yield _moments(certify_ensemble(forest, X, Y, bound=bound, **GIVEN), bound, votes, unseen)
    voters = [lambda X, k=k: X[:, k] for k in range(4)]
    vote = certify_ensemble(voters, THREE, Y, groups=GROUPS, **GIVEN)
    yield _moments(vote, "tandem", THREE, np.ones((N, 4), bool), rows_in_group=2)


def _dirichlet(posterior, votes, y, n, totals, margins, share, classes=2):
    """The figures under each prior and margin, with the rivals pooled or met singly."""
    alpha, expected = np.exp(np.float64(posterior.log_concentration)), []
    right, rivals = (
        (votes == y[:, None]) @ alpha,
        [(votes == (y[:, None] + k) % 3) @ alpha for k in (1, 2)],
    )
    ways = {2} if margins is None else {2, classes}
    share /= len(totals) * len(margins or [0]) * len(ways)
    for total, margin, way in itertools.product(totals, margins or [0], ways):
        misses = special.betainc(right, sum(rivals), 0.5 + margin)
        if way > 2:
            misses = np.minimum(misses, special.betainc(right, rivals, 0.5 + margin).sum(axis=0))
        own = {"margin": margin, "classes": way, "concentration": alpha.sum()} if margins else {}
        theorem = "dirichlet_margin" if margins else "seeger"
        expected.append(
            figures(theorem, n, misses.mean(), dirichlet_kl(alpha, total), delta=share, **own)
        )
    return expected


def _untrained(patch):
    """Weight voters by accuracy: training takes long to compile, and no account depends on it."""

    def trained(problem, at, start, **_):
        votes, y = problem._rows.data
        weights = special.softmax(10 * np.mean(votes == y[:, None], axis=0))
        return SimpleNamespace(params=(np.log(60 * weights + 0.1), start[1]), value=1.0, trace=[])

    patch.setattr(Problem, "_train", trained)


@account("certify_dirichlet.*")
def dirichlet(patch):
    _untrained(patch)
    given = {"concentration": [4, 16], "groups": GROUPS, **GIVEN}
    vote = certify_dirichlet("precomputed", VOTES, Y, predictor="gibbs", **given)
    yield vote.certificate, _dirichlet(vote.posterior, VOTES, Y, N // 2, [4, 16], None, DELTA / 4)
    margins = [0.05, 0.1, 0.2]
    vote = certify_dirichlet("precomputed", THREE, Y, margin=margins, classes=range(3), **given)
    yield (
        vote.certificate,
        _dirichlet(vote.posterior, THREE, Y, N // 2, [4, 16], margins, DELTA / 4, 3),
    )


@account("DirichletStumpsClassifier.*")
def stumps(patch):
    _untrained(patch)
    order, totals = shuffling(patch), 4.0 ** np.arange(9)
    listed = [float(f"{0.4 * 2 ** (-k / 2):.2g}") for k in range(16)]
    for predictor, margins in {"gibbs": None, "deterministic": listed}.items():
        model = estimators.DirichletStumpsClassifier(predictor=predictor, delta=DELTA).fit(X, Y)
        rows = order()[N // 10 :]
        says = model._voters(model._inputs(X[rows])) > 0
        votes = 1 * np.c_[says, ~says]
        yield (
            model.certificate_,
            _dirichlet(model.posterior_, votes, Y[rows], len(rows), totals, margins, DELTA),
        )


def _signed_kl(weights):
    """The least KL of any posterior with these signed weights, which a training comes close to."""
    product = optimize.brentq(lambda c: np.sqrt(weights**2 + 4 * c).sum() - 1, 0, 1, xtol=1e-30)
    sums = np.sqrt(weights**2 + 4 * product)
    return special.rel_entr(np.r_[sums + weights, sums - weights] / 2, 0.5 / len(weights)).sum()


def _margin_loss(model, margins, name, share, **own):
    kl = 0 if getattr(model, "aligned", False) else _signed_kl(model.weights_)
    loss = {"quadratic": lambda x: (1 - x) ** 2, "exponential": lambda x: np.exp(-x)}[name]
    given = {"delta": share / 2, "slack": {"kl": 0.1 * kl}, **own}
    return model.certificate_, [
        figures(
            f"{name}_loss", len(margins), loss(margins / gamma).mean(), kl, gamma=gamma, **given
        )
        for gamma in (0.5, 1)
    ]


@account("KLBoostClassifier.*", "MinCqClassifier.*", "SampleCompressionClassifier.*")
def weighted_votes(patch):
    order, given = shuffling(patch), {"gamma": [0.5, 1], "delta": DELTA}

    def fit(model, inputs, reserved=0, **groups):
        model.fit(inputs, Y, **groups)
        return model, ((2 * Y - 1) * model.decision_function(inputs))[order()[reserved:]]

    yield _margin_loss(*fit(estimators.KLBoostClassifier(**given), X, N // 10), "quadratic", DELTA)
    model = estimators.KLBoostClassifier(loss="exponential", voters="precomputed", **given)
    yield _margin_loss(*fit(model, 2 * VOTES - 1, groups="independent"), "exponential", DELTA)
    for aligned in (False, True):
        model = estimators.SampleCompressionClassifier(aligned=aligned, **given)
        yield _margin_loss(*fit(model, X, N // 10), "quadratic", DELTA / 3, size=1)

    model = estimators.MinCqClassifier(voters="precomputed", delta=DELTA)
    model, margins = fit(model, 2 * VOTES - 1, groups="independent")
    kl = special.rel_entr((1 / 4 + np.outer([1, -1], model.weights_)).clip(0) / 2, 1 / 8).sum()
    disagreement = (1 - np.mean(margins**2)) / 2
    yield (
        model.certificate_,
        figures("aligned_c_bound", N, (1 - margins.mean()) / 2, kl, disagreement=disagreement),
    )
