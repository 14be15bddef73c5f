"""A command on a damaged file ends with one line of refusal, or prints a sound result."""

import contextlib
import functools
import io
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fuzzing import archives, damage
from fuzzing.archives import FROZEN
from fuzzing.target import Target
from pbjax import Certificate
from pbjax.cli import main

_RNG, _N = np.random.default_rng(0), 24
_TABLE = (*damage.BYTES, *[damage.miswritten] * 4)
_POLICY = b"state,0,1\na,0.5,0.5\nb,0.25,0.75\n"


def _csv(**columns: object) -> bytes:
    return pd.DataFrame(columns).to_csv(index=False).encode()


def _uniform() -> np.ndarray:
    return _RNG.random(_N).round(2)


_WORDS, _BITS = _RNG.choice(["a", "b"], _N), _RNG.integers(2, size=_N)
_EXAMPLES = _csv(x=_uniform(), kind=_WORDS, label=_BITS)
_LOSSES = _csv(first=_uniform(), second=_uniform())
_LOG = _csv(state=_WORDS, action=_BITS, reward=_uniform(), propensity=0.5)
_RATINGS = _csv(user=_WORDS, film=np.arange(_N) // 2, stars=_RNG.integers(1, 6, _N))
_SAMPLES = "\n".join(
    json.dumps({"doc_id": k // 2, "resps": [word], "filter": "ab"[k % 2], "acc": int(bit)})
    for k, (word, bit) in enumerate(zip(_WORDS, _BITS, strict=True))
).encode()


def _run(line: Sequence[object], path: Path) -> str:
    """What the command prints, with `path` in place of FILE. Its refusal is raised."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(path if word == "FILE" else word) for word in line])
        except ValueError as error:
            raise AssertionError(f"a traceback: {error}") from error
    printed = out.getvalue() + err.getvalue()
    assert printed.replace("\n", "").isprintable(), "a control character is printed"
    if status == 2:
        raise ValueError(err.getvalue().partition("pbjax: ")[2].removesuffix("\n"))
    return out.getvalue()


def _certifies(printed: str, _: str) -> None:
    assert (verdict := Certificate.from_json(printed).verify()), verdict


def _on_table(line: Sequence[object], sample: bytes, path: Path) -> Target:
    load = functools.partial(_run, [*line, "--json"])
    return Target([sample], _TABLE, load, _certifies, names_file=False)


def _given_policy(path: Path) -> Target:
    (log := path.with_name("log.csv")).write_bytes(_LOG)
    return _on_table(["policy", log, "--actions", 2, "--given", "FILE"], _POLICY, path)


def _predict_table(model: str, sample: bytes, path: Path) -> Target:
    def check(printed: str, _: str) -> None:
        assert printed.startswith("prediction\n") and "nan" not in printed, "a prediction is NaN"

    load = functools.partial(_run, ["predict", FROZEN / model, "FILE"])
    return Target([sample], _TABLE, load, check, names_file=False)


def _on_models(line: Sequence[object], kinds: Sequence[str], path: Path) -> Target:
    def check(printed: str, intact: str) -> None:
        assert printed == intact, "the output differs"

    samples = [archives.sample(kind, path) for kind in kinds]
    return Target(samples, archives.DAMAGES, functools.partial(_run, line), check)


def _predict_older(path: Path) -> Target:
    samples = [(FROZEN / "model-v1.pbjax").read_bytes()]
    load = functools.partial(_run, ["predict", "FILE", FROZEN / "model-v1.csv"])
    return Target(samples, damage.STRUCTURE, load, lambda *_: None, names_file=False)


def _verify_json(path: Path) -> Target:
    samples = [file.read_bytes() for file in sorted(FROZEN.glob("certificate-*.json"))]
    load = functools.partial(_run, ["verify", "FILE"])
    return Target(samples, [*damage.BYTES, *[damage.edited] * 4], load, lambda *_: None)


_REGRESSION = ["certify", "FILE", "--task", "regression", "--range", 0, 1]
_CLUSTERING = ["cocluster", "FILE", "--clusters", 2, 2, "--beta", 1]
_PREDICTING = ["predict", "FILE", FROZEN / "model-v1.csv"]
_MODELS = ["classifier", "regressor", "clustering", "network", "vote", "selection", "sweep"]
TARGETS: dict[str, Callable[[Path], Target]] = {
    "verify, JSON": _verify_json,
    "verify, model": functools.partial(_on_models, ["verify", "FILE"], _MODELS),
    "predict, model": functools.partial(_on_models, _PREDICTING, _MODELS[:2]),
    "predict, model without checksum": _predict_older,
    "predict, classes": functools.partial(_predict_table, "model-v1.pbjax", _EXAMPLES),
    "predict, numbers": functools.partial(_predict_table, "regressor-v1.pbjax", _EXAMPLES),
    "predict, ratings": functools.partial(_predict_table, "clustering-v1.pbjax", _RATINGS),
    "select": functools.partial(_on_table, ["select", "FILE", "--losses"], _LOSSES),
    "select samples": functools.partial(_on_table, ["select", "FILE", "--scores"], _SAMPLES),
    "policy, log": functools.partial(_on_table, ["policy", "FILE", "--actions", 2], _LOG),
    "policy, given": _given_policy,
    "cocluster": functools.partial(_on_table, _CLUSTERING, _RATINGS),
    "certify, classes": functools.partial(_on_table, ["certify", "FILE"], _EXAMPLES),
    "certify, numbers": functools.partial(_on_table, _REGRESSION, _EXAMPLES),
}
