"""What a GPU needs. The compiled code is checked anywhere, and the results where there is one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer

import pbjax as pb
from pbjax.estimators import PACBayesClassifier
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
