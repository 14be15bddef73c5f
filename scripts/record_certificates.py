"""Record certificates made at fixed seeds, or check that today's are the same or tighter.

Record before a change that should alter no guarantee, and compare after it. The exit status is 1
if a bound got looser, a claim changed, or a case no longer gives its certificates.
"""

import argparse
import inspect
import json
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtr
from sklearn import ensemble, linear_model, model_selection, svm, tree

import pbjax as pb
from pbjax import estimators
from pbjax.models import (
    bandits,
    coclustering,
    compression,
    density,
    finite,
    gp,
    linear,
    neural,
    vote,
)

Cases = Iterator[tuple[str, Callable]]
CLAIM = ("n", "ledger", "theorem", "side", "predictor", "quantity", "units", "assumptions")
HOLDERS = ("certificate", "best_certificate", "gain", "holdout", "certificate_", "holdout_")
KEY = jax.random.key(0)

rng = np.random.default_rng(0)
X = rng.normal(size=(400, 3))
SCORE = X[:, 0] + 0.5 * X[:, 1] + 0.2 * rng.normal(size=400)
Y, THREE, TARGET = (SCORE > 0).astype(int), np.digitize(SCORE, [-0.6, 0.6]), np.tanh(SCORE)
GROUPS = rng.permutation(400) // 2


def varied(name: str, function: Callable, *settings: dict) -> Cases:
    """One case for each dictionary of options. Its name shows those that are short."""
    for options in settings:
        shown = [f"{k}={v}" if isinstance(v, str | int | float) else k for k, v in options.items()]
        yield f"{name}({', '.join(shown)})", partial(function, **options)


def each(option: str, *values: Any, **others: Any) -> list[dict]:
    return [{option: value, **others} for value in values]


def fitting(estimator: type, *data: Any) -> Callable:
    def fit(groups: Any = None, **options: Any) -> Any:
        return estimator(**options).fit(*data, **({} if groups is None else {"groups": groups}))

    return fit


def core_cases() -> Cases:
    statistics = {"variance": 0.05, "disagreement": 0.15, "tandem": 0.04, "excess": 0.03}
    statistics |= {"second_moment": 0.06, "log_ratio": 3.0, "hits": 0.4, "curvature": 0.02}
    statistics |= {"concentration": 50.0, "task_kl": 4.0}
    special = {
        "coin_betting": {"losses": np.outer(TARGET**2, [0.2, 0.4]), "weights": [0.5, 0.5]},
        "finite_alphabet": {"frequencies": [0.9, 0.1], "losses": [0.0, 1.0]},
    }
    options = {
        "beta_mixing": {"beta": 1e-6},
        "finite_alphabet": {"symbols": 2},
        "meta_learning": {"rows": 50},
        "sub_gamma": {"variance": 0.1},
        "transductive": {"unlabelled": 500},
        **{name: {"threshold": 0.3, "tail": 0.2} for name in ("cvar", "quantile")},
        **{name: {"lam": 0.5} for name in ("log_smoothing", "martingale_fixed_stake")},
    }
    for name in sorted(set(pb.bounds.__all__) - {"seeger_objective"}):
        bound = partial(getattr(pb.bounds, name), **options.get(name, {}))
        needed = [k for k in inspect.signature(bound).parameters if k not in bound.keywords][1:]
        given = special.get(name) or {k: statistics[k] for k in needed if k in statistics}
        kl = 5.0 if {"kl", "gamma"} & set(needed) else 0.0
        risk, n = (0.3 * np.mean(TARGET**2), 400) if name == "coin_betting" else (0.1, 1000)
        yield name, partial(pb.certify, risk, kl, n, 0.05, bound=bound, statistics=given)
    yield from varied(
        "certify",
        partial(pb.certify, 0.1, 5.0, 1000, 0.04),
        {"bound": partial(pb.bounds.seeger, side="lower"), "draws": 900, "delta_mc": 0.01},
        {"bound": partial(pb.bounds.catoni, c=0.5), "choices": {"c": 10}},
        {"bound": lambda risk, kl, n, delta: risk + (kl / n / delta) ** 0.5},
        {"choices": {"prior": 4}, "weights": {"prior": 0.5}},
        {"draws": 1000, "delta_mc": 0.01, "compared": {"posterior": 3}},
    )
    holdout = partial(pb.certify_holdout, lambda X: (X[:, 0] > 0).astype(int), X, Y)
    yield from varied("holdout", holdout, {}, {"groups": GROUPS}, {"choices": {"model": 3}})


