"""`train_and_certify` on a problem whose true risk is known, and what each step may see."""

import zipfile
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import pbjax as pb
from pbjax import Rows, bounds
from pbjax.models import neural
from pbjax.models._networks.network import soft_error
from pbjax.posteriors import Gaussian, Laplace

KEY, N = jax.random.key(0), 400
RNG = np.random.default_rng(0)
Y = RNG.integers(2, size=N)
X = (RNG.normal(size=(N, 2)) + np.outer(2 * Y - 1, [1.5, 0])).astype(np.float32)
OWN, UNSEEN = (part.index for part in Rows((X, Y)).split(0.5, key=KEY))
START = {"w": np.float32([0.05, 0.1])}
QUICK = {"key": KEY, "steps": 150, "prior_steps": 150, "batch_size": 50, "draws": 10_000}


def score(params, x):
    return x @ params["w"]


def run(X=X, y=Y, apply_fn=score, params=START, **options):
    return neural.train_and_certify(apply_fn, params, X, y, **QUICK | options)


def true_risk(w):
    return np.mean(stats.norm.sf(1.5 * w[..., 0] / np.linalg.norm(w, axis=-1)))


def gibbs_risk(posterior):
    noise = np.random.default_rng(1).normal if isinstance(posterior, Gaussian) else RNG.laplace
    return true_risk(noise(posterior.mean["w"], np.exp(posterior.log_scale["w"]), (10**4, 2)))


@pytest.fixture(scope="module")
def learned():
    return run(prior_rows=OWN)


def test_a_learned_prior_is_certified_on_the_other_rows(learned):
    c, unseen = learned.certificate, UNSEEN
    assert (c.n, c.delta, c.theorem, c.draws) == (200, 0.05, "test_set", None) and c.verify()
    assert stats.binom.cdf(round(200 * c.empirical_risk), 200, c.bound) == pytest.approx(0.0475)
    assert gibbs_risk(learned.posterior) < c.bound <= learned.untrained_bound < 0.35
    mistakes = np.asarray(score(learned.prior.mean, X[unseen]) > 0) != Y[unseen]
    assert learned.holdout.empirical_risk == mistakes.mean() and learned.holdout.delta == 0.05
    assert sum(learned.kl_by_leaf.values()) == c.kl and set(learned.bound_rows) == set(unseen)
    assert set(learned.seconds) == {"prior", "posterior", "certificate"}


def test_a_kept_prior_is_its_mean_or_is_drawn_afresh_for_each_row():
    fixed, noisy = run(predictor="deterministic"), run(prior_scale=1.0, steps=1)
    unseen = fixed.bound_rows
    assert fixed.certificate.empirical_risk == np.mean(fixed.predict(X[unseen]) != Y[unseen])
    assert fixed.certificate.bound < 1.02 * fixed.holdout.bound
    c, risk = noisy.certificate, gibbs_risk(noisy.posterior)
    assert c.theorem == "test_set" and risk > 2 * noisy.holdout.empirical_risk
    assert c.empirical_risk == pytest.approx(risk, abs=0.08)


def test_a_kept_prior_from_the_grid_is_given_as_the_posterior():
    network = run(prior_scale="grid", predictor="deterministic", steps=1)
    assert network.certificate.theorem == "test_set"
    log_scale = network.prior.distribution.log_scale
    np.testing.assert_allclose(network.posterior.log_scale["w"], [log_scale] * 2, rtol=1e-6)


def test_a_posterior_that_beats_a_poor_prior_has_a_twentieth_of_every_share():
    network = run(prior_steps=1, prior_scale=0.1)
    c = network.certificate
    assert [c.ledger.delta(), c.ledger.delta("monte_carlo")] == pytest.approx([0.002, 0.0005])
    assert gibbs_risk(network.posterior) < c.bound < network.untrained_bound and c.kl > 0


def test_the_prior_owes_nothing_to_the_bounds_rows(learned):
    inputs, labels = X.copy(), Y.copy()
    inputs[UNSEEN], labels[UNSEEN] = 100 * X[UNSEEN], 1 - Y[UNSEEN]
    other = run(inputs, labels, prior_rows=OWN)
    assert jax.tree.all(jax.tree.map(np.array_equal, other.prior, learned.prior))
    assert other.certificate.bound > 0.6


