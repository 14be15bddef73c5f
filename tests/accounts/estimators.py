"""`PACBayesClassifier`, and `PACBayesRegressor` with a learned prior."""

import math

import numpy as np
import pandas as pd
from scipy.linalg import block_diag
from scipy.special import ndtr

from accounts import (
    DELTA,
    KEPT,
    TRAINED,
    account,
    at_margin,
    blobs,
    figures,
    group_mean,
    let_the_posterior_win,
    normal_mean,
    shuffling,
)
from accounts.annealing import sampler_runs, weighted
from accounts.problems import normal_kl
from audits._commands import certified_table
from pbjax.estimators import PACBayesClassifier, PACBayesRegressor
from pbjax.models.linear import _classifier, _origin, _ridge

N = 120
X, Y = blobs(N)
TARGETS = np.tanh(X[:, 0]) + 0.1 * X[:, 1]


def classifier(rows=slice(None), groups=None, unlabelled=None, **options):
    model = PACBayesClassifier(delta=DELTA, **options)
    return model.fit(X[rows], Y[rows], groups=groups, unlabelled=unlabelled)


def gibbs_losses(model, component, rows, margin=0):
    """Each class's score gets standard normal noise."""
    scores = component.mean.scores(model._inputs(X[rows]), standard=True)
    return ndtr(margin - (2 * Y[rows] - 1) * (scores @ [-1, 1]) / math.sqrt(2))


def shift_kl(model, mean, rows):
    """The posterior moves from the prior by the terms whose landmarks are among these rows."""
    points = mean.points(model._inputs(X[rows]))
    is_shift = np.isclose(mean.landmarks[:, None], points).all(axis=2).any(axis=1)
    landmarks, shift = mean.landmarks[is_shift], mean.coefficients[is_shift]
    return np.sum(shift * (mean.kernel(landmarks, landmarks) @ shift)) / 2


