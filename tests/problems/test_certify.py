"""A problem's certificate, against losses whose means over the posterior are known."""

import math
import tracemalloc
from functools import partial
from typing import NamedTuple

import exact
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.special import ndtr
from scipy import stats

import pbjax as pb
from pbjax.posteriors import Categorical, FullGaussian, Gaussian, Laplace, Mixture

KEY, N = jax.random.key(0), 300
RNG = np.random.default_rng(0)
X = RNG.normal(size=(N, 3))
Y = np.sign(X[:, 0] + 0.5 * RNG.normal(size=N))
PRIOR, POSTERIOR = Gaussian(0.0), Gaussian(np.array([3.0, 0, 0]), -0.5)
KL = (9 + 3 * (math.exp(-1) - 1 + 1)) / 2
RISKS = stats.norm.cdf(-Y * 3 * X[:, 0] / (math.exp(-0.5) * np.linalg.norm(X, axis=1)))

# Five hypotheses, whose loss on each row is looked up.
TABLE = RNG.beta(8, 12, size=(N, 5)) * np.linspace(0.5, 1, 5)
WEIGHTS = np.array([0.4, 0.3, 0.2, 0.05, 0.05])
CHOICE, UNIFORM = Categorical(np.log(WEIGHTS)), Categorical(np.zeros(5))


def errs(w, row):
    x, y = row
    return y * (x @ w) <= 0


def expected_errors(posterior, rows):
    x, y = rows
    return ndtr(
        -y * (x @ posterior.mean) / jnp.exp(posterior.log_scale) / jnp.linalg.norm(x, axis=1)
    )


def look_up(h, row):
    return row[h]


def averaged(posterior, rows, power=1):
    return rows**power @ posterior.weights


def seeger(risk, kl, n, delta, end=1):
    xi = math.sqrt(math.pi * n / 2) * math.exp(1 / (12 * n)) + 2 / 3
    return float(exact.kl_inverse(risk, (kl + math.log(xi / delta)) / n, end))


def test_an_exact_certificate_is_the_one_worked_out_by_hand():
    problem = pb.Problem.exact(expected_errors, (X, Y), PRIOR, delta=0.1, choices={"prior": 4})
    found = problem.certify(POSTERIOR)
    assert found.bound == pytest.approx(seeger(RISKS.mean(), KL, N, 0.1 / 4), rel=1e-8)
    assert found.bound >= seeger(RISKS.mean(), KL, N, 0.1 / 4)
    assert (found.n, found.draws, found.delta) == (N, None, 0.1) and found.verify()


def test_a_sampled_certificate_is_the_one_worked_out_by_hand():
    account = {"delta": 0.1, "choices": {"prior": 4}, "mc_fraction": 0.25}
    problem = pb.Problem(errs, (X, Y), PRIOR, quantity="error rate", **account)
    found = problem.certify(POSTERIOR, key=KEY, draws=59_999, compared={"seed": 3})
    assert found.draws == 60_000 and found.empirical_risk == pytest.approx(RISKS.mean(), abs=3e-3)
    raised = exact.kl_inverse(found.empirical_risk, math.log(4 * 3 / 0.025) / 60_000, 1)
    assert found.bound == pytest.approx(seeger(float(raised), KL, N, 0.075 / 4), rel=1e-8)
    assert found.delta == 0.1 and found.verify() and "%." in repr(found).replace("\n", " ")
    assert "trust" not in repr(found)


def test_every_draw_is_fresh_and_every_row_gets_as_many():
    """Shared draws would make the count of heads vary far more than a binomial's."""
    rows = np.arange(7) == 0
    problem = pb.Problem(lambda h, first: first | (h > 0), rows, PRIOR)
    keys = jax.random.split(KEY, 400)
    measure = jax.jit(jax.vmap(lambda key: problem.measure(Gaussian(0.0), key=key, draws=1200)))
    found = measure(keys)._evidence
    heads = np.asarray(found.risk) * found.draws - found.draws / 7
    tosses = found.draws * 6 / 7
    assert found.draws == 1204 and heads.mean() == pytest.approx(tosses / 2, abs=3)
    assert heads.var() == pytest.approx(tosses / 4, rel=0.25)
    always = pb.Problem(lambda h, first: first, rows, PRIOR)
    for risk in (
        always.certify(PRIOR, key=KEY, draws=1200).empirical_risk,
        always.measure(PRIOR, key=KEY, draws=1200).risk,
    ):
        assert risk == pytest.approx(1 / 7, rel=1e-6)


