"""Several devices and processes give what one device gives, and rows may stay on disk."""

import json
import socket
import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import problem_worker
import pytest

import pbjax as pb
from pbjax.posteriors import Gaussian

KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return problem_worker.figures(tmp_path_factory.mktemp("one"), jax.devices("cpu")[:1])


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_four_devices_give_what_one_gives(processes, tmp_path, reference):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    lines = [[4]] if processes == 1 else [[2, port, rank] for rank in (0, 1)]
    command = [sys.executable, problem_worker.__file__, tmp_path]
    workers = [subprocess.Popen([*command, *map(str, line)]) for line in lines]
    try:
        assert [worker.wait(timeout=400) for worker in workers] == [0] * processes
    finally:
        for worker in workers:
            worker.kill()
    for rank in range(processes):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found["shares"] == [0.25]
        assert found["tuned"] == pytest.approx(reference["tuned"], abs=1e-3)
        # A chain amplifies rounding, so other devices give another run. The processes share one.
        assert found["annealed"] == pytest.approx(reference["annealed"], abs=0.015)
        assert found["annealed"] == json.loads((tmp_path / "0.json").read_text())["annealed"]
        assert ("the processes differ" in found.get("refusal", "")) == (processes == 2)
        for name, expected in reference["problems"].items():
            own = found["problems"][name]
            assert own["untrained"] == pytest.approx(expected["untrained"], rel=1e-12), name
            assert own["bound"] == pytest.approx(expected["bound"], abs=0.03), name  # other draws
            np.testing.assert_allclose(own["mean"], expected["mean"], atol=2e-3, err_msg=name)


def test_devices_are_checked():
    problem = pb.Problem(lambda h, x: jnp.tanh(h - x) ** 2, np.linspace(0, 1, 9), Gaussian(0.0))
    with pytest.raises(TypeError, match="a list of JAX devices"):
        problem.certify(problem.prior, key=KEY, devices=4)
    with pytest.raises(TypeError, match="outside jit and vmap"):
        jax.jit(lambda key: problem.train(problem.prior, key=key, devices="cpu"))(KEY)


@pytest.mark.parametrize("is_exact", [False, True], ids=["sampled", "exact"])
def test_memory_mapped_rows_are_read_a_block_at_a_time(is_exact, tmp_path):
    rng, prior = np.random.default_rng(0), Gaussian.diagonal(np.zeros(200))
    np.save(tmp_path / "rows.npy", whole := rng.normal(size=(80_000, 200)))
    landmarks = rng.normal(size=(3, 200))

    def bound(rows):
        if is_exact:
            losses = lambda q, x: jnp.tanh((x @ landmarks.T).mean(1) + x @ q.mean) ** 2  # noqa: E731
            return pb.Problem.exact(losses, rows, prior).certify(prior).bound
        problem = pb.Problem(
            lambda w, x: jnp.tanh(x @ w + (landmarks @ x).mean()) ** 2, rows, prior
        )
        return problem.certify(prior, key=KEY, draws=1).bound

    expected = bound(whole)
    tracemalloc.start()
    try:
        assert bound(np.load(tmp_path / "rows.npy", mmap_mode="r")) == expected
        assert tracemalloc.get_traced_memory()[1] < whole.nbytes / 3
    finally:
        tracemalloc.stop()
