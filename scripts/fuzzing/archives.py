"""Every kind of archive. One with a checksum is refused, or gives just what it gave before."""

import contextlib
import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import pbjax as pb
from fuzzing import damage
from fuzzing.target import Target
from pbjax.estimators import CoClustering, PACBayesClassifier, PACBayesRegressor
from pbjax.models.bandits import Bandit, CertifiedPolicy
from pbjax.models.neural import CertifiedNetwork
from pbjax.posteriors import Gaussian
from pbjax.sweeps import Sweep

FROZEN = Path(__file__).parents[2] / "tests" / "frozen"
_ROWS = pd.DataFrame({"x": [-2.0, np.nan, 0.3, 1.0], "kind": ["a", "b", "b", "a"]})
_POINTS = np.random.default_rng(0).normal(size=(120, 2)).astype(np.float32)
_VOTERS = [lambda x: x[:, 0] > 0, lambda x: x[:, 1] < 0, lambda x: x[:, 0] > 0.9 * x[:, 1]]
_PAIRS = [(f"u{k}", f"f{k // 2}") for k in range(31)]


class Kind(NamedTuple):
    """How a file is loaded, what its user sees of the result, and a sample if it can be saved."""

    load: Callable[[Path], Any]
    use: Callable[[Any], Any]
    frozen: str | None = None


def _predicting(rows: Any) -> Callable[[Any], Any]:
    def use(model: Any) -> Any:
        certificates = str(model.certificate_), str(model.holdout_), model.untrained_bound_
        names = pd.Index(getattr(model, "feature_names_in_", range(2)), object)
        return model.predict(pd.DataFrame(rows).set_axis(names, axis=1)).tolist(), certificates

    return use