def test_the_draws_follow_the_key_and_the_posterior():
    problem = pb.Problem(lambda h, x: ndtr(h), X, PRIOR)
    risks = [
        problem.certify(Gaussian(mean), key=jax.random.key(seed), draws=N).empirical_risk
        for mean, seed in [(0.0, 0), (0.0, 0), (0.0, 1), (1e-9, 0)]
    ]
    assert risks[0] == risks[1] and min(abs(np.subtract(risks[2:], risks[0]))) > 1e-5


STATISTICS = {
    "empirical_bernstein": lambda table: table.var(axis=0, ddof=1),
    "unexpected_bernstein": lambda table: (table**2).mean(axis=0),
    "split_kl": lambda table: np.maximum(0, table - 0.5).mean(axis=0),
}


@pytest.mark.parametrize("side", ["upper", "lower"])
@pytest.mark.parametrize("bound", STATISTICS)
def test_sampled_statistics_are_unbiased_and_corrected(bound, side):
    problem = pb.Problem(look_up, 2 + 3 * TABLE, UNIFORM, bound=bound, side=side, loss_range=(2, 5))
    found = problem.certify(CHOICE, key=KEY, draws=30_000)
    table = TABLE if side == "upper" else 1 - TABLE
    true = STATISTICS[bound](table) @ WEIGHTS
    ((name, sampled),) = found.statistics.items()
    traced = jax.jit(partial(problem.measure, draws=30_000))(CHOICE, key=KEY)._evidence
    assert [sampled, traced.statistics[name]] == pytest.approx([true] * 2, rel=0.03, abs=2e-4)
    unsampled = pb.certify(
        table.mean(axis=0) @ WEIGHTS, found.kl, N, 0.04, bound=bound, statistics={name: true}
    )
    shortfall = (found.bound - 2 if side == "upper" else 5 - found.bound) / 3
    assert unsampled.bound < shortfall < unsampled.bound + 0.03 and found.verify()


def test_a_sampled_variance_shares_the_sampling_delta_with_the_risk():
    found = pb.Problem(look_up, TABLE, UNIFORM, bound="empirical_bernstein").certify(
        CHOICE, key=KEY, draws=N
    )
    radius = math.log(2 / 0.01) / N
    risk = float(exact.kl_inverse(found.empirical_risk, radius, 1))
    variance = float(exact.kl_inverse(2 * found.statistics["variance"], radius, 1)) / 2
    options = {"bound": "empirical_bernstein", "statistics": {"variance": variance}}
    assert found.bound == pytest.approx(pb.certify(risk, found.kl, N, 0.04, **options).bound)


@pytest.mark.parametrize("side", ["upper", "lower"])
def test_exact_squares_give_a_safe_variance(side):
    options = {"squares": partial(averaged, power=2), "side": side, "loss_range": (2, 5)}
    table = TABLE if side == "upper" else 1 - TABLE
    problem = partial(pb.Problem.exact, averaged, 2 + 3 * TABLE, UNIFORM, **options)
    found = problem(bound="empirical_bernstein").certify(CHOICE)
    own, between = (
        table.var(axis=0, ddof=1) @ WEIGHTS,
        np.cov(table.mean(0), aweights=WEIGHTS, ddof=0),
    )
    assert found.statistics["variance"] == pytest.approx(own + between * N / (N - 1), rel=1e-5)
    second = problem(bound="unexpected_bernstein").certify(CHOICE).statistics["second_moment"]
    assert second == pytest.approx((table**2).mean(axis=0) @ WEIGHTS, rel=1e-6) and found.verify()
    assert "safe side" not in repr(found) and "exact means" in "".join(found.assumptions)


def test_a_reward_is_bounded_from_below_in_its_units():
    options = {
        "side": "lower",
        "loss_range": (-10, 30),
        "units": "points",
        "assumptions": ["Fair dice."],
    }
    found = pb.Problem.exact(averaged, 40 * TABLE - 10, UNIFORM, **options).certify(CHOICE)
    kl = stats.entropy(WEIGHTS, np.ones(5))
    expected = 40 * seeger(TABLE.mean(axis=0) @ WEIGHTS, kl, N, 0.05, end=0) - 10
    assert found.bound == pytest.approx(expected, rel=1e-6) and found.bound <= expected
    assert (found.quantity, found.units, found.side) == ("reward", "points", "lower")
    assert "Fair dice." in found.assumptions