def problem_cases() -> Cases:
    prior = pb.posteriors.Gaussian(np.zeros(3))

    def sampled(**options: Any) -> Any:
        def loss(w: Any, row: Any) -> Any:
            return jnp.tanh(row[0] @ w - row[1]) ** 2

        problem = pb.Problem(loss, (X, SCORE), prior, **options)
        return problem.certify(problem.train(prior, key=KEY, steps=200).params, key=KEY, draws=4000)

    def exact(**options: Any) -> Any:
        def losses(posterior: Any, rows: Any) -> Any:
            x, y = rows
            spread = jnp.sqrt(x**2 @ jnp.exp(2 * posterior.log_scale))
            return jax.scipy.special.ndtr((1 - 2 * y) * (x @ posterior.mean) / spread)

        problem = pb.Problem.exact(losses, (X, Y), prior, **options)
        return problem.certify(problem.train(pb.posteriors.Gaussian(*np.zeros((2, 3)))).params)

    yield from varied("Problem", sampled, {}, {"groups": GROUPS, "bound": "empirical_bernstein"})
    yield from varied("Problem.exact", exact, {}, {"groups": GROUPS, "choices": {"prior": 3}})


def process_cases() -> Cases:
    yield from varied(
        "fit_regressor",
        partial(gp.fit_regressor, X, TARGET, inducing=32),
        {"band": 0.3},
        {"band": 0.3, "predictor": "deterministic", "learn": ["length"], "groups": GROUPS},
        {"loss": "squared", "target_range": (-1, 1), "predictor": "deterministic"},
    )
    yield "fit_classifier", partial(gp.fit_classifier, X, Y, inducing=32)
    origin = fitting(estimators.PACBayesRegressor, X, TARGET)
    yield from varied("PACBayesRegressor", origin, {"prior": "origin", "target_range": (-1, 1)})


def dirichlet_cases() -> Cases:
    def of_forest(y: Any = Y, **options: Any) -> Any:
        forest = ensemble.RandomForestClassifier(12, max_depth=3, random_state=0)
        return vote.certify_dirichlet(forest.fit(X[:100], y[:100]), X[100:], y[100:], **options)

    yield from varied(
        "certify_dirichlet",
        of_forest,
        *each("predictor", "deterministic", "gibbs"),
        {"y": THREE},
        {"groups": GROUPS[100:], "concentration": [16, 256], "margin": 0.1},
    )
    stumps = fitting(estimators.DirichletStumpsClassifier, X, Y)
    yield from varied("DirichletStumps", stumps, *each("predictor", "deterministic", "gibbs"))


def compression_cases() -> Cases:
    def picked(learner: Any, **options: Any) -> Any:
        return compression.pick_to_learn(learner, X, Y, progress=False, **options)

    yield from varied(
        "pick_to_learn",
        picked,
        {"learner": compression.KernelLearner()},
        {"learner": linear_model.LogisticRegression(), "max_picked": 60},
    )
    params = {"w": np.random.default_rng(5).normal(0, 0.3, (3, 2))}
    code = partial(compression.learn_code, lambda p, x: x @ p["w"], params, X, Y, key=KEY)
    yield from varied("learn_code", partial(code, progress=False), {"steps": 200})


def sweeps_cases() -> Cases:
    def statistics(w: Any, prior: Any) -> Any:
        return {"risk": linear.gibbs_risk(w, X, 2 * Y - 1), "kl": ((w - prior) ** 2).sum() / 2}

    def cell(mu: Any, eta: Any, delta: Any) -> Any:
        return {**statistics(mu * np.eye(3)[0], eta * np.eye(3)[0]), "n": 400}

    def trained(eta: Any, delta: Any) -> Any:
        def objective(w: Any) -> Any:
            return pb.bounds.seeger_objective(**statistics(w, prior), n=400, delta=delta)

        prior = eta * np.eye(3)[0]
        fit = pb.minimize(objective, prior)
        return {"fit": fit, **statistics(fit.params, prior), "n": 400}

    def sampled(mu: Any, eta: Any, delta: Any, key: Any) -> Any:
        noise = 0.01 * jax.random.uniform(key)
        return {"risk": 0.2 / mu + noise, "kl": (mu - eta) ** 2 / 2, "n": 400, "draws": 2000}

    def best(fn: Any = cell, delta: Any = 0.05, **options: Any) -> Any:
        axes = {} if fn is trained else {"posteriors": {"mu": np.geomspace(1, 20, 12)}}
        return pb.sweep(fn, priors={"eta": [1.0, 4.0]}, delta=delta, **axes, **options).best()

    yield from varied(
        "sweep",
        partial(best, progress=False),
        *each("bound", "seeger", "mcallester", "catoni"),
        {"delta": [0.01, 0.05]},
        {"keep": 3},
        {"weights": {"eta": [0.25, 0.75]}},
        {"fn": trained},
        {"fn": sampled, "key": KEY, "delta_mc": 0.01},
    )


