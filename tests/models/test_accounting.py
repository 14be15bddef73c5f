"""Each model's n and ledger, against the documented lists.

A mistake here moves a bound by less than its slack, so that no count of violations would show it.
"""

import dataclasses
from functools import partial

import jax
import numpy as np
import pytest

from pbjax.certificates import Ledger
from pbjax.estimators import PACBayesClassifier
from pbjax.models import neural
from pbjax.models.coclustering import Clustering, Ratings, certify_clustering
from pbjax.models.linear import _kernel_ranker, kernel_ranker, kernel_ridge, svm_grid
from pbjax.models.linear._classifier import ClassifierSettings
from pbjax.models.linear._selection import ListSearch
from pbjax.models.linear._svm_grid import GridBound
from pbjax.posteriors import Gaussian
from pbjax.problems._problem import Problem

N, KEY = 60, jax.random.key(0)
Y = 1 * (np.arange(N) < 25)
X = np.random.default_rng(0).normal(size=(N, 2)) / 4 + np.outer(2 * Y - 1, [1, 0])
W = np.float32([3, 0])


def score(w, x):
    return x @ w


def classifier(**options):
    return PACBayesClassifier(random_state=0, **options).fit(X, Y).certificate_


def expectation_prior(**options):
    grid = svm_grid(X, Y, kernel="linear", sigma=[1, 2], C=[1, 10])
    return grid.select(prior="expectation", eta=[1, 2, 3], radius=2, predictor="gibbs", **options)


def clustering(**options):
    pairs = np.column_stack([Y, np.arange(N) % 2])
    posterior = Clustering((9 * np.eye(2), np.zeros((2, 1))), 9 * np.eye(2)[:, None])
    return certify_clustering(posterior, Ratings(pairs, Y, shape=(2, 2), labels=(0, 1)), **options)


def network(steps=1, start=W[::-1], **options):
    effort = {"steps": steps, "prior_steps": 1, "draws": 300, "prior_scale": 0.1}
    groups = np.arange(N) // 2
    return neural.train_and_certify(
        score, start, X, Y, key=KEY, prior_fraction=0.4, groups=groups, **effort, **options
    )


def one_draw(**options):
    return neural.certify_draw(score, Gaussian(W), Gaussian(0.0), X, Y, key=KEY, **options)[1]


def second_stage(**options):
    given = score, [Gaussian(W)] * 2, Gaussian(0.0), X, Y
    whole = neural.certify_recursive(*given, key=KEY, stage_of_row=np.arange(N) % 2, **options)
    return whole.parts["stage 2, errs"]


WHOLE = {"bound": 0.05}
# At δ = 0.05: a way to a certificate, its n, its shares and its lists.
CLASSIFIERS = {
    "linear": (
        partial(classifier, prior="origin", kernel="linear"),
        45,
        WHOLE,
        {"reserve": 1, "scaling": 2, "decay": 3, "intercept": 3, "precision": 6, "margin": 3},
    ),
    "poly": (
        partial(classifier, prior="origin", kernel="poly", predictor="gibbs"),
        45,
        WHOLE,
        {"reserve": 1, "scaling": 2, "width": 3, "decay": 3, "intercept": 3},
    ),
    "declared": (
        partial(classifier, prior="origin", scales=(-2, 2), classes=[0, 1]),
        60,
        WHOLE,
        {"width": 7, "intercept": 3, "margin": 3},
    ),
    "sequential": (partial(classifier, prior="sequential", predictor="gibbs"), 48, WHOLE, {}),
}
WITH_CHOICES = {
    "expectation": (
        lambda **options: expectation_prior(**options).certificate,
        60,
        {"bound": 0.025, "prior": 0.025},
        {"sigma": 2, "intercept": 2, "eta": 3},
    ),
    "ridge": (
        lambda **options: kernel_ridge(X, Y, target_range=(0, 1), **options).certificate,
        60,
        WHOLE,
        {"sigma": 5, "noise": 9},
    ),
    "ranker": (
        lambda **options: (
            (
                kernel_ranker(X, Y, kernel="linear", sigma=[1, 2], predictor="gibbs", **options)
            ).certificate
        ),
        25,
        WHOLE,
        {"sigma": 2},
    ),
    "clustering": (clustering, 60, WHOLE, {"bound": 2}),
    "network's prior": (
        lambda **options: network(**options).certificate,
        18,
        WHOLE,
        {"keeping the prior": 1},
    ),
    "network": (
        lambda **options: network(steps=60, start=-W / 30, **options).certificate,
        18,
        {"bound": 0.04, "monte_carlo": 0.01},
        {"keeping the trained posterior": 20},
    ),
    "network's holdout": (lambda **options: network(**options).holdout, 18, WHOLE, {}),
    "one draw": (one_draw, 60, WHOLE, {}),
    "second stage": (
        partial(second_stage, draws=300, mc_fraction=0.25),
        30,
        {"bound": 0.0375 / 2 / 3, "monte_carlo": 0.0125 / 2 / 3},
        {},
    ),
}
ACCOUNTS = CLASSIFIERS | WITH_CHOICES


