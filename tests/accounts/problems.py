"""`Problem`: its bounds, sides, groups, tails, families of posteriors, and sweeps of it."""

import math
from functools import partial

import jax
import numpy as np
from scipy import special, stats

import pbjax as pb
from accounts import DELTA, account, figures, group_mean, sampling_error
from audits import families
from pbjax.posteriors import Categorical

KEY, N = jax.random.key(0), 120
TABLE = np.random.default_rng(0).beta(2, 2, (N, 4))
PRIOR, SURE = Categorical(np.zeros(4)), Categorical(40.0 * np.eye(4)[1])  # every draw is model 1
LOSSES, KL = TABLE[:, 1], math.log(4)
GIVEN = {"delta": DELTA, "choices": {"loss": 2}}
SAMPLED = {"delta": 0.8 * DELTA / 2, "delta_mc": 0.2 * DELTA / 2, "draws": 5 * N}


def look_up(model, row):
    return row[model]


def averaged(posterior, rows, power=1):
    return rows**power @ posterior.weights


@account(r"Problem\(.*\)", r"Problem\.(certify\(|train).*", "Problem (of|whose) .*")
def sampled_problem(patch):
    variance = {"variance": LOSSES.var(ddof=1), "slack": {"variance": 0.015}}  # of random pairs
    for bound, side, own in [
        ("seeger", "upper", {}),
        ("empirical_bernstein", "lower", variance),
        ("unexpected_bernstein", "upper", {"second_moment": np.mean(LOSSES**2)}),
        ("split_kl", "upper", {"excess": (LOSSES - 0.5).clip(0).mean()}),
    ]:
        options = {"side": side, "loss_range": (2, 5)}
        problem = pb.Problem(look_up, 2 + 3 * TABLE, PRIOR, bound=bound, **options, **GIVEN)
        expected = figures(bound, N, 2 + 3 * LOSSES.mean(), KL, **options, **own, **SAMPLED)
        yield problem.certify(SURE, key=KEY, draws=5 * N), expected
    groups = np.arange(N) // 2
    problem = pb.Problem(look_up, TABLE[groups], PRIOR, groups=groups, **GIVEN)
    expected = figures("seeger", N // 2, LOSSES[: N // 2].mean(), KL, **SAMPLED)
    yield problem.certify(SURE, key=KEY, draws=5 * N), expected


@account(r"Problem\.exact.*")
def exact_problem(patch):
    weights, groups = np.array([0.1, 0.6, 0.2, 0.1]), np.arange(N) ** 2 // 400
    losses, posterior = TABLE @ weights, Categorical(np.log(weights))
    expect = partial(figures, kl=special.rel_entr(weights, 1 / 4).sum(), delta=DELTA / 2)

    def certify(rows=TABLE, **options):
        return pb.Problem.exact(averaged, rows, PRIOR, **options, **GIVEN).certify(posterior)

    yield certify(groups=groups), expect("seeger", len(set(groups)), group_mean(losses, groups))
    yield certify(np.tile(TABLE, (2, 1))), expect("seeger", N, losses.mean())
    variance = (np.mean(TABLE**2 @ weights) - losses.mean() ** 2) * N / (N - 1)
    found = certify(bound="empirical_bernstein", side="lower", squares=partial(averaged, power=2))
    yield found, expect("empirical_bernstein", N, losses.mean(), variance=variance, side="lower")
    found = certify(bound=partial(pb.bounds.sub_gamma, variance=2))
    yield found, expect("sub_gamma", N, losses.mean(), variance=2)


@account(r"Problem.* with (one limit|a Subsample|a Tolerance)")
def one_limit(patch):
    """Whole passes give the table's own moments, and so does a subsample of equal rows."""
    losses, limits = 2 - 5 * LOSSES, {"loss_range": (-math.inf, 2)}
    given = {"groups": "independent", **limits, **GIVEN}

    def curvature(x, lam):
        return np.mean(np.log1p(-lam * x) + lam * x) / (math.log1p(-lam) + lam)

    for rows, draws in [(losses, 5 * N), (np.full(N, -1.0), pb.Subsample(30))]:
        shares = SAMPLED | limits | {"draws": getattr(draws, "size", draws)}
        problem = partial(pb.Problem, lambda h, row: row, rows, PRIOR, **given)
        found = problem(bound="kl_variance").certify(SURE, key=KEY, draws=draws)
        own = {"variance": rows.var(), "slack": {"variance": 1e-7}}
        yield found, figures("kl_variance", N, rows.mean(), KL, **own, **shares)
        found = problem(bound="bet").certify(SURE, key=KEY, draws=draws)
        lam, again = found.parameters["lam"], found.statistics["draws_lam"]
        tilted = np.log1p(-lam * (rows - 1)) / math.log1p(-lam)
        own = {"curvature": curvature(rows - 1, lam), "draws_curvature": curvature(tilted, again)}
        yield found, figures("bet", N, rows.mean(), KL, **own, **shares)
    moments = {"squares": partial(averaged, power=2), "bound": "kl_variance"}
    found = pb.Problem.exact(averaged, 2 - 5 * TABLE, PRIOR, **moments, **given).certify(SURE)
    own = {"variance": losses.var(), "delta": DELTA / 2, **limits}
    yield found, figures("kl_variance", N, losses.mean(), KL, **own)


@account(r"Problem\.certify_(quantile|cvar)")
def tails(patch):
    problem, listed = pb.Problem(look_up, TABLE, PRIOR, **GIVEN), [0.6, 0.8, 0.9]
    shares = SAMPLED | {name: SAMPLED[name] / 3 for name in ("delta", "delta_mc")}
    terms = {"quantile": lambda over: over > 0, "cvar": lambda over: over.clip(0)}
    for name, term in terms.items():
        found = getattr(problem, f"certify_{name}")(SURE, listed, tail=0.6, key=KEY, draws=5 * N)
        risks = {t: term(LOSSES - t).mean() for t in listed}
        yield (
            found,
            [figures(name, N, r, KL, threshold=t, tail=0.6, **shares) for t, r in risks.items()],
        )


@account("sweep of (sampled )?Problems.*")
def swept_problems(patch):
    def cell(tilt, model, key, delta):
        prior = Categorical(tilt * jax.numpy.arange(4.0))
        posterior = Categorical(40.0 * (np.arange(4) == model))
        return pb.Problem(look_up, TABLE, prior, delta=delta).measure(
            posterior, key=key, draws=5 * N
        )

    axes = {"priors": {"tilt": [0.1, -0.2]}, "posteriors": {"model": np.arange(4)}}
    best = pb.sweep(cell, **axes, delta=DELTA, key=KEY).best()
    model, log_prior = int(best.at["model"]), special.log_softmax(best.at["tilt"] * np.arange(4.0))
    shares = SAMPLED | {"delta_mc": SAMPLED["delta_mc"] / 4}
    yield (
        best.certificate,
        figures("seeger", N, TABLE[:, model].mean(), -log_prior[model], **shares),
    )


def normal_kl(mean, root, prior_root):
    scaled, shift = np.linalg.solve(prior_root, root), np.linalg.solve(prior_root, mean)
    return (np.sum(scaled**2) + shift @ shift - len(mean)) / 2 - np.linalg.slogdet(scaled)[1]


def diagonal_kl(mean, log_scale, prior_log_scale=0.0):
    return normal_kl(mean, np.diag(np.exp(log_scale)), np.exp(prior_log_scale) * np.eye(len(mean)))


def laplace_kl(mean, log_scale):
    """From the standard Laplace."""
    scale = np.exp(log_scale)
    return np.sum(abs(mean) + scale * np.exp(-abs(mean) / scale) - log_scale - 1)


def dirichlet_kl(alpha, total):
    """From the symmetric Dirichlet with this total."""
    each, logs = total / len(alpha), special.digamma(alpha) - special.digamma(alpha.sum())
    normaliser = special.gammaln(total) - len(alpha) * special.gammaln(each)
    return -stats.dirichlet.entropy(alpha) - normaliser - (each - 1) * logs.sum()


_AXES, _stretch, _scales = families.AXES, families._stretch, families._scales
KLS = {
    "`Gaussian`": lambda q: diagonal_kl(q.mean, q.log_scale),
    "`ElongatedGaussian`": lambda q: normal_kl(
        q.mean, _stretch(q.direction, q.log_tau), _stretch(np.ones(len(q.mean)), 0.5)
    ),
    "`FullGaussian`": lambda q: normal_kl(
        q.mean, _scales(q) @ (_AXES + np.tril(q.lower, -1)), _AXES
    ),
    "`LowRankGaussian`": lambda q: normal_kl(q.mean, families._low_rank_root(q), _AXES),
    "a `Mixture` prior": lambda q: (
        -special.logsumexp([-diagonal_kl(q.mean, q.log_scale, s) for s in (-1, 0, 1)], b=1 / 3)
    ),
    "`Laplace`": lambda q: laplace_kl(q.mean, q.log_scale),
    "`Dirichlet`": lambda q: dirichlet_kl(np.exp(q.log_concentration), families.VOTERS),
    "`Categorical`": lambda q: special.rel_entr(special.softmax(q.logits, axis=1), 0.5).sum(),
    "`Product`": lambda q: (
        diagonal_kl(q["first"].mean, q["first"].log_scale)
        + laplace_kl(q["second"].mean, q["second"].log_scale)
    ),
    "`Adapter`": lambda q: diagonal_kl(*q.params),
    "a user's own family": lambda q: -special.log_softmax(q.logits, axis=0)[1].sum(),
}


@account("Problem with .*")
def each_family(patch):
    """A posterior is its family's start, moved at random. Its labels are those that it favours."""
    rng, shares = np.random.default_rng(0), {"delta": 0.8 * DELTA, "delta_mc": 0.2 * DELTA}
    for name, make in families.FAMILIES.items():
        family = make()
        posterior = jax.tree.map(
            lambda x: np.float64(x) + rng.normal(0, 2 / math.sqrt(20 + np.size(x)), np.shape(x)),
            family.start,
        )
        chance = np.repeat(family.chance(posterior), 4)
        rows = np.repeat(family.patterns, 4, axis=0), np.where(chance > 0.5, 1.0, -1.0)
        found = families._problem(family, rows).certify(posterior, key=KEY, draws=20_000)
        risk, slack = np.minimum(chance, 1 - chance).mean(), sampling_error(20_000)
        yield (
            found,
            figures("seeger", len(chance), risk, KLS[name](posterior), slack=slack, **shares),
        )
