"""`certify`, the holdout, sweeps, `select` and the commands."""

import math
from functools import partial

import jax
import numpy as np
import pandas as pd
from scipy import special

import pbjax as pb
from accounts import DELTA, Parts, account, figures, group_mean
from audits._commands import command
from audits._mistakes import hoeffding_below
from pbjax.models import finite
from pbjax.posteriors import Categorical


@account("certify", "minimize, then certify", "certify of .*")
def given_figures(patch):
    lists = {
        "choices": {"prior": 5, "width": 3},
        "weights": {"prior": 0.1},
        "compared": {"seed": 4},
    }
    found = pb.certify(0.1, 2, 300, 0.15, draws=900, delta_mc=0.05, **lists)
    yield found, figures("seeger", 300, 0.1, 2, delta=0.015 / 3, delta_mc=0.05 / 60, draws=900)


@account(r"certify\(.*lower.*", "certify with a user's lower bound")
def lower_bounds(patch):
    given = {"loss_range": (-10, 30), "side": "lower", "choices": {"policy": 2}}
    bounds = {"seeger": "seeger", "catoni": partial(pb.bounds.catoni, c=0.35)}
    for name, bound in (bounds | {"custom: hoeffding_below": hoeffding_below}).items():
        found = pb.certify(12, 1, 100, [0.01, DELTA], bound=bound, **given)[1]
        yield found, figures(name, 100, 12, 1, delta=DELTA / 2, side="lower", loss_range=(-10, 30))


@account("certify with a certificate as its risk")
def nested(patch):
    inner = pb.certify(0.2, 3, 5000, DELTA / 2)
    of_inner = figures("seeger", 5000, 0.2, 3, delta=DELTA / 2)
    of_outer = figures("seeger", 20, inner.bound, 2, delta=DELTA / 2)
    yield pb.certify(inner, 2, 20, DELTA / 2), Parts(inner=of_inner, outer=of_outer)


@account("certify_holdout.*")
def holdout(patch):
    rng = np.random.default_rng(0)
    X, y, groups = rng.normal(size=(90, 2)), rng.random(90) < 0.3, rng.integers(30, size=90)
    wrong, share = (X[:, 0] > 1) != y, DELTA / 3
    certify = partial(pb.certify_holdout, lambda X: X[:, 0] > 1, delta=DELTA, choices={"model": 3})
    yield certify(X, y), figures("test_set", 90, wrong.mean(), delta=share)
    by_group = figures("occam", len(set(groups)), group_mean(wrong, groups), delta=share)
    yield certify(X, y, groups=groups), by_group
    copied = np.tile(range(90), 3)
    yield certify(X[copied], y[copied]), figures("test_set", 90, wrong.mean(), delta=share)


@account("certify_confusion.*")
def confusion(patch):
    counts = np.array([[200, 24, 16], [12, 88, 20], [8, 8, 24]])
    hits = np.diag(counts) / 400
    misses, alarms = (counts.sum(axis=k) / 400 - hits for k in (1, 0))
    sampled = {"delta": 0.8 * DELTA / 3, "delta_mc": 0.2 * DELTA / 9, "draws": 800}
    for passes, shares in ((1, {"delta": DELTA / 3}), (2, sampled)):
        found = pb.certify_confusion(passes * counts, 2, 400, DELTA, sampled=passes > 1)
        risks = np.r_[misses, 1 - alarms, 1 - misses - alarms]
        for k, certificate in enumerate(found.error + found.precision + found.f1):
            yield (
                certificate,
                figures("confusion_ratio", 400, risks[k], 2, hits=hits[k % 3], **shares),
            )


