"""Several devices, several processes, and a process that dies."""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
import sweep_worker

from pbjax.sweeps import Sweep


def start(*arguments, **environment):
    command = [sys.executable, sweep_worker.__file__, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | environment)


def finish(*processes):
    try:
        return [process.wait(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def reference():
    with jax.enable_x64(True):
        return sweep_worker.run(devices=jax.devices("cpu")[:1])


def assert_same(folder, rank, reference):
    whole, best = (Sweep.load(folder / f"{name}-{rank}") for name in ("all", "best"))
    np.testing.assert_allclose(whole.values, reference.values, rtol=1e-12)
    np.testing.assert_allclose(whole.outputs["noise"], reference.outputs["noise"], rtol=1e-12)
    lowest = np.sort(reference.values.reshape(-1, 2), axis=0)[:3].T
    np.testing.assert_allclose(best.values, lowest, rtol=1e-12)
    for grid in (whole, best):
        np.testing.assert_equal(grid.best().index, reference.best().index)
        assert grid.counts == {"ok": 230} and grid.best().certificate[0].verify()
    sized = Sweep.load(folder / f"sized-{rank}")
    assert sized.values.tolist() == [1, 2, 3]
    assert [x.tolist() for x in sized.outputs[1]] == [[1, 1], [2, 2], [1, 1, 1]]


@pytest.mark.slow
def test_four_devices(tmp_path, reference):
    assert finish(start(tmp_path, 4)) == [0]
    assert_same(tmp_path, 0, reference)
    trained = Sweep.load(tmp_path / "trained")
    np.testing.assert_allclose(trained.outputs.params[:, 1], np.linspace(1, 3, 7), atol=1e-5)


@pytest.mark.slow
def test_two_processes_of_two_devices(tmp_path, reference):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    assert finish(*(start(tmp_path, 2, port, rank) for rank in (0, 1))) == [0, 0]
    for rank in (0, 1):
        assert_same(tmp_path, rank, reference)
        assert "differ in the sweep's axes" in (tmp_path / f"refusal-{rank}").read_text()


@pytest.mark.slow
def test_a_run_that_dies_while_writing_resumes_on_other_devices(tmp_path, reference, x64):
    assert finish(start(tmp_path, 2, DIE_AFTER="5")) == [9]
    saved = {path: path.stat().st_mtime_ns for path in tmp_path.glob("chunks/chunk*")}
    resumed = sweep_worker.run(checkpoint=tmp_path / "chunks", devices=jax.devices("cpu")[:1])
    assert len(saved) == 5 and all(path.stat().st_mtime_ns == t for path, t in saved.items())
    np.testing.assert_allclose(resumed.values, reference.values, rtol=1e-12)