def linear_cases() -> Cases:
    yield from varied(
        "PACBayesClassifier",
        fitting(estimators.PACBayesClassifier, X, Y),
        *each("kernel", "rbf", "linear", "poly"),
        *each("prior", "learned", "origin", "sequential", predictor="gibbs"),
        {"prior": "origin", "scales": (-4, 4), "classes": [0, 1], "kernel": "linear"},
        {"groups": GROUPS},
    )
    three = fitting(estimators.PACBayesClassifier, X, THREE)
    yield from varied("PACBayesClassifier, 3 classes", three, {}, {"predictor": "gibbs"})
    yield from varied(
        "PACBayesRegressor",
        fitting(estimators.PACBayesRegressor, X, TARGET),
        *each("loss", "absolute", "squared", target_range=(-1, 1)),
        {"bound": "seeger", "kernel": "linear", "target_range": (-1, 1)},
        {"bound": "empirical_bernstein", "groups": GROUPS, "target_range": (-1, 1)},
    )

    def fitted(model: Any, **options: Any) -> Any:
        return linear.certify_svm(model.fit(X, Y), X, Y, **options)

    search = model_selection.GridSearchCV(svm.SVC(), {"gamma": [0.1, 0.3]}, cv=2)
    yield from varied(
        "certify_svm",
        fitted,
        {"model": search},
        {"model": svm.SVC(gamma=0.2), "predictor": "gibbs"},
        {"model": linear_model.LogisticRegression(), "groups": GROUPS},
    )

    def selected(learner: str = "svm", kernel: str = "rbf", **options: Any) -> Any:
        costs = None if learner == "kl" else [1.0, 10.0]
        grid = linear.svm_grid(X, Y, learner=learner, kernel=kernel, sigma=2, C=costs, landmarks=40)
        return grid.select(**options)

    yield from varied(
        "svm_grid",
        selected,
        *each("prior", "origin", "expectation"),
        *each("learner", "prior-svm", "eta-prior-svm", prior="learned", predictor="gibbs"),
        *each("learner", "probit", "kl"),
        {"prior": "learned", "tau": [1, 50], "kernel": "linear"},
        {"unlabelled": 200, "predictor": "gibbs"},
    )
    both = each("predictor", "deterministic", "gibbs")
    ridge = partial(linear.kernel_ridge, X, TARGET, target_range=(-1, 1), landmarks=40)
    yield from varied("kernel_ridge", partial(ridge, sigma=[2, 4]), *both)
    yield from varied("ranker", partial(linear.kernel_ranker, X, Y, sigma=2, landmarks=40), *both)


def vote_cases() -> Cases:
    forest = ensemble.RandomForestClassifier(12, max_depth=3, random_state=0)
    bag = ensemble.BaggingClassifier(n_estimators=12, max_features=2, random_state=0)
    trees = [tree.DecisionTreeClassifier(max_depth=k, random_state=0) for k in (1, 2, 3)]
    yield from varied(
        "forest",
        lambda **options: vote.certify_ensemble(forest.fit(X, Y), X, Y, **options),
        *each("bound", "tandem", "chebyshev_cantelli", "first_order", "c_bound"),
    )
    yield "bag, 3 classes", lambda: vote.certify_ensemble(bag.fit(X, THREE), X, THREE)
    members = [member.fit(X[:100], Y[:100]) for member in trees]
    yield "list", partial(vote.certify_ensemble, members, X[100:], Y[100:], choices={"bound": 2})
    losses = each("loss", "quadratic", "exponential", gamma=[0.5, 1.0])
    yield from varied("KLBoost", fitting(estimators.KLBoostClassifier, X, Y), *losses)
    given = fitting(estimators.KLBoostClassifier, np.tanh(3 * X), Y)
    yield from varied("KLBoost", given, {"voters": "precomputed", "gamma": 0.5, "C": 1.0})
    yield from varied("MinCq", fitting(estimators.MinCqClassifier, X, Y), {}, {"margin": 0.05})
    compressed = fitting(estimators.SampleCompressionClassifier, X, Y)
    yield from varied("SampleCompression", compressed, *each("aligned", False, True, gamma=0.5))


