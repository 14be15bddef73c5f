import numpy as np
import pytest
from scipy import optimize, special, stats
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC

from pbjax import bounds
from pbjax.models.linear import svm_grid
from pbjax.models.linear._svm_grid import directed_kl


def data(rows, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=rows)
    return rng.normal(size=(rows, 3)) + 2.2 * y[:, None] * [1, 0.5, 0] - 0.8, np.array(["a", "b"])[
        y
    ]


X, Y = data(300)
SIGNS = np.where(Y == "b", 1, -1)
FRESH = data(40_000, 1)
SMALL = {"sigma": [1, 3], "C": [0.1, 1, 10]}


def gaussian_kl(mean, prior_mean, direction, tau):
    """The textbook formula, with matrices."""
    u = direction / np.linalg.norm(direction)
    covariance = np.eye(len(mean)) + (tau**2 - 1) * np.outer(u, u)
    precision, gap = np.linalg.inv(covariance), mean - prior_mean
    trace = np.trace(precision) - len(mean)
    return (trace + gap @ precision @ gap + np.linalg.slogdet(covariance)[1]) / 2


def primal_weights(model):
    """A linear model's mean at σ = 1, with the weight of the constant feature last."""
    bias = model.decision_function(np.zeros((1, 3)))
    return np.append(model.decision_function(np.eye(3)) - bias, bias / model.settings["intercept"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("learner", "options", "choices"),
    [
        ("svm", {"predictor": "gibbs"}, {}),
        ("svm", {}, {"margin": 8}),
        ("svm", {"prior": "learned", "tau": [1, 50]}, {"C": 3, "eta": 10, "tau": 2, "margin": 8}),
        ("svm", {"prior": "expectation", "predictor": "gibbs"}, {"eta": 10}),
        ("prior-svm", {"prior": "learned", "predictor": "gibbs"}, {"C": 3, "eta": 10}),
        (
            "eta-prior-svm",
            {"prior": "learned", "predictor": "gibbs", "eta": 1, "tau": 50},
            {"C": 3},
        ),
        ("probit", {"predictor": "gibbs"}, {}),
    ],
)
def test_every_choice_is_charged_and_the_bound_covers_predict(learner, options, choices):
    grid = svm_grid(X, Y, learner=learner, **SMALL)
    model = grid.select(**options)
    certificate = model.certificate
    assert certificate.ledger.choices == {"sigma": 2, "intercept": 2} | choices
    assert certificate.n == (150 if options.get("prior") == "learned" else 300)
    assert certificate.delta == 0.05 and certificate.verify()
    assert np.mean(model.predict(FRESH[0]) != FRESH[1]) < certificate.bound < 0.6
    coarse = grid.sweep(**options).best().value
    assert coarse - 0.01 < certificate.bound <= coarse * (1 + 1e-5)


@pytest.mark.parametrize("learner", ["svm", "prior-svm", "eta-prior-svm"])
def test_risk_and_kl_of_a_learned_prior_match_explicit_vectors(learner):
    grid = svm_grid(
        X, Y, learner=learner, kernel="linear", sigma=1, C=1, intercept=0.5, random_state=3
    )
    model = grid.select(prior="learned", tau=5)
    first, rest = np.split(grid._learner.rows.index, 2)
    svm = SVC(kernel="linear").fit(X[first], Y[first])
    direction = np.append(svm.coef_, svm.intercept_ / 0.5)
    w, eta = primal_weights(model), model.settings["eta"]
    kl = gaussian_kl(w, eta * direction / np.linalg.norm(direction), direction, 5)
    inputs = np.column_stack([X, np.full(300, 0.5)])
    leads = SIGNS * (inputs @ w) / np.linalg.norm(inputs, axis=1)
    risk = stats.norm.sf(leads[rest] - model.certificate.margin).mean()
    assert model.certificate.kl == pytest.approx(kl, rel=1e-4)
    assert model.certificate.empirical_risk == pytest.approx(risk, rel=1e-6)

    start = eta * direction / np.linalg.norm(direction)
    leads = SIGNS * (inputs @ start) / np.linalg.norm(inputs, axis=1)
    theta = model.certificate.margin
    statistics = stats.norm.sf(leads[rest] - theta).mean(), gaussian_kl(start, start, start, 5)
    untrained = bounds.seeger(*statistics, 150, 0.05 / 80) / stats.norm.cdf(theta)
    assert model.untrained_bound == pytest.approx(float(untrained), rel=1e-3)


def test_the_expectation_prior_follows_its_formula():
    grid = svm_grid(X, Y, kernel="linear", sigma=1, C=1, intercept=[0.5, 1])
    model = grid.select(prior="expectation", eta=[1, 2, 3], radius=9, predictor="gibbs")
    eta, beta = model.settings["eta"], model.settings["intercept"]
    mean = SIGNS @ np.column_stack([X, np.full(300, beta)]) / 300
    error = np.hypot(9, beta) / np.sqrt(300) * (1 + np.sqrt(2 * np.log(2 * 2 / 0.05)))
    distance = np.linalg.norm(primal_weights(model) - eta * mean) + eta * error
    assert model.certificate.kl == pytest.approx(distance**2 / 2, rel=1e-6)
    assert model.certificate.ledger.shares == {"bound": 0.025, "prior": 0.025}


def test_the_expectation_kl_covers_every_mean_within_its_error(x64):
    rng = np.random.default_rng(0)
    for _ in range(200):
        w, estimate, noise = rng.normal(size=(3, 3)) * [[4], [1], [1]]
        eta, tau, error = rng.uniform(0, 5), rng.choice([1, 1.5, 50]), rng.exponential(0.5)
        truth = estimate + error * noise / np.linalg.norm(noise)
        mu, length = np.linalg.norm(w), np.linalg.norm(estimate)
        ours = directed_kl(mu, w @ estimate / mu / length, eta, tau, length, error)
        assert ours >= gaussian_kl(w, eta * truth, truth, tau) - 1e-9
        exact = directed_kl(mu, w @ estimate / mu / length, eta, tau, length, 0.0)
        assert exact == pytest.approx(gaussian_kl(w, eta * estimate, estimate, tau), rel=1e-7)


@pytest.mark.slow
def test_descent_finds_the_minimum_that_scipy_finds_and_beats_the_svm():
    inputs = np.column_stack([X, np.full(300, 0.5)])
    signed = SIGNS[:, None] * inputs / np.linalg.norm(inputs, axis=1, keepdims=True)

    def bound(w):
        q = special.ndtr(-signed @ w).mean()
        c = (w @ w / 2 + np.log((np.sqrt(150 * np.pi) * np.exp(1 / 3600) + 2 / 3) / 0.05)) / 300
        return optimize.brentq(lambda p: stats.entropy([q, 1 - q], [p, 1 - p]) - c, q, 1 - 1e-12)

    options = {"kernel": "linear", "sigma": 1, "intercept": 0.5}
    ours, svm = (
        svm_grid(X, Y, learner=name, **options).select(predictor="gibbs") for name in ("kl", "svm")
    )
    assert ours.certificate.bound == pytest.approx(optimize.minimize(bound, np.ones(4)).fun, 1e-4)
    assert ours.certificate.bound <= svm.certificate.bound

    probit = svm_grid(X, Y, learner="probit", C=2, **options).select(predictor="gibbs")
    w = optimize.minimize(lambda w: 2 * special.ndtr(-signed @ w).sum() + w @ w / 2, np.ones(4)).x
    assert stats.pearsonr(primal_weights(probit), w).statistic > 0.9999


def test_named_callable_and_precomputed_kernels_agree():
    def kernel(A, B):
        return rbf_kernel(A, B, gamma=1 / 8)

    named, called, given = (
        svm_grid(rows, Y, C=1, **options).select(predictor="gibbs")
        for rows, options in [
            (X, {"sigma": 2}),
            (X, {"kernel": kernel}),
            (kernel(X, X), {"kernel": "precomputed"}),
        ]
    )
    new = FRESH[0][:5000]
    for model, rows in ((called, new), (given, kernel(new, X))):
        assert model.certificate.bound == pytest.approx(named.certificate.bound, rel=1e-4)
        np.testing.assert_allclose(
            model.decision_function(rows), named.decision_function(new), atol=0.02
        )
        assert "semidefinite" in model.certificate.assumptions[-1]
    rows = np.tile(kernel(X, X), (100, 1))
    error = np.mean(given.predict(rows, diagonal=1) != np.tile(Y, 100))
    assert error == pytest.approx(given.certificate.empirical_risk, abs=0.007)
    with pytest.raises(ValueError, match="diagonal"):
        given.predict(rows)


def test_a_sweep_has_an_axis_for_every_list_and_for_delta():
    grid = svm_grid(X, Y, kernel="poly", intercept=1, **SMALL)
    options = {"prior": "learned", "eta": [1, 10], "tau": [1, 5], "predictor": "gibbs"}
    cells = grid.sweep(mu=[1, 3, 10, 30], delta=[0.01, 0.1], **options)
    assert list(cells.axes) == ["sigma", "C", "eta", "tau", "mu", "delta"]
    assert (np.diff(cells.values, axis=-1) <= 0).all()


def test_a_transductive_certificate_covers_the_rest_of_the_pool():
    model = svm_grid(X[:200], Y[:200], **SMALL).select(unlabelled=100)
    assert np.mean(model.predict(X[200:]) != Y[200:]) < model.certificate.bound < 1
    assert model.certificate.theorem == "transductive" and model.certificate.verify()


@pytest.mark.parametrize("learner", ["svm", "prior-svm", "eta-prior-svm", "kl"])
def test_rows_without_information_get_an_honest_certificate(learner):
    grid = svm_grid(np.zeros((4, 2)), [0, 0, 0, 1], learner=learner, kernel="linear", intercept=1)
    assert grid.select(prior="learned", predictor="gibbs").certificate.bound > 0.5


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"learner": "tree"}, {}, "learner must be one of"),
        ({"sigma": [1, -1]}, {}, "sigma must be positive"),
        ({"kernel": "precomputed"}, {}, "must be square"),
        ({"kernel": lambda A, B: np.tanh(A @ B.T)}, {}, "not positive semidefinite"),
        ({}, {"eta": 1}, "eta and tau need"),
        ({}, {"prior": "learned", "tau": 0.5}, "tau must be"),
        ({"kernel": "linear", "C": 1}, {"prior": "expectation"}, "needs radius"),
        ({"kernel": "linear", "C": 1}, {"prior": "expectation", "radius": 1}, "but a row has"),
        ({}, {"prior": "expectation", "unlabelled": 5}, "needs a distribution"),
    ],
)
def test_bad_settings_are_named(settings, options, message):
    with pytest.raises(ValueError, match=message):
        svm_grid(X, Y, **settings).select(**options)