@account("sweep", "sweep of (trainings|sampled risks)", "sweep, .*")
def sweep(patch):
    def cell(mu, eta, width, n, delta):
        return {"risk": mu / width, "kl": eta, "n": n, "draws": 900}

    axes = {"posteriors": {"mu": [0.4, 0.2, 0.6, 0.8]}, "choices": {"width": [1.0, 2.0]}}
    axes |= {"priors": {"eta": [9.0, 1.0, 7.0]}, "over": {"n": [300, 600]}}
    given = {"weights": {"eta": [0.5, 0.1, 0.4]}, "delta": [0.1, 0.15], "delta_mc": 0.05}
    # Neither the posteriors, nor `over`, nor the list of δ divides the bound's share.
    shares = {"delta": 0.15 * 0.1 / 2, "delta_mc": 0.05 / 24, "draws": 900}
    for side, risk in {"upper": 0.1, "lower": 0.8}.items():
        with jax.enable_x64(True):
            best = pb.sweep(cell, **axes, **given, side=side).best()
        yield best.certificate[0, 1], figures("seeger", 300, risk, 1, side=side, **shares)


def _statistics(bound, losses, weights):
    risks, squares = losses.mean(axis=0), np.mean(losses**2, axis=0)
    between = (risks - weights @ risks) ** 2
    return {
        "empirical_bernstein": {"variance": weights @ losses.var(axis=0, ddof=1)},
        "kl_variance": {"variance": weights @ (losses.var(axis=0, ddof=1) + between)},
        "unexpected_bernstein": {"second_moment": weights @ squares},
        "split_kl": {"excess": weights @ (losses - 0.5).clip(0).mean(axis=0)},
    }.get(bound, {}) | {"risk": weights @ risks}


@account("select.*")
def select(patch):
    fixed = Categorical(np.arange(3.0))
    patch.setattr(pb.Problem, "fit", lambda problem, *_, **__: problem.certified(fixed))
    patch.setattr(finite, "_minimiser", lambda _, gammas: gammas[0])
    rows = np.random.default_rng(0).beta(1, [3, 9, 8], (200, 3))
    losses, prior, share = (rows[::2] + rows[1::2]) / 2, np.array([0.5, 0.2, 0.3]), DELTA / 5
    given = {"delta": DELTA, "choices": {"task": 5}, "groups": np.arange(200) // 2, "prior": prior}
    spread = "empirical_bernstein", "unexpected_bernstein", "split_kl", "coin_betting"
    for name in ("seeger", "anytime", "hoeffding", "catoni", "kl_variance", *spread):
        bound = partial(pb.bounds.catoni, c=1.5) if name == "catoni" else name
        found = finite.select(rows, bound=bound, **given)
        kl, own = (
            special.rel_entr(found.weights, prior).sum(),
            _statistics(name, losses, found.weights),
        )
        yield found.certificate, figures(name, 100, kl=kl, delta=share, **own)
        alone = "anytime" if name in ("anytime", "coin_betting", "kl_variance") else "occam"
        risk, kl = losses[:, found.best].mean(), -math.log(prior[found.best])
        yield found.best_certificate, figures(alone, 100, risk, kl, delta=share)

    def localised(gamma):
        xi = math.sqrt(50 * math.pi) * math.exp(1 / 1200) + 2 / 3
        kl = gamma * math.sqrt(2 * math.log(xi / (share / 2)) / 100) + gamma**2 / 200
        risk = special.softmax(np.log(prior) - gamma * losses.mean(axis=0)) @ losses.mean(axis=0)
        return figures("lever", 100, risk, kl, delta=share / 2, gamma=gamma)

    found = finite.select(rows, bound="lever", gamma=[3, 10], **given)
    yield found.certificate, [localised(3), localised(10)]

    scores = rows < 0.2
    found, means = finite.select(scores, scores=True, delta=DELTA), scores.mean(axis=0)
    kl = special.rel_entr(found.weights, 1 / 3).sum()
    yield found.certificate, figures("seeger", 200, found.weights @ means, kl, side="lower")
    yield (
        found.best_certificate,
        figures("test_set", 200, means.max(), delta=DELTA / 3, side="lower"),
    )


@account("pbjax select.*")
def select_command(patch):
    scores = 1 * (np.random.default_rng(0).random((200, 3)) < [0.6, 0.8, 0.7])
    table = pd.DataFrame(scores, columns=[*"abc"]).to_csv(index=False)
    found = command("select", table, "--scores", "--single")
    yield found, figures("occam", 200, scores[:, 1].mean(), math.log(3), side="lower")