def density_cases() -> Cases:
    words, halves = np.random.default_rng(1).integers([[12], [6]], size=(2, 3000))
    pairs = np.column_stack([words, 2 * halves + (words % 3 == 0)])
    grid = partial(density.fit_grid_density, pairs, key=KEY, shape=(12, 12), n_clusters=(3, 2))
    yield from varied("grid", grid, {}, {"choices": {"n_clusters": 3}})
    kde = partial(density.certify_kde, X[:, 0], 0.25, width=1.0)
    yield from varied("kde", kde, {}, {"centres": np.linspace(-3, 3, 25)})


def bandits_cases() -> Cases:
    rng = np.random.default_rng(2)
    states, actions = rng.integers(4, size=3000), rng.integers(2, size=3000)
    rewards, chances = rng.random(3000) < np.where(states % 2 == actions, 0.8, 0.3), [0.5] * 3000
    log, table = (states, actions, rewards, chances), np.eye(2)[np.arange(4) % 2]
    yield from varied(
        "learn_policy",
        partial(bandits.learn_policy, *log, n_states=4, n_actions=2),
        {"floor": 0.5},
        {"clip": 0.3, "compare": True},
        {"floor": 0.5, "anytime": True, "reward_range": (-1, 2)},
        {"floor": 0.5, "listed": False},
    )
    given = partial(bandits.certify_policy, table, *log, floor=0.5)
    yield from varied("certify_policy", given, {}, {"held_out": True, "compare": True})
    features = np.eye(4)[states]
    softmax = partial(bandits.learn_softmax_policy, features, *log[1:], n_actions=2, key=KEY)
    yield from varied("softmax", softmax, *each("compare", False, True, floor=0.5, passes=10))

    def regret(**options: Any) -> Any:
        run = bandits.simulate(0.3 + 0.5 * table, [3000], key=KEY, progress=False)
        return bandits.certify_regret(jax.tree.map(lambda x: x[0], run.bandits), **options)

    yield from varied("certify_regret", regret, {}, {"policy": table})


def coclustering_cases() -> Cases:
    pairs = np.random.default_rng(3).integers(12, size=(1200, 2))
    ratings = np.array([[1, 4], [4, 2]])[pairs[:, 0] % 2, pairs[:, 1] % 2] + (pairs[:, 0] == 2)
    quick = {"restarts": 2, "steps": 10}
    yield from varied(
        "CoClustering",
        partial(fitting(estimators.CoClustering, pairs, ratings), n_clusters=(2, 2), **quick),
        *each("loss", "absolute", "squared", "zero_one", shape=(12, 12)),
        {"prior": "learned"},
        {"beta": "validation", "predictor": "median"},
        {"beta": 0.5, "predictor": "gibbs", "bound": "seeger"},
    )
    graph = partial(fitting(estimators.GraphClustering, pairs, ratings / 5), n_clusters=2, **quick)
    yield from varied("GraphClustering", graph, *each("directed", False, True, n_nodes=12))

    def by_hand(**options: Any) -> Any:
        entries = coclustering.Ratings(pairs, ratings, shape=(12, 12), labels=range(1, 6))
        start, _ = coclustering.initial_clusterings(entries, (2, 2), key=KEY, restarts=2)
        posterior = coclustering.block_updates(start, entries, 0.5)
        return coclustering.certify_clustering(posterior, entries, **options)

    yield from varied("certify_clustering", by_hand, {}, {"bound": "empirical_bernstein"})


def finite_cases() -> Cases:
    losses = ndtr(X - [1.0, 0.9, 0.0])
    bounds = ("seeger", "catoni", "empirical_bernstein", "unexpected_bernstein", "split_kl")
    yield from varied(
        "select",
        partial(finite.select, losses),
        *each("bound", *bounds, "coin_betting", "lever", "anytime"),
        {"loss_range": (-1, 2), "prior": [2, 1, 1], "groups": GROUPS},
    )


def neural_cases() -> Cases:
    rng = np.random.default_rng(4)
    params = {"hidden": rng.normal(0, 0.3, (3, 6)), "head": rng.normal(0, 0.3, (6, 2))}

    def apply_fn(params: Any, x: Any) -> Any:
        return jax.nn.relu(x @ params["hidden"]) @ params["head"]

    quick = {"key": KEY, "draws": 2000, "progress": False}
    steps = {"steps": 40, "batch_size": 50}
    yield from varied(
        "train_and_certify",
        partial(neural.train_and_certify, apply_fn, params, X, Y, prior_steps=60, **steps, **quick),
        *each("prior", "learned", "init"),
        {"prior": "recursive", "stages": 2},
        {"predictor": "deterministic"},
        {"family": "laplace", "only": "head", "groups": GROUPS},
    )

    def by_hand(drawn: Any) -> Any:
        prior = pb.posteriors.Gaussian.isotropic(params, scale=0.1)
        trained = neural.train_posterior(apply_fn, prior, X, Y, key=KEY, progress=False, **steps)
        given = apply_fn, trained.posterior, trained.prior, X, Y
        if drawn:
            return neural.certify_draw(*given, key=KEY)
        return neural.certify_posterior(*given, bound=pb.bounds.catoni, **quick)

    yield from varied("train_posterior", by_hand, *each("drawn", False, True))


