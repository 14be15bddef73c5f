"""What a GPU needs. The compiled code is checked anywhere, and the results where there is one."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer

import pbjax as pb
from h100.pretending import traced_for
from pbjax.estimators import PACBayesClassifier
from pbjax.models.coclustering import Ratings, block_updates, initial_clusterings
from pbjax.models.linear import gibbs_risk

X, LABELS = load_breast_cancer(return_X_y=True)
INPUTS, SIGNS = np.log1p(X) - 1, 2 * LABELS - 1


def train(eta, delta):
    def statistics(w):
        return {"risk": gibbs_risk(w, INPUTS, SIGNS), "kl": w @ w / (2 * eta), "n": len(X)}

    fit = pb.minimize(
        lambda w: pb.bounds.seeger_objective(**statistics(w), delta=delta), np.zeros(30)
    )
    return statistics(fit.params)


def test_a_batch_of_trainings_never_calls_the_host():
    text = jax.jit(jax.vmap(train)).lower(jnp.ones(100), jnp.ones(100) / 9).as_text()
    assert "stablehlo.while" in text and "callback" not in text


def test_a_sweep_multiplies_at_full_precision_whatever_the_default():
    seen = []

    def fn(mu, delta):
        seen.append(str(jax.make_jaxpr(jnp.matmul)(mu, mu)))
        return {"risk": mu @ mu, "kl": 0.0, "n": 10}

    with jax.default_matmul_precision("tensorfloat32"):
        pb.sweep(fn, posteriors={"mu": np.eye(2) / 2}, delta=0.05)
    assert seen and all("HIGHEST" in program for program in seen)


WHERE_A_BOUND_IS_COMPUTED = """
import jax, pbjax as pb
from pbjax._numerics import precision
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_default_device", jax.devices("cpu")[1])  # it stands for the accelerator
def bound(risk, kl, n, delta):
    found = pb.bounds.seeger(risk, kl, n, delta)
    if not isinstance(found, jax.core.Tracer):
        seen.add((found.device.id, found.dtype.name))
    return found
for platform in ("gpu", "tpu", "METAL"):
    precision._platform, seen = lambda: platform, set()
    pb.certify(jax.numpy.float32(0.125), 5.0, 1000, 0.05, bound=bound)
    print(*seen)
"""


def test_a_device_without_float64_leaves_certificates_to_the_cpu():
    seen = subprocess.check_output([sys.executable, "-c", WHERE_A_BOUND_IS_COMPUTED], text=True)
    assert seen.splitlines() == ["(1, 'float64')", "(0, 'float64')", "(0, 'float64')"]


def swept():
    with jax.enable_x64(True):
        return pb.sweep(train, priors={"eta": [1.0, 4.0]}, delta=0.05).best().certificate


def classified():
    return PACBayesClassifier(random_state=0).fit(X, LABELS).certificate_


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="JAX finds no accelerator")
@pytest.mark.parametrize(
    ("work", "tolerance"),
    [(lambda: pb.certify(0.1, 5.0, 1000, 0.05), 1e-12), (swept, 1e-6), (classified, 1e-2)],
)
def test_certificates_agree_with_those_of_the_cpu(work, tolerance):
    certificate = work()
    with jax.default_device(jax.devices("cpu")[0]):
        assert certificate.bound == pytest.approx(work().bound, rel=tolerance)
    assert certificate.verify()


def both_ways(work):
    """What the code for a CPU gives, and what the code for an accelerator does, on this machine."""
    with traced_for("cpu"):
        plain = work()
    with traced_for("gpu"):
        return plain, work()


def test_coclustering_without_atomic_sums_makes_the_same_updates(x64):
    rng = np.random.default_rng(0)
    pairs, values = rng.integers([9, 40], size=(900, 2)), rng.integers(3, size=900)

    def work():
        ratings = Ratings(pairs, values, shape=(9, 40), labels=[0, 1, 2])
        (start,) = initial_clusterings(ratings, (2, 3), restarts=1, key=jax.random.key(0))
        return block_updates(start, ratings, 3.0, steps=3).probabilities()[0][1]

    np.testing.assert_allclose(*both_ways(work), atol=1e-9)


def test_concrete_counts_need_no_callback(monkeypatch):
    jax.clear_caches()
    monkeypatch.delattr(jax, "pure_callback")
    assert float(pb.bounds.test_set(0, 100, 0.05)) == pytest.approx(1 - 0.05**0.01, rel=1e-5)
    assert 0.1 < pb.bounds.transductive(0.1, 2.0, 100, 0.05, unlabelled=77) < 0.5