def test_another_key_keeps_the_rows_and_augmentation_reaches_only_the_prior():
    flipped = run(key=jax.random.key(1), prior_rows=OWN, augment=lambda key, x: -x)
    mistakes = np.asarray(score(flipped.prior.mean, X[UNSEEN]) > 0) != Y[UNSEEN]
    assert flipped.holdout.empirical_risk == mistakes.mean() > 0.7


@pytest.mark.parametrize("family", ["gaussian", "laplace"])
def test_a_prior_at_the_start_pays_for_its_scale(family):
    network = run(prior="init", family=family, prior_scale="grid")
    c, index = network.certificate, network.prior.index
    assert np.exp(2 * network.prior.distribution.log_scale) == pytest.approx(
        0.1 / np.exp(index / 100)
    )
    assert c.n == len(network.bound_rows) == N and c.verify()
    assert [*c.ledger.weights.values()] == [pytest.approx(6 / (np.pi * index) ** 2)]
    assert gibbs_risk(network.posterior) < c.bound < 0.4 and network.holdout is None
    np.testing.assert_array_equal(network.prior.mean["w"], START["w"])
    errors = np.mean(network.predict(np.tile(X, (25, 1)), key=KEY) != np.tile(Y, 25))
    assert errors == pytest.approx(c.empirical_risk, abs=0.012)


def test_by_default_the_mean_and_each_layers_scale_come_from_charged_lists():
    network = run(prior="init")
    c, prior, layers = network.certificate, network.prior.distribution, len(START)
    assert c.ledger.choices == {"prior's mean": 2, "scales of the layers": 12**layers}
    assert not np.any(prior.mean["w"]) or np.array_equal(prior.mean["w"], START["w"])
    powers = np.log2(np.exp(prior.log_scale["w"]) / np.sqrt(np.mean(START["w"] ** 2)))
    assert np.isclose(np.ravel(powers)[:, None], range(-8, 4), atol=1e-4).any(axis=1).all()
    assert gibbs_risk(network.posterior) < c.bound < 0.4


def test_every_route_to_a_certificate_pays_for_a_picked_prior(x64):
    prior = neural.PickedPrior(Gaussian(START), {"scales": 1000})
    posterior, drawing = Gaussian(START, -1.0), {"key": KEY, "draws": 1}
    problem, stages = neural.NetworkProblem(score, X, Y, prior), np.arange(N) % 2
    chain = neural.certify_recursive(
        score, [posterior] * 2, prior, X, Y, stage_of_row=stages, **drawing
    )
    for found in [
        pb.sweep(lambda delta: problem.measure(posterior, **drawing), delta=0.05)
        .best()
        .certificate,
        problem.certify_network(posterior, **drawing).certificate,
        neural.certify_posterior(score, posterior, prior, X, Y, **drawing),
        neural.certify_draw(score, posterior, prior, X, Y, key=KEY)[1],
        *chain.parts.values(),
    ]:
        assert found.ledger.choices == {"scales": 1000}


@pytest.mark.parametrize(("stages", "theorem"), [(None, "weighted_draws"), (0, "disintegrated")])
def test_a_deterministic_network_is_the_one_that_predicts(stages, theorem):
    network = run(prior="init", predictor="deterministic", anneal_stages=stages)
    c = network.certificate
    assert c.theorem == theorem and c.ledger.shares == {"bound": 0.05} and c.verify()
    assert c.empirical_risk == np.mean(network.predict(X) != Y)
    assert c.empirical_risk == np.mean(np.asarray(score(network.params, X) > 0) != Y)
    assert true_risk(np.asarray(network.params["w"])) < c.bound


def test_later_changes_to_the_model_do_not_reach_the_result(tmp_path):
    def apply_fn(params, x):
        return params["sign"] * score(params, x)

    params = START | {"sign": np.ones((), np.float32)}
    network = run(
        apply_fn=apply_fn, params=params, only="w", prior="init", predictor="deterministic"
    )
    params["sign"] *= -1
    network.params["w"] *= -1
    network.save(tmp_path / "network")
    narrow = jax.tree.map(jnp.bfloat16, params)
    loaded = neural.CertifiedNetwork.load(tmp_path / "network", apply_fn, narrow)
    assert np.mean(loaded.predict(X) != Y) == network.certificate.empirical_risk
    np.testing.assert_array_equal(loaded.params["w"], network.params["w"], strict=True)


