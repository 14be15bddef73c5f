import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import released

from pbjax import minimize
from pbjax.optimize import _checkpoint, _execution

DATA = np.linspace(0, 4, 40, dtype=np.float32)


def run(path, shift=0.0, rate=0.1, **changes):
    def objective(x, batch):
        return jnp.mean((x - batch - shift) ** 2)

    options = {"steps": 60, "data": DATA, "batch_size": 8} | changes
    return minimize(objective, 0.0, optax.adam(rate), checkpoint=path, **options)


def interrupt_after_three_looks(monkeypatch):
    stretches = _execution._stretches

    def interrupted(*arguments):
        yield from (state for _, state in zip(range(3), stretches(*arguments), strict=False))
        raise KeyboardInterrupt

    monkeypatch.setattr(_execution, "_stretches", interrupted)


def test_an_interrupted_run_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    path = tmp_path / "new" / "run.zip"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after_three_looks(patch)
        run(path)
    assert 0 < np.load(path)["0.npy"] < 60
    resumed, unbroken = run(path), run(None)
    assert jax.tree.all(jax.tree.map(np.array_equal, resumed, unbroken))


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"data": DATA[::-1]}, "data"),
        ({"steps": 61}, "steps"),
        ({"shift": 3.0}, "objective or optimiser"),
        ({"rate": 0.2}, "objective or optimiser"),
    ],
)
def test_another_run_is_refused_and_nothing_is_lost(tmp_path, change, part):
    run(path := tmp_path / "run.zip")
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"differs in its {part}"):
        run(path, **change)
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["training-v1.zip", "training-v2.zip"])
def test_under_other_software_the_first_steps_tell_the_run(name, frozen, tmp_path, monkeypatch):
    monkeypatch.setattr(_checkpoint, "software", lambda: "a later release")
    path = shutil.copy(frozen / name, tmp_path)
    for change in ({"rate": 0.2}, {"shift": 0.1}):
        with pytest.raises(ValueError, match="objective or optimiser"):
            run(path, **change)
    assert run(path).params == pytest.approx(2, abs=0.2)


def test_the_default_optimiser_resumes_too(tmp_path):
    first, second = (minimize(jnp.cosh, 3.0, checkpoint=tmp_path / "run.zip") for _ in range(2))
    assert second.converged and (first.params, first.steps) == (second.params, second.steps)


def test_another_file_or_a_trace_is_refused(tmp_path):
    (path := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="not a pbjax training"):
        run(path)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda shift: run(path, shift))(0.0)
    assert path.read_text() == "mine"


def test_another_tolerance_is_another_run(tmp_path):
    minimize(jnp.cosh, 3.0, tol=0.9, checkpoint=tmp_path / "run.zip")
    with pytest.raises(ValueError, match="objective or optimiser"):
        minimize(jnp.cosh, 3.0, tol=1e-4, checkpoint=tmp_path / "run.zip")


def test_version_1_of_a_problem_is_refused_for_other_labels(frozen, tmp_path, monkeypatch):
    path = shutil.copy(frozen / "training-v1-problem.zip", tmp_path)
    monkeypatch.setattr(released, "Y", 1 - released.Y)
    with pytest.raises(ValueError, match="objective or optimiser"):
        released.problem_training(path)
