"""The scripts run, on small made-up data."""

import importlib
import json
import os
import re

import jax
import numpy as np
import pytest

from h100.__main__ import source_faults
from pbjax import Certificate, bounds


@pytest.fixture
def script(monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        importlib.import_module(name).main()

    return run


@pytest.mark.slow
def test_the_demo_shows_a_bound_that_falls_and_verifies(script, capsys):
    script("demo")
    shown = capsys.readouterr().out
    before, after = map(float, re.findall(r"at most\s([\d.]+)%", shown))
    assert after < 20 < 50 < before and "verified" in shown


@pytest.mark.slow
def test_mnist_prints_a_certificate_that_verifies(script, tmp_path, capsys):
    labels = np.random.default_rng(0).integers(2, size=100)
    images = np.random.default_rng(1).integers(9, size=(100, 28, 28), dtype=np.uint8)
    images[labels == 0, 12:16], images[labels == 1, :, 12:16] = 255, 255
    np.savez(
        file := tmp_path / "bars.npz", x_train=images, y_train=labels, x_test=images, y_test=labels
    )
    script("mnist", "--model", "cnn", "--data", file, "--effort", 0.002, "--json")
    figures = json.loads(capsys.readouterr().out)
    certificate = Certificate.from_json(json.dumps(figures["record"]))
    assert certificate.verify() and (certificate.n, certificate.delta) == (40, 0.035)
    assert figures["test_error"] < figures["certificate"] == certificate.bound < 0.3
    assert figures["total_seconds"] > figures["prior_seconds"] > 0


def test_mnist_names_a_file_that_it_cannot_use(script, tmp_path, capsys):
    np.savez(file := tmp_path / "other.npz", x=np.zeros(3))
    with pytest.raises(SystemExit, match="2"):
        script("mnist", "--data", file)
    assert "must be an .npz file of x_train" in capsys.readouterr().err


def test_bandits_compares_the_learners(script, tmp_path, capsys):
    script("bandits", "--rounds", 1000, "--seeds", 2, "--figure", figure := tmp_path / "b.png")
    assert "held at every checkpoint in 8 of 8 runs" in capsys.readouterr().out
    assert figure.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_gpu_report_runs_on_any_device(script, tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {**os.environ})
    with pytest.raises(SystemExit, match="0"):
        script("gpu_report", "--quick", "--output", tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    assert report.count("| passes |") == 12 and jax.devices()[0].device_kind in report


def test_the_compilation_for_an_h100_notices_callbacks_and_tf32():
    def faults(fn):
        return source_faults(jax.jit(fn).lower(np.eye(2, dtype="f")).as_text(), is_certified=True)

    assert "TF32" in faults(lambda x: x @ x)[0]
    assert faults(lambda x: bounds.test_set(x, 9, 0.1)) == ["it calls back to the host"]
    assert faults(lambda x: jax.numpy.matmul(x, x, precision="highest")) == []