def test_a_group_counts_once():
    groups = np.random.default_rng(1).permutation(np.r_[np.zeros(200, int), np.arange(1, 101)])
    rows = np.where(groups == 0, np.linspace(0, 1, N), 0.1)
    mean = pd.Series(rows).groupby(groups).mean().mean()
    names = groups.astype(str)
    closed = pb.Problem.exact(lambda q, rows: rows, rows, PRIOR, groups=names).certify(PRIOR)
    problem = pb.Problem(lambda h, row: row, rows, PRIOR, groups=names)
    drawn = problem.certify(PRIOR, key=KEY, draws=50_000)
    assert closed.empirical_risk == pytest.approx(mean) and closed.n == drawn.n == problem.n == 101
    for risk in (drawn.empirical_risk, problem.measure(PRIOR, key=KEY, draws=50_000).risk):
        assert risk == pytest.approx(mean, abs=5e-4)
    assert problem.batch(KEY, 20_000).mean() == pytest.approx(mean, abs=2e-3)


@pytest.mark.parametrize("bad", [1.01, -0.01, np.inf])
def test_a_loss_that_leaves_its_range_is_an_error_or_nan(bad):
    rows = np.arange(N) == 123
    for problem in (
        pb.Problem(lambda h, row: jnp.where(row, bad, 0.5), rows, PRIOR),
        pb.Problem.exact(lambda q, rows: jnp.where(rows, bad, 0.5), rows, PRIOR),
    ):
        with pytest.raises(ValueError, match=f"the loss is {bad} in row 123, outside loss_range"):
            problem.certify(PRIOR, key=KEY, draws=N)
        assert np.isnan(problem.measure(PRIOR, key=KEY, draws=N).risk)


def test_nan_never_becomes_a_bound():
    with pytest.raises(ValueError, match="the posterior's KL must be"):
        pb.Problem(errs, (X, Y), PRIOR).certify(Gaussian(np.full(3, np.nan)), key=KEY)
    with pytest.raises(ValueError, match="the loss is nan in row"):
        pb.Problem(lambda h, x: jnp.sqrt(h) * 0, X, PRIOR).certify(PRIOR, key=KEY)
    with pytest.raises(ValueError, match="data holds NaN in row 2"):
        pb.Problem(errs, {"x": [0, 1, np.nan]}, PRIOR)


