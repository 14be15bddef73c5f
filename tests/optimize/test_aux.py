import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pbjax as pb

DATA = np.linspace(0, 4, 42, dtype=np.float32)
KINDS = {
    "lbfgs": {},
    "adam": {"optimizer": optax.adam(0.3)},
    "batches": {"optimizer": optax.adam(0.3), "batch_size": 8},
}


def parts(x, rows, weight=1.0):
    risk, kl = jnp.mean(jnp.cosh(x - rows)), x**2
    aux = {"risk": risk, "kl": kl, "gaps": x - rows, "high": x > 1, "broken": jnp.sqrt(-risk)}
    return risk + weight * kl, aux


def train(objective=parts, **options):
    return pb.minimize(objective, 0.0, data=DATA, steps=30, **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_aux_follows_the_run_and_does_not_change_it(kind, tmp_path):
    fit = train(has_aux=True, checkpoint=tmp_path / "run.zip", **KINDS[kind])
    plain = train(lambda x, rows: parts(x, rows)[0], **KINDS[kind])
    np.testing.assert_allclose(fit.trace, plain.trace, rtol=1e-6)
    assert len(jax.tree.leaves(plain)) == 5 and plain.aux is plain.traces is plain.state is None
    np.testing.assert_allclose(fit.traces["risk"] + fit.traces["kl"], fit.trace, rtol=1e-6)
    assert fit.traces["gaps"] is None and set(fit.traces["high"].tolist()) == {0.0, 1.0}
    x = float(fit.params)
    assert fit.aux["risk"] == pytest.approx(np.cosh(x - DATA).mean(), 1e-6)
    np.testing.assert_allclose(fit.aux["gaps"], x - DATA[: KINDS[kind].get("batch_size")], 1e-6)
    resumed = train(has_aux=True, checkpoint=tmp_path / "run.zip", **KINDS[kind])
    np.testing.assert_array_equal(resumed.traces["kl"], fit.traces["kl"])


@pytest.mark.parametrize("kind", ["lbfgs", "batches"])
def test_under_vmap_the_traces_are_padded_as_the_trace_is(kind):
    def run(weight):
        return train(lambda x, rows: parts(x, rows, weight), has_aux=True, **KINDS[kind])

    weights = np.float32([0.1, 3, np.nan])
    fit = jax.jit(jax.vmap(run))(weights)
    whole = fit.traces["risk"] + weights[:, None] * fit.traces["kl"]
    np.testing.assert_allclose(whole, fit.trace, rtol=1e-6)
    assert np.isnan(fit.traces["kl"][2, 1:]).all()
    np.testing.assert_allclose(fit.aux["kl"], fit.params**2, rtol=1e-6)


def test_a_last_batch_of_one_row_may_squeeze_a_leaf():
    def objective(x, rows):
        return jnp.mean((x - rows) ** 2), {"gaps": (x - rows).squeeze(), "mean": rows.mean()}

    fit = train(objective, batch_size=41, has_aux=True)
    assert fit.traces["gaps"] is None and fit.aux["mean"] == pytest.approx(2, 1e-6)


@pytest.mark.slow
def test_a_sweep_certifies_from_the_aux_and_stores_it(tmp_path):
    def cell(prior, delta):
        def objective(x):
            aux = {"risk": jax.nn.sigmoid(-x), "kl": (x - prior) ** 2 / 2}
            return pb.bounds.seeger_objective(aux["risk"], aux["kl"], 100, delta), aux

        fit = pb.minimize(objective, 0.0, steps=20, has_aux=True)
        return {**fit.aux, "n": 100, "fit": fit}

    found = pb.sweep(cell, priors={"prior": [0.0, 1.0]}, delta=0.05)
    x = float(found.best().params)
    assert found.best().certificate.empirical_risk == pytest.approx(1 / (1 + np.exp(x)), 1e-12)
    found.save(tmp_path / "sweep.zip")
    stored = type(found).load(tmp_path / "sweep.zip").outputs["fit"]
    np.testing.assert_array_equal(stored.traces["kl"], found.outputs["fit"].traces["kl"])


@pytest.mark.parametrize(
    ("objective", "has_aux", "error", "message"),
    [
        (parts, False, ValueError, "pass has_aux=True"),
        (lambda x, rows: x**2, True, ValueError, r"must return \(value, aux\)"),
        (lambda x, rows: (x**2, {"name": "a"}), True, TypeError, r"aux\['name'\] must be an array"),
    ],
)
def test_a_result_of_another_form_is_refused(objective, has_aux, error, message):
    with pytest.raises(error, match=message):
        train(objective, has_aux=has_aux)