@account(r"(holdout_ of )?PACBayesClassifier\((?!.*prior=).*", "pbjax certify.*")
def learned_classifier(patch):
    order = shuffling(patch)
    patch.setattr(_classifier, "best_cut", lambda n, cut, *_: cut)  # so that the prior gets half
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "label": Y}).to_csv(index=False)
    for fit in (classifier, lambda: certified_table(table)):
        model, rows = fit(), order()[N // 2 :]
        inputs = pd.DataFrame(X, columns=getattr(model, "feature_names_in_", None))
        wrong = np.mean((model.predict(inputs).astype(int) != Y)[rows])
        yield model.certificate_, figures("test_set", N // 2, wrong, delta=KEPT)
        yield model.holdout_, figures("test_set", N // 2, wrong)

    groups = np.arange(N) // 3
    model, rows = classifier(groups=groups), order()[N // 2 :]
    wrong = group_mean(model.predict(X[rows]) != Y[rows], groups[rows])
    yield model.certificate_, figures("occam", N // 6, wrong, delta=KEPT)

    copied = np.tile(range(N), 2)
    model, rows = classifier(copied), copied[order()]
    rows = np.setdiff1d(rows[N:], rows[:N])
    wrong = np.mean(model.predict(X[rows]) != Y[rows])
    yield model.certificate_, figures("test_set", len(rows), wrong, delta=KEPT)

    let_the_posterior_win(patch)
    for predictor, margin in {"deterministic": 1.5, "gibbs": 0}.items():
        patch.setitem(_classifier._LENGTH_AND_MARGIN, predictor, (2, margin))  # so that it moves
        model, rows = classifier(predictor=predictor), order()[N // 2 :]
        (posterior,), factor = model._trained.components, at_margin(model.certificate_, margin)[1]
        risk, kl = (
            gibbs_losses(model, posterior, rows, margin).mean(),
            shift_kl(model, posterior.mean, rows),
        )
        yield model.certificate_, figures("catoni", N // 2, risk, kl, delta=TRAINED, factor=factor)


@account(r"PACBayesClassifier\(.*prior='sequential'.*")
def sequential_classifier(patch):
    """The stages' shares follow the distinct rows, so the bound on all rows needs a factor."""
    order, hardest = shuffling(patch), np.argsort((2 * Y - 1) * X[:, 0])[:4]
    # The second prior is too long to move. Its repeats are hard rows, so all rows' bound is looser.
    for given, length in ((np.arange(N), 1), (np.r_[:N, np.tile(hardest, 5)], 1e6)):
        patch.setitem(_classifier._LENGTH_AND_MARGIN, "gibbs", (length, 0))
        model, cuts = classifier(given, prior="sequential", predictor="gibbs"), [len(given) // 5]
        while (cut := math.ceil(1.2 * cuts[-1])) < 0.95 * len(given):
            cuts.append(cut)
        rows, n, stages = given[order()], len(given) - cuts[0], model._trained.components
        pairs = [*zip(stages, np.split(rows, cuts)[1:], strict=True)]
        risk = sum(gibbs_losses(model, *pair).sum() for pair in pairs) / n
        kl = sum(shift_kl(model, stage.mean, block) for stage, block in pairs) if length == 1 else 0
        factor = max(stage.share * n / len(block) for stage, block in pairs)
        yield model.certificate_, figures("catoni", n, risk, kl, factor=factor)


@account(r"PACBayesClassifier\(.*prior='origin'.*")
def origin_classifier(patch):
    patch.setattr(_origin, "_short_run", lambda *_: 0.0)
    order, declared = shuffling(patch), {"scales": (-3, 3), "classes": [0, 1]}
    runs = sampler_runs(patch)
    # The reserved rows and their weight, and the lengths of the charged lists.
    for options, reserved, weight, lengths in [
        ({"kernel": "linear"}, 25, 0.9, [2, 8]),
        ({"kernel": "linear", "unlabelled": blobs(25)[0]}, 0, 1, [2, 8]),
        ({"kernel": "poly", "predictor": "gibbs"}, 25, 0.9, [2, 3, 4, 3]),
        (declared, 0, 1, [7, 3]),
    ]:
        model, rows = classifier(prior="origin", **options), order()[reserved:]
        share = DELTA * weight / math.prod(lengths)
        if options.get("kernel") == "linear":
            risk = np.mean(model.predict(X[rows]) != Y[rows])
            yield model.certificate_, weighted(runs[-1], N - reserved, risk, share)
            continue
        margin, factor = at_margin(model.certificate_, [0])
        (posterior,) = model._trained.components
        mean, log_scale, mixing = posterior.mean.weights
        mixing = block_diag(np.tril(mixing, -1), np.diag(0 * log_scale[len(mixing) :]))
        identity = np.eye(len(mixing))
        kl = normal_kl(mean[:, 0], np.exp(log_scale)[:, None] * (identity + mixing), identity)
        risk = gibbs_losses(model, posterior, rows, margin).mean()
        yield (
            model.certificate_,
            figures("seeger", N - reserved, risk, kl, delta=share, factor=factor),
        )


def _spread(first, second):
    """From each row's mean loss and mean squared loss, the statistics of each bound."""
    n = len(first)
    variance = (second.mean() - first.mean() ** 2) * n / (n - 1)
    return {
        "seeger": {},
        "empirical_bernstein": {"variance": variance},
        "kl_variance": {"variance": variance},
        "fixed_stake": {"curvature": second.mean()},
    }


@account(r"(holdout_ of )?PACBayesRegressor\((?!.*prior=).*")
def learned_regressor(patch):
    order = shuffling(patch)

    def fit(**options):
        model = PACBayesRegressor(target_range=(-2, 2), delta=DELTA, **options)
        return model.fit(X, TARGETS), order()[N // 2 :]

    model, rows = fit()
    losses, stake = abs(model.predict(X) - TARGETS)[rows] / 4, model.holdout_.parameters["lam"]
    curvature = np.mean(np.log1p(-stake * losses) + stake * losses) / (math.log1p(-stake) + stake)
    own = {"curvature": curvature, "loss_range": (0, 4)}
    for found, share in ((model.certificate_, KEPT), (model.holdout_, DELTA)):
        yield found, figures("fixed_stake", N // 2, 4 * losses.mean(), delta=share, **own)

    let_the_posterior_win(patch)

    def biased(*arguments, honest=_ridge.fit_regressor):
        """So that the posterior has a reason to move."""
        prior, offset, left_out = honest(*arguments)
        return prior, offset + 0.2, left_out + 1

    patch.setattr(_ridge, "fit_regressor", biased)
    for bound, power in {
        "best": 2,
        "seeger": 1,
        "empirical_bernstein": 1,
        "kl_variance": 2,
    }.items():
        model, rows = fit(bound=bound, loss="absolute" if power == 1 else "squared")
        trained, inputs = model._trained, model._inputs(X[rows])
        centres = trained.offset + trained.prior.scores(inputs)
        centres += trained.noise * trained.shift.scores(inputs, standard=True)

        def moment(k, centres=centres, noise=trained.noise, targets=TARGETS[rows, None]):
            return normal_mean(
                lambda z: abs((centres + noise * z).clip(0, 1) - targets / 4 - 0.5) ** k
            )

        theorem, share = ("fixed_stake", TRAINED) if bound == "best" else (bound, DELTA)
        own = _spread(moment(power), moment(2 * power))[theorem] | {"loss_range": (0, 4**power)}
        risk, kl = 4**power * moment(power).mean(), shift_kl(model, trained.shift, rows)
        yield model.certificate_, figures(theorem, N // 2, risk, kl, delta=share, **own)