WIDE = Gaussian(np.zeros(3), np.full(3, 800.0))  # whose scale is infinite
OVERFLOWS = {
    "a local product": (lambda w, x: jnp.exp(1e3 * x[:1]) @ w[0] <= 0, Gaussian([np.ones(1)])),
    "a real product": (lambda w, x: jnp.exp(1e3 * x) @ w <= 0, Laplace(np.zeros(3))),
    "a scale": (lambda w, x: (x * w).sum() <= 0, WIDE),
    "a correlated scale": (lambda w, x: (x * w).sum() <= 0, FullGaussian.from_gaussian(WIDE)),
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_an_overflow_is_never_scored_as_no_loss(name):
    loss, prior = OVERFLOWS[name]
    problem = pb.Problem(loss, X, prior)
    with pytest.raises(ValueError, match=r"the loss is nan in row \d+.*finite"):
        problem.certify(prior, key=KEY, draws=N)
    assert np.isnan(problem.measure(prior, key=KEY, draws=N).risk)


def test_rows_that_overflow_a_float32_loss_are_refused():
    def loss(w, x):
        return jax.lax.scan(lambda s, term: (s + term, None), np.float32(0), w * x)[0] <= 0

    with jax.enable_x64(True), pytest.raises(ValueError, match="overflows float32"):
        pb.Problem(loss, 1e39 * X, PRIOR).certify(POSTERIOR, key=KEY, draws=N)


def test_float32_is_widened_and_what_stays_narrow_rounds_outward():
    seen = []

    def loss(w, row):
        seen.append((w.dtype, row[0].dtype))
        return errs(w, row)

    narrow = jax.tree.map(np.float32, POSTERIOR)
    found = pb.Problem(loss, (np.float32(X), Y), PRIOR).certify(narrow, key=KEY, draws=N)
    assert {*sum(seen, ())} == {np.dtype(np.float64)} and found.kl == pytest.approx(KL, rel=2e-9)
    for side, risk in [("upper", 0.501), ("lower", 0.4999)]:  # both are 0.5 in bfloat16
        rows = np.full(N, risk)
        problem = pb.Problem.exact(lambda q, x: x.astype("bfloat16"), rows, PRIOR, side=side)
        assert 1 < (problem.certify(PRIOR).empirical_risk - 0.5) / (risk - 0.5) < 50


def test_a_posterior_cannot_hide_labels_in_the_rounding_of_a_product():
    """Its noise is so small that the product is drawn weight by weight, or else gives NaN."""
    problem, tiny = pb.Problem(errs, (X, Y), PRIOR), Gaussian(POSTERIOR.mean, -17.9 * np.ones(3))
    huge = Gaussian(1e8 * tiny.mean, tiny.log_scale)
    with jax.enable_x64(True):
        risks = [problem.measure(q, key=KEY, draws=N).risk for q in (tiny, huge)]
    errors = np.mean(Y * X[:, 0] <= 0)
    assert risks[0] == pytest.approx(errors) and np.isnan(risks[1])
    assert problem.certify(huge, key=KEY, draws=N).empirical_risk == pytest.approx(errors)


class Coin(NamedTuple):
    logit: float

    def sample(self, key):
        return jax.random.bernoulli(key, jax.nn.sigmoid(self.logit))

    def kl(self, prior):
        return pb.kl(jax.nn.sigmoid(self.logit), prior)


def test_a_users_own_family_is_named_and_its_own_sample_is_used():
    found = pb.Problem(lambda h, x: h, X, 0.5).certify(Coin(-2.0), key=KEY, draws=20_000)
    assert found.empirical_risk == pytest.approx(0.1192, abs=0.01)
    assert "Coin" in found.assumptions[-1]

    class Shifted(Gaussian):
        def sample(self, key):
            return super().sample(key) + 100

    found = pb.Problem(lambda h, x: h > 0, X, PRIOR).certify(Shifted(0.0), key=KEY, draws=N)
    assert found.empirical_risk == 1 and "Shifted" in found.assumptions[-1]


@pytest.mark.parametrize("prior_mean", [0.0, {"column": None, "w": 0.0}])
def test_an_index_that_no_kl_pays_for_must_be_in_the_prior(prior_mean):
    def stump(h, row):
        return row[1] * h["w"] * row[0][h["column"]] <= 0

    posterior, same = (Gaussian({"column": np.int32(0), "w": w}) for w in (2.0, 0.0))
    for prior in (Gaussian(prior_mean), Mixture([same, Gaussian(prior_mean)])):
        for method in (
            pb.Problem(stump, (X, Y), prior).certify,
            pb.Problem(stump, (X, Y), prior).measure,
        ):
            with pytest.raises(ValueError, match=r"leaf 'column' .*is not floating-point"):
                method(posterior, key=KEY)
    assert pb.Problem(stump, (X, Y), same).certify(posterior, key=KEY, draws=N).kl == pytest.approx(
        2
    )
    other = Gaussian({"column": np.int32(1), "w": 0.0})
    assert pb.Problem(stump, (X, Y), other).certify(posterior, key=KEY, draws=N).vacuous


def test_a_loss_that_runs_only_in_float32_is_certified_in_that():
    start = jnp.zeros((), jnp.float32)

    def loss(w, row):
        return row[1] * jax.lax.scan(lambda s, term: (s + term, None), start, w * row[0])[0] <= 0

    found = pb.Problem(loss, (X, Y), PRIOR).certify(POSTERIOR, key=KEY, draws=30_000)
    assert found.empirical_risk == pytest.approx(RISKS.mean(), abs=5e-3)
    assert found.kl == pytest.approx(KL, rel=2e-9) and "in float32" in found.assumptions[-1]


def test_rows_may_be_any_pytree_with_tables_lists_and_keys():
    data = {"x": pd.DataFrame(X), "y": Y.tolist(), "key": jax.random.split(KEY, N)}

    def loss(w, row):
        return errs(w["w"], (row["x"], row["y"])) * (jax.random.uniform(row["key"]) < 2)

    posterior = Laplace({"w": POSTERIOR.mean}, -20.0)
    found = pb.Problem(loss, data, Laplace(0.0)).certify(posterior, key=KEY, draws=N)
    assert found.empirical_risk == pytest.approx(np.mean(Y * X[:, 0] <= 0))


def test_memory_does_not_grow_with_the_draws_or_the_rows():
    def loss(w, x):
        return jnp.tanh(w * x).mean() ** 2

    def needed(rows, draws):
        def work(posterior, data):
            problem = pb.Problem(loss, data, PRIOR)
            slope = jax.grad(problem.objective)(posterior, KEY)
            return slope, problem.measure(posterior, key=KEY, draws=draws).risk

        program = jax.jit(work).lower(
            Gaussian(np.zeros(1000, np.float32)), np.ones(rows, np.float32)
        )
        return program.compile().memory_analysis().temp_size_in_bytes

    assert needed(100_000, 10**7) < needed(1000, 1000) + 100_000 * 100
    problem = pb.Problem(lambda h, x: h > 0, X, PRIOR)
    problem.certify(PRIOR, key=KEY, draws=1000)

    def peak(draws):
        tracemalloc.start()
        problem.certify(PRIOR, key=KEY, draws=draws, progress=False)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(1_000_000) < peak(250_000) + 750_000  # not even a byte for each further draw


SAMPLED, CLOSED = partial(pb.Problem, errs, (X, Y), PRIOR), partial(pb.Problem.exact, averaged)
MISUSES = {
    "loss must be a function": lambda: pb.Problem(X, errs, PRIOR),
    "one entry for each row": lambda: pb.Problem(errs, (X, Y[1:]), PRIOR),
    "a list of 300 arrays": lambda: pb.Problem(errs, [*X], PRIOR),
    "only numbers": lambda: pb.Problem(errs, ["a", "b"], PRIOR),
    "loss_range must be": lambda: SAMPLED(loss_range=(1, 0)),
    "a list of sentences": lambda: SAMPLED(assumptions="One."),
    "delta must be": lambda: SAMPLED(delta=1),
    "groups must hold one value": lambda: SAMPLED(groups=[1, 2]),
    "unlike lever": lambda: SAMPLED(bound="lever"),
    "unlike bernstein": lambda: SAMPLED(bound="bernstein"),
    "unlike occam": lambda: SAMPLED(bound="occam"),
    "give the bound seeger": lambda: SAMPLED(bound="seeger_objective"),
    "the bound has side='lower' set": lambda: SAMPLED(
        side="upper", bound=partial(pb.bounds.seeger, side="lower")
    ),
    "needs a key": lambda: SAMPLED().certify(POSTERIOR),
    "has no sample": lambda: SAMPLED().certify(POSTERIOR.mean, key=KEY),
    "give its params": lambda: SAMPLED().certify(
        pb.minimize(lambda q: q.kl(PRIOR), POSTERIOR, steps=1), key=KEY
    ),
    "join its parts in": lambda: SAMPLED().train({"weights": POSTERIOR}, key=KEY),
    "loss must take two arguments": lambda: pb.Problem(lambda h, x, y: x @ h - y, (X, Y), PRIOR),
    "surrogate must take two arguments": lambda: SAMPLED(surrogate=lambda h: h),
    "use measure": lambda: jax.jit(lambda q: SAMPLED().certify(q, key=KEY))(POSTERIOR),
    r"one number, got shape \(3,\)": lambda: pb.Problem(jnp.multiply, X, PRIOR).certify(
        POSTERIOR, key=KEY
    ),
    "one number for each of 300 rows": lambda: pb.Problem.exact(
        lambda q, rows: rows.mean(), X, PRIOR
    ).certify(PRIOR),
    "needs squares": lambda: CLOSED(TABLE, UNIFORM, bound="empirical_bernstein"),
    "needs excess": lambda: CLOSED(TABLE, UNIFORM, bound="split_kl", squares=averaged),
    "needs float64": lambda: CLOSED(
        TABLE, UNIFORM, bound="empirical_bernstein", squares=lambda *a: averaged(*a).astype("f4")
    ).certify(CHOICE),
    "no expected square": lambda: CLOSED(
        TABLE, UNIFORM, bound="empirical_bernstein", squares=partial(averaged, power=3)
    ).certify(CHOICE),
}


@pytest.mark.parametrize("message", MISUSES)
def test_a_misuse_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISUSES[message]()