def _laplacian(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    return np.exp(-abs(A[:, None] - B).sum(axis=2) / 2)


def _on_rows(rows: Any) -> Callable[[Any], Any]:
    """For a vote or a kernel machine. Rows that do not fit a changed model are refused."""

    def use(model: Any) -> Any:
        text = str(getattr(model, "certificate_", model))
        try:
            predictions = model.predict(rows)
        except ValueError as error:
            assert re.search("column|feature", str(error)), error
            return str(error)
        assert len(predictions) == len(rows) and not pd.isna(predictions).any(), "NaN is predicted"
        return predictions.tolist(), text

    return use


def _of_density(density: Any) -> Any:
    return density.log_prob([[0] * len(density.marginals)]), str(density)


def _of_policy(found: CertifiedPolicy) -> Any:
    if isinstance(policy := found.policy, np.ndarray):
        return policy, str(found)
    return policy.act(jax.random.key(0), np.ones(len(policy.posterior.mean) - 1)), str(found)


def _score(params: Any, x: Any) -> Any:
    return x @ params["w"]


def _network(path: Path) -> CertifiedNetwork:
    return CertifiedNetwork.load(path, _score, {"w": np.zeros(2, np.float32)})


def _of_network(network: CertifiedNetwork) -> Any:
    return network.params, network.posterior, network.bound_rows, str(network.certificate)


def _of_sweep(grid: Sweep) -> Any:
    best = grid.best()
    certificates = None if grid._winners is None else str(best.certificate)
    output = jax.tree.map(lambda x: x.tolist() if x.dtype == object else x, best.output)
    return repr(grid), grid.values, grid.status, best.at, output, certificates


def _training(path: Path) -> Any:
    return pb.minimize(jnp.cosh, 3.0, _ADAM, steps=20, checkpoint=path)


def _annealing(path: Path) -> pb.Certified:
    problem = pb.Problem(lambda h, x: jnp.tanh(h - x) ** 2, _POINTS[:, 0], Gaussian(0.0))
    return problem.anneal(
        problem.prior, key=jax.random.key(0), stages=3, particles=2, checkpoint=path
    )


def _cell(mu: Any, delta: Any) -> Any:
    return 3 * mu


def _sweeping(path: Path) -> Sweep:
    axes: Any = {"posteriors": {"mu": np.arange(6.0)}, "delta": 0.05}
    try:
        return pb.sweep(_cell, **axes, batch_size=6, checkpoint=path.parent)
    except ValueError as error:  # a refusal is about the whole folder
        raise ValueError(f"{path}: {error}" if "checkpoint" in str(error) else error) from error


_ADAM = optax.adam(0.1)
KINDS = {
    "classifier": Kind(PACBayesClassifier.load, _predicting(_ROWS), "model-v1.pbjax"),
    "spectral classifier": Kind(pb.load, _predicting(_ROWS), "model-v2.pbjax"),
    "regressor": Kind(PACBayesRegressor.load, _predicting(_ROWS), "regressor-v1.pbjax"),
    "clustering": Kind(CoClustering.load, _predicting(_PAIRS), "clustering-v1.pbjax"),
    "network": Kind(_network, _of_network, "network-v1.pbjax"),
    "vote": Kind(pb.load, _on_rows(pd.DataFrame(_POINTS, columns=["x", "z"])), "vote-v1.pbjax"),
    "vote of functions": Kind(
        functools.partial(pb.load, model=_VOTERS, X=_POINTS),
        _on_rows(_POINTS),
        "vote-v1-fingerprints.pbjax",
    ),
    "boosted vote": Kind(pb.load, _on_rows(_ROWS), "boosted-vote-v1.pbjax"),
    "mincq vote": Kind(pb.load, _on_rows(np.tanh(_POINTS)), "mincq-vote-v1.pbjax"),
    "compression vote": Kind(pb.load, _on_rows(_ROWS), "compression-vote-v1.pbjax"),
    "dirichlet vote": Kind(pb.load, _on_rows(_POINTS), "dirichlet-vote-v1.pbjax"),
    "dirichlet vote of columns": Kind(
        pb.load, _on_rows(1 * (_POINTS > 0)), "dirichlet-vote-v1-columns.pbjax"
    ),
    "dirichlet stumps": Kind(pb.load, _on_rows(_ROWS), "dirichlet-stumps-v1.pbjax"),
    "kernel classifier": Kind(pb.load, _on_rows(_POINTS), "kernel-classifier-v1.pbjax"),
    "kernel regressor": Kind(
        functools.partial(pb.load, kernel=_laplacian),
        _on_rows(_POINTS),
        "kernel-regressor-v1.pbjax",
    ),
    "kernel ranker": Kind(pb.load, _on_rows(np.eye(120)), "kernel-ranker-v1.pbjax"),
    "process regressor": Kind(pb.load, _on_rows(_POINTS), "process-regressor-v1.pbjax"),
    "process classifier": Kind(pb.load, _on_rows(_POINTS), "process-classifier-v1.pbjax"),
    "origin regressor": Kind(PACBayesRegressor.load, _predicting(_ROWS), "regressor-v2.pbjax"),
    "picked kernel": Kind(pb.load, _on_rows(_POINTS), "compressed-v1-kernel.pbjax"),
    "coded network": Kind(
        functools.partial(pb.load, apply_fn=_score, params={"w": np.zeros(2, np.float32)}),
        _on_rows(_POINTS),
        "compressed-v1-network.pbjax",
    ),
    "certified": Kind(
        functools.partial(pb.load, predict=lambda w, x: x @ w),
        _on_rows(_POINTS),
        "certified-v1.pbjax",
    ),
    "selection": Kind(pb.load, lambda found: (found.weights, str(found)), "selection-v1.pbjax"),
    "density": Kind(pb.load, _of_density, "density-v1.pbjax"),
    "table policy": Kind(pb.load, _of_policy, "policy-v1.pbjax"),
    "softmax policy": Kind(pb.load, _of_policy, "policy-v1-softmax.pbjax"),
    "bandit": Kind(Bandit.load, lambda bandit: (bandit, bandit.policy), "bandit-v1.zip"),
    "sweep": Kind(Sweep.load, _of_sweep, "sweep-v1.zip"),
    "static sweep": Kind(Sweep.load, _of_sweep, "sweep-v2.zip"),
    "sweep checkpoint": Kind(_sweeping, _of_sweep),
    "annealing checkpoint": Kind(_annealing, lambda found: (found.hypothesis, str(found))),
    "training checkpoint": Kind(_training, lambda fit: fit),
}


def sample(name: str, path: Path) -> bytes:
    """A file as this release writes it."""
    kind = KINDS[name]
    path.unlink(missing_ok=True)
    if kind.frozen:
        rows = {"X": _POINTS} if name == "vote of functions" else {}
        kind.load(FROZEN / kind.frozen).save(path, **rows)
    else:
        kind.load(path)
    return path.read_bytes()


def without_checksum(content: bytes) -> bytes:
    """The same file without its optional checks."""
    found = damage.members(content)
    (name,) = (name for name in found if name.endswith(".json"))
    document = {k: v for k, v in json.loads(found[name]).items() if k not in ("checksum", "name")}
    return damage.zipped(found | {name: json.dumps(document).encode()})


def _keeping_checksum(content: bytes, rng: Random) -> bytes:
    """A file that loses its checksum and changes besides passes for an older one."""
    while b'"checksum":' not in (changed := rng.choice(damage.STRUCTURE)(content, rng)):
        pass
    return changed


DAMAGES = (*damage.BYTES, *[_keeping_checksum] * 4)


def _current(name: str, path: Path) -> Target:
    kind = KINDS[name]

    def check(found: Any, intact: Any) -> None:
        leaves = [jax.tree.leaves(kind.use(result)) for result in (found, intact)]
        np.testing.assert_equal(*([*map(np.asarray, x)] for x in leaves), "the result differs")

    return Target([sample(name, path)], DAMAGES, kind.load, check)


def _older(name: str, path: Path) -> Target:
    """A file without a checksum may hold other numbers unnoticed, so it need only not crash."""
    kind, content = KINDS[name], without_checksum(sample(name, path))

    def check(found: Any, _: Any) -> None:
        with contextlib.suppress(ValueError):  # which a command reports as a refusal
            kind.use(found)

    return Target([content], damage.STRUCTURE, kind.load, check)


TARGETS = {name: functools.partial(_current, name) for name in KINDS}
TARGETS |= {f"{name} without checksum": functools.partial(_older, name) for name in KINDS}
