"""SVMs on their training rows, selection by the bound, kernel ridge and ranking."""

import math

import numpy as np
from scipy.special import ndtr
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

from accounts import DELTA, account, at_margin, blobs, figures, normal_mean, shuffling
from accounts.problems import normal_kl
from pbjax.models.linear import certify_svm, kernel_ranker, kernel_ridge, svm_grid
from pbjax.models.linear._predictors import ListSearch

N, MU, MARGINS = 120, 4.0, [0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3]
X, Y = blobs(N, noise=0.3)
SIGNS, CORNERS = 2 * Y - 1, np.array([[0.0, 0], [1, 0], [0, 1]])
GIVEN = {"delta": DELTA, "choices": {"mine": 4}}


def _unsearched(patch):
    def best(search, _):
        lists = {**search.charged, **search.free}
        at = {name: float(values[len(values) // 3]) for name, values in lists.items()}
        return at | {name: x for name, x in {"mu": MU, "noise": 0.125}.items() if name in at}

    patch.setattr(ListSearch, "best", best)


def _svm(found, scores, square, bias, diagonal, intercepts, share):
    """The figures for each intercept, of a mean whose length is `MU`."""
    (margin, factor), expected = at_margin(found, MARGINS), []
    share /= len(intercepts) * (1 if found.predictor == "gibbs" else len(MARGINS))
    for beta in intercepts:
        units = scores / np.sqrt((square + (bias / beta) ** 2) * (diagonal + beta**2))
        risk = ndtr(margin - MU * SIGNS * units).mean()
        expected.append(figures("seeger", N, risk, MU**2 / 2, delta=share, factor=factor))
    return found, expected


@account("certify_svm.*")
def fitted_svm(patch):
    _unsearched(patch)
    search = GridSearchCV(SVC(), {"gamma": [0.1, 0.3, 1], "C": [0.1, 1]}, cv=2).fit(X, Y)
    svm = search.best_estimator_
    square = (
        svm.dual_coef_[0] @ rbf_kernel(svm.support_vectors_, gamma=svm.gamma) @ svm.dual_coef_[0]
    )
    own = svm.decision_function(X), square, svm.intercept_[0], 1, 2.0 ** np.arange(-3, 1)
    yield _svm(certify_svm(search, X, Y, **GIVEN), *own, DELTA / 4 / 3)
    yield _svm(certify_svm(svm, X, Y, predictor="gibbs", **GIVEN), *own, DELTA / 4)
    model = LogisticRegression().fit(X, Y)
    own = (
        model.decision_function(X),
        np.sum(model.coef_**2),
        model.intercept_[0],
        np.sum(X**2, axis=1),
    )
    yield _svm(certify_svm(model, X, Y, **GIVEN), *own, 2.0 ** np.arange(-4, 11, 2), DELTA / 4)


def _weights(score, at):
    """Those of a linear score, on the features (x/σ, β)."""
    bias, *slopes = score(CORNERS)
    return np.append(at["sigma"] * (slopes - bias), bias / at["intercept"])


@account(r"svm_grid\(.*")
def selected_svm(patch):
    _unsearched(patch)
    order = shuffling(patch)
    learned, gibbs = {"prior": "learned", "eta": [1, 2, 9]}, {"predictor": "gibbs"}
    # The last number is that of the candidates, beside the 2 widths and the 2 intercepts.
    for learner, options, more in [
        ("svm", {}, 8),
        ("svm", {"unlabelled": 50, **gibbs}, 1),
        ("svm", {"prior": "expectation", "eta": [1, 2, 3], "radius": 3, **gibbs}, 2 * 3),
        ("eta-prior-svm", {"tau": [2, 50], **learned}, 2 * 3 * 2 * 8),
        ("prior-svm", learned | gibbs, 2 * 3),
        ("probit", learned | gibbs, 2 * 3),
        ("kl", gibbs, 1),
    ]:
        lists = {"sigma": [1, 2], "C": None if learner == "kl" else [1, 10], "restarts": 1}
        grid = svm_grid(X, Y, learner=learner, kernel="linear", **lists)
        rows, model = order(), grid.select(**options, **GIVEN)
        at, share = model.settings, DELTA / (4 * 2 * 2 * more)
        w, features = (
            _weights(model.decision_function, at),
            np.c_[X / at["sigma"], np.full(N, at["intercept"])],
        )
        kl = w @ w / 2
        if options.get("prior") == "learned":
            priors, rows = (
                grid._learner.priors.expansions[[1, 2].index(at["sigma"])],
                rows[N // 2 :],
            )
            u = _weights(
                priors.pick([1, 10].index(at["C"]), [0.125, 0.5].index(at["intercept"])).scores, at
            )
            u /= np.linalg.norm(u)
            kl = normal_kl(
                w - at["eta"] * u, np.eye(3), np.eye(3) + (at["tau"] - 1) * np.outer(u, u)
            )
        elif (
            options.get("prior") == "expectation"
        ):  # its mean's half of δ goes to the kernels alone
            error = (
                np.hypot(3, at["intercept"])
                * (1 + math.sqrt(-2 * math.log(DELTA / 2 / 16)))
                / N**0.5
            )
            kl = (np.linalg.norm(w - at["eta"] * SIGNS @ features / N) + at["eta"] * error) ** 2 / 2
        margin, factor = at_margin(model.certificate, MARGINS)
        risk = ndtr(margin - SIGNS * (features @ w) / np.linalg.norm(features, axis=1))[rows].mean()
        theorem = "transductive" if "unlabelled" in options else "seeger"
        yield model.certificate, figures(theorem, len(rows), risk, kl, delta=share, factor=factor)


@account("kernel_ridge.*")
def ridge(patch):
    _unsearched(patch)
    for predictor in ("deterministic", "gibbs"):
        model = kernel_ridge(
            X, Y, target_range=(-0.5, 1.5), sigma=[1, 2], predictor=predictor, **GIVEN
        )
        mean, sigma, noise = model._mean, model.settings["sigma"], model.settings["noise"]
        square = (
            mean.coefficients @ rbf_kernel(mean.landmarks, gamma=0.5 / sigma**2) @ mean.coefficients
        )
        kl = (square + (mean.bias - 0.5) ** 2) / (2 * noise**2)

        def loss(residuals, noise=noise):
            return normal_mean(
                lambda z: np.minimum(4, np.add.outer(residuals, 2**0.5 * noise * z) ** 2)
            )

        risk, factor = (
            loss(model.decision_function(X) - Y).mean(),
            1 if predictor == "gibbs" else 4 / loss(2),
        )
        given = {"delta": DELTA / (4 * 2 * 9), "factor": factor, "loss_range": (0, 4)}
        yield model.certificate, figures("seeger", N, risk, kl, **given)


@account("kernel_ranker.*")
def ranker(patch):
    differences = (X[Y == 1, None] - X[Y == 0]).reshape(-1, 2)
    for predictor, margins in {"deterministic": 8, "gibbs": 1}.items():
        model = kernel_ranker(X, Y, kernel="linear", sigma=[1, 2], predictor=predictor, **GIVEN)
        w = model.settings["sigma"] * model.decision_function(np.eye(2))
        margin, factor = at_margin(model.certificate, MARGINS)
        risk = ndtr(margin - differences @ w / np.linalg.norm(differences, axis=1)).mean()
        given = {"delta": DELTA / (4 * 2 * margins), "factor": factor}
        yield model.certificate, figures("seeger", np.bincount(Y).min(), risk, w @ w / 2, **given)