@pytest.mark.slow
def test_a_stage_owes_nothing_to_later_rows(monkeypatch):
    # A split by content would change with the labels.
    monkeypatch.setattr(Rows, "order", lambda rows, rng: rng.permutation(len(rows)))
    network, labels = run(prior="recursive", stages=2), Y.copy()
    labels[network.bound_rows] ^= 1
    other, c = run(y=labels, prior="recursive", stages=2), network.certificate
    assert jax.tree.all(jax.tree.map(np.array_equal, other.prior, network.prior))
    assert [part.n for part in c.parts.values()] == [400, 200, 200, 200] and c.verify()
    assert [bool(part.ledger.weights) for part in c.parts.values()] == [True] + [False] * 3
    assert gibbs_risk(network.posterior) < c.bound < 0.3
    assert sum(network.kl_by_leaf.values()) == pytest.approx(c.kl)


def test_the_steps_one_by_one():
    own, unseen = OWN, UNSEEN
    settings = {"key": KEY, "steps": 150, "batch_size": 50}
    mean = neural.train_prior(score, START, X[own], Y[own], optimizer=optax.sgd(0.1), **settings)
    prior = Laplace.isotropic(mean, scale=2.0)
    trained = neural.train_posterior(
        score, prior, X[unseen], Y[unseen], objective=bounds.empirical_bernstein, **settings
    )
    before, after = (
        neural.certify_posterior(score, q, prior, X[unseen], Y[unseen], key=KEY, draws=10_000)
        for q in (prior, trained.posterior)
    )
    assert gibbs_risk(trained.posterior) < after.bound < before.bound - 0.05


@pytest.mark.parametrize(
    "objective",
    [bounds.quadratic, bounds.bernstein, bounds.unexpected_bernstein, bounds.split_kl],
)
def test_objectives_get_their_statistics_from_the_losses(objective):
    losses = np.float32([0.1, 0.2, 0.9, 0.4])
    further = {
        "bernstein": [0.095 * 1000 / 999],
        "unexpected_bernstein": [0.255],
        "split_kl": [0.1],
    }
    expected = objective(0.4, *further.get(objective.__name__, []), 0.0, 1000, 0.05)

    def surrogate(scores, labels):
        return losses + scores[:, 1] - jax.lax.stop_gradient(scores[:, 1])

    options = {"objective": objective, "surrogate": surrogate, "n": 1000, "batch_size": 4}
    prior = Gaussian.isotropic(START, scale=0.1)
    trained = neural.train_posterior(score, prior, X, Y, key=KEY, steps=1, **options)
    assert trained.trace[0] == pytest.approx(float(expected), rel=1e-4)


def test_the_surrogate_is_bounded_and_ignores_the_scale_of_the_scores():
    logits, labels = RNG.normal(size=(50, 4)), RNG.integers(4, size=50)
    losses = jax.jit(soft_error)(logits, labels)
    assert 0 <= losses.min() < 0.1 and 0.9 < losses.max() <= 1
    np.testing.assert_allclose(jax.jit(soft_error)(1e3 * logits + 7, labels), losses, atol=1e-5)


@pytest.fixture
def flax_model(nnx):
    class Classifier(nnx.Module):
        def __init__(self, rngs):
            self.body = nnx.Conv(1, 3, (2,), rngs=rngs)
            self.norm = nnx.BatchNorm(6, use_running_average=True, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)
            self.head = nnx.Linear(6, 2, rngs=rngs)

        def __call__(self, x):
            return self.head(self.dropout(self.norm(self.body(x[..., None]).reshape(len(x), -1))))

    return (lambda model, x: model(x)), (lambda seed: Classifier(nnx.Rngs(seed))), "head"