@pytest.mark.slow
@pytest.mark.parametrize("name", ACCOUNTS)
def test_the_account(name):
    certify, n, shares, lists = ACCOUNTS[name]
    certificate = certify(delta=0.05)
    assert (certificate.n, certificate.ledger.choices) == (n, lists)
    assert dict(certificate.ledger.shares) == pytest.approx(shares, rel=1e-10)
    assert certificate.verify()


@pytest.mark.parametrize("name", WITH_CHOICES)
def test_a_choice_among_four_costs_what_a_quarter_of_delta_does(name):
    certify, _, _, lists = ACCOUNTS[name]
    charged, smaller = certify(delta=0.2, choices={"mine": 4}), certify(delta=0.05)
    assert charged.ledger.choices == lists | {"mine": 4} and not charged.vacuous
    assert (charged.bound, charged.kl) == pytest.approx((smaller.bound, smaller.kl), rel=1e-7)


def test_the_expectation_priors_half_is_divided_among_kernels_and_the_callers_choices():
    model = expectation_prior(delta=0.2, choices={"sigma": 5})
    sigma, beta, eta = (model.settings[name] for name in ("sigma", "intercept", "eta"))
    bias = model.decision_function([[0, 0]])
    w = np.append(sigma * (model.decision_function(np.eye(2)) - bias), bias / beta)
    mean = (2 * Y - 1) @ np.column_stack([X / sigma, np.full(N, beta)]) / N
    share = 0.1 / (5 * 2 * 2)
    error = np.hypot(2, beta) / np.sqrt(N) * (1 + np.sqrt(2 * np.log(1 / share)))
    distance = np.linalg.norm(w - eta * mean) + eta * error
    assert model.certificate.kl == pytest.approx(distance**2 / 2, rel=1e-6)
    assert model.certificate.ledger.choices["sigma"] == 5 * 2


def but_the_first(lists):
    return {name: len(values) for name, values in [*lists.items()][1:]}


def without_widths(ledger, lists, honest=Ledger.charging):
    return honest(ledger, lists | {"width": 1})


def claiming_all_rows(*arguments, honest=ClassifierSettings.claim):
    return honest(*arguments).but(n=N)


def for_all_rows(*arguments, honest=Problem._claim_for):
    return honest(*arguments).but(n=N)


def on_top(ledger, fraction, compared=None):
    shares = {**ledger.shares, "monte_carlo": fraction * ledger.total}
    return dataclasses.replace(ledger, shares=shares)


MISTAKES = {
    "a classifier's widths are free": ("poly", Ledger, "charging", without_widths),
    "a ranker's widths are free": ("ranker", _kernel_ranker, "lengths", but_the_first),
    "a search charges nothing": ("ridge", ListSearch, "ledger", lambda _, outside: outside),
    "n counts a classifier's first block": (
        "sequential",
        ClassifierSettings,
        "claim",
        claiming_all_rows,
    ),
    "n counts a prior network's rows": ("network", Problem, "_claim_for", for_all_rows),
    "sampling is paid on top of delta": ("second stage", Ledger, "sampling", on_top),
    "sampling spends the bound's share": ("network", Ledger, "delta", lambda *_: 0.04),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_shows_in_the_account(mistake, monkeypatch):
    name, *patch = MISTAKES[mistake]
    monkeypatch.setattr(*patch)
    with pytest.raises(AssertionError):
        test_the_account(name)


def test_a_prior_that_ignores_the_callers_choices_shows(monkeypatch):
    """The ledger is right here, and the KL alone is too small."""

    def certificate(bound, functions, at, outside, honest=GridBound.certificate):
        free = honest(bound, functions, at, Ledger(outside.shares))
        return dataclasses.replace(honest(bound, functions, at, outside), kl=free.kl)

    monkeypatch.setattr(GridBound, "certificate", certificate)
    with pytest.raises(AssertionError):
        test_the_expectation_priors_half_is_divided_among_kernels_and_the_callers_choices()