PARTS = {
    "core": core_cases,
    "problem": problem_cases,
    "process": process_cases,
    "dirichlet": dirichlet_cases,
    "compression": compression_cases,
    "sweeps": sweeps_cases,
    "linear": linear_cases,
    "vote": vote_cases,
    "density": density_cases,
    "bandits": bandits_cases,
    "coclustering": coclustering_cases,
    "finite": finite_cases,
    "neural": neural_cases,
}


def certificates(result: Any, place: str = "result") -> Iterator[tuple[str, dict]]:
    """Every certificate in a case's result, as JSON, with where it was found."""
    if isinstance(result, pb.Certificate):
        yield place, json.loads(result.to_json())
        for name, part in result.parts.items():
            yield from certificates(part, f"{place}.parts[{name}]")
    elif any(hasattr(result, name) for name in HOLDERS):
        for name in HOLDERS:
            yield from certificates(getattr(result, name, None), f"{place}.{name}")
    elif isinstance(result, tuple | list | np.ndarray):
        for number, entry in enumerate(result):
            yield from certificates(entry, f"{place}[{number}]")


def gain(old: dict, new: dict) -> float:
    """How much tighter the new bound is, relative to the old."""
    sign = 1 if old["side"] == "upper" else -1
    return sign * (old["bound"] - new["bound"]) / (abs(old["bound"]) or 1)


def differences(old: dict, new: dict | None) -> list[str]:
    if new is None:
        return ["it is gone"]
    changed = [name for name in CLAIM if old[name] != new[name]]
    changed += [] if gain(old, new) >= -1e-6 else ["bound"]
    return [f"{name} was {old[name]}\n      and is {new[name]}" for name in changed]


def compare(case: str, recorded: dict, made: dict) -> list[str]:
    """Print what changed in one case, and give a verdict on each of its recorded certificates."""
    verdicts = []
    for place, old in recorded.items():
        if changes := differences(old, made.get(place)):
            print(f"CHANGED {case}, {place}", *changes, sep="\n  ", flush=True)
            verdicts.append("changed")
        elif gain(old, made[place]) > 1e-6:
            print(f"tighter {case}, {place}: {old['bound']:.7g} to {made[place]['bound']:.7g}")
            verdicts.append("tighter")
        else:
            verdicts.append("the same")
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("file", type=Path, help="recording keeps its other cases")
    parser.add_argument("parts", nargs="*", help=f"by default all: {', '.join(PARTS)}")
    parser.add_argument("--only", default="", metavar="TEXT", help="cases whose name holds this")
    a = parser.parse_args()
    if unknown := set(a.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}: they are {', '.join(PARTS)}")
    if a.action == "compare" and not a.file.exists():
        parser.error(f"there is no file {a.file}: record one first")
    stored = json.loads(a.file.read_text()) if a.file.exists() else {}

    verdicts = []
    for part in a.parts or PARTS:
        began = time.process_time()
        cases = {f"{part}: {name}": make for name, make in PARTS[part]()}
        for case in [name for name in cases if a.only in name]:
            if a.action == "compare" and case not in stored:
                print(f"not recorded {case}")
                continue
            try:
                with warnings.catch_warnings(action="ignore"):
                    made = dict(certificates(cases[case]()))
            except Exception as error:  # the other cases still have something to tell
                print(f"FAILED {case}: {type(error).__name__}: {error}", flush=True)
                verdicts.append("failed")
                continue
            if a.action == "record":
                stored[case] = made
                verdicts += ["recorded"] * len(made) or ["failed"]
            else:
                verdicts += compare(case, stored[case], made)
        if a.action == "record":
            a.file.write_text(json.dumps(stored, indent=1))
        print(f"{part}: {time.process_time() - began:.0f} s of CPU time", flush=True)
    counts = [f"{verdicts.count(verdict)} {verdict}" for verdict in sorted(set(verdicts))]
    print(", ".join(counts) or "no case was run")
    sys.exit(1 if not verdicts or {"changed", "failed"} & set(verdicts) else 0)


if __name__ == "__main__":
    main()