@pytest.fixture
def equinox_model():
    def build(seed):
        return eqx.nn.MLP(2, 2, 8, 1, key=jax.random.key(seed))

    return (lambda model, x: jax.vmap(model)(x)), build, "layers/1"


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["flax_model", "equinox_model"])
def test_a_head_on_a_frozen_body_trains_and_reloads(framework, request, tmp_path):
    apply_fn, build, head = request.getfixturevalue(framework)
    model = build(0)
    network = run(apply_fn=apply_fn, params=model, only=head, prior="init", steps=300)
    assert len(network.kl_by_leaf) == 2 and all(k.startswith(head) for k in network.kl_by_leaf)
    assert network.certificate.bound < 0.4 and type(network.params) is type(model)
    pairs = zip(*map(jax.tree.leaves, (model, network.params)), strict=True)
    assert sum(old is not new for old, new in pairs) == 2

    network.save(tmp_path / "network")
    loaded = neural.CertifiedNetwork.load(tmp_path / "network", apply_fn, build(1))
    assert (loaded.certificate, loaded.kl_by_leaf) == (network.certificate, network.kl_by_leaf)
    np.testing.assert_array_equal(loaded.predict(X, key=KEY), network.predict(X, key=KEY))
    again = neural.certify_posterior(
        apply_fn, loaded.posterior, loaded.prior, X, Y, key=KEY, params=loaded.params, draws=10_000
    )
    assert again == network.certificate


def test_a_checkpoint_resumes_and_refuses_another_split(tmp_path):
    first = run(checkpoint=tmp_path)
    written = {file.name: file.stat().st_mtime_ns for file in tmp_path.iterdir()}
    assert run(checkpoint=tmp_path).certificate == first.certificate
    assert written == {name: (tmp_path / name).stat().st_mtime_ns for name in written}
    with pytest.raises(ValueError, match="differs in its data"):
        run(checkpoint=tmp_path, prior_rows=OWN)


def test_version_1_opens_whole(frozen):
    params = START | {"b": np.float32(3)}  # such a leaf was not stored then
    network = neural.CertifiedNetwork.load(frozen / "network-v1.pbjax", score, params)
    assert network.params["b"] == 3
    c = network.certificate
    assert c.verify() and network.holdout.verify() and c.bound <= network.untrained_bound
    assert neural.kl_by_leaf(network.posterior, network.prior) == pytest.approx(network.kl_by_leaf)
    assert gibbs_risk(network.posterior) < c.bound < 0.35


def test_loading_refuses_another_model_and_damage(learned, tmp_path):
    learned.save(path := tmp_path / "network")
    load = partial(neural.CertifiedNetwork.load, path)
    with pytest.raises(ValueError, match="does not give the scores"):
        load(lambda params, x: -score(params, x), START)
    with pytest.raises(ValueError, match=r"at 'w', .* has \(2,\) and params has \(3,\)"):
        load(score, {"w": jnp.zeros(3)})
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for missing in members:
        with zipfile.ZipFile(path, "w") as archive:
            for name in members.keys() - {missing}:
                archive.writestr(name, members[name])
        with pytest.raises(ValueError, match="is damaged"):
            load(score, START)


BAD = {
    "prior must be one of": {"prior": "origin"},
    "about a Gibbs predictor": {"prior": "recursive", "predictor": "deterministic"},
    "train a learned prior": {"prior": "init", "augment": lambda key, x: x},
    r"'head' picks none of the weights, which are \['w'\]": {"only": ["w", "head"]},
    "prior_scale must be positive": {"prior_scale": {"w": -1.0}},
    "400 rows are too few for stages=12": {"prior": "recursive", "stages": 12},
    "prior_fraction must be": {"prior_fraction": 1},
    "positions from 0 to 399.* got .-1": {"prior_rows": [-1, 5]},
    "positions from 0 to 399.* got .0.5": {"prior_rows": [0.5]},
    "positions from 0 to 399.* got array": {"prior_rows": Y == 1},
    "positions from 0 to 399.* got Rows": {"prior_rows": Rows(X)},
    "each only once": {"prior_rows": [3, 3]},
    "some of the rows and not all": {"prior_rows": range(N)},
    "must name some": {"prior_rows": []},
    "a part of a group": {"prior_rows": OWN, "groups": np.arange(N) // 2},
    "counts every row": {"prior_rows": OWN, "prior": "init"},
    "200 of the 400 rows": {"prior_rows": OWN, "prior_fraction": 0.8},
    "nothing to certify on": {"X": np.tile(X[:10], (40, 1)), "y": np.tile(Y[:10], 40)},
    "unlike tandem": {"objective": bounds.tandem},
    "prior_steps must be": {"prior_steps": 0},
    "optimizer must be like": {"optimizer": optax.adam},
    "one number for each of": {"prior": "init", "surrogate": lambda scores, y: scores.sum()},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_settings_are_named_before_any_training(message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        run(**BAD[message], checkpoint=tmp_path)
    assert not [*tmp_path.iterdir()]
