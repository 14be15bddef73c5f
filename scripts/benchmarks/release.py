"""This checkout against the last release, each in fresh processes.

It needs git's history. The release reads tables with beautifulsoup4 and xopen, so install those.
"""

import contextlib
import functools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import pbjax as pb
from benchmarks import by_hand, datasets, networks, workloads
from benchmarks.measure import at_least, at_most, once, peak_gb

RELEASE = "28e20e1"
_KEPT = 0.95  # no slower, but for the clock's noise
_ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def _both() -> Iterator[list[Callable[..., str]]]:
    """For the release and for this checkout, a function that runs Python and gives its output."""
    with tempfile.TemporaryDirectory() as scratch:
        old = Path(scratch, "release")
        old.mkdir()
        archive = subprocess.check_output(["git", "archive", RELEASE, "pbjax"], cwd=_ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=old, check=True)

        def python(tree: Path) -> Callable[..., str]:
            own = {
                "PYTHONPATH": f"{tree}{os.pathsep}{_ROOT / 'scripts'}",
                "XDG_CACHE_HOME": scratch,
            }
            options: Any = {"cwd": scratch, "env": os.environ | own, "text": True}
            return lambda *words: subprocess.check_output([sys.executable, *words], **options)

        yield [python(old), python(_ROOT)]


def _measured(task: str, *arguments: Any, repeats: int = 1) -> list[dict[str, Any]]:
    """What one of this module's `_task_` functions finds, before and now: the median of each."""
    with _both() as pythons:
        words = "-m", __name__, task, *map(str, arguments)
        runs = [[json.loads(python(*words)) for python in pythons] for _ in range(repeats)]
    return [
        {name: np.median([run[name] for run in own], axis=0) for name in own[0]}
        for own in zip(*runs, strict=True)
    ]


def _compare(label: str, both: list[dict[str, Any]], name: str, target: float) -> None:
    before, now = (found[name] for found in both)
    at_least(f"{label}, {before:.3g} s to {now:.3g} s: times faster", before / now, target)


def _compilations(work: Callable[[], Any]) -> int:
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    work()
    return sum(name.endswith("backend_compile_duration") for name in events)


def _timed(work: Callable[[], Any], repeats: int) -> dict[str, Any]:
    first, result = once(work)
    warm = statistics.median(once(work)[0] for _ in range(repeats))
    return {"first": first, "warm": warm, "result": np.ravel(result)[:100].tolist()}


def first_problem(_: Path | None) -> None:
    """The first example of docs/problems.md, and then six edits of it."""
    before, now = both = _measured("problem", repeats=3)
    _compare("first train", both, "train", 5)
    hand = _measured("by_hand", repeats=2)[1]
    at_most(f"by hand {hand['train']:.3g} s: our time over it", now["train"] / hand["train"], 1)
    _compare("first certify", both, "certify", 2)
    print(
        f"bounds: {before['bound']:.4f} before, {now['bound']:.4f} now, {hand['bound']:.4f} by hand"
    )
    before, now = _measured("edits")
    for edit in now:
        at_most(f"a new {edit}: {before[edit]:.0f} compilations before, and now", now[edit], 0)


def _problem(delta: float = 0.05, cap: float = 5, scale: float = 2, rows: int = 2000) -> Any:
    X, y = workloads.regression()

    def loss(w: jax.Array, row: Any) -> jax.Array:
        return jnp.minimum(abs(row[0] @ w - row[1]), cap)

    prior = pb.posteriors.Gaussian.isotropic(np.zeros(5), scale=scale)
    problem = pb.Problem(loss, (X[:rows], y[:rows]), prior, delta=delta, loss_range=(0, cap))
    return problem, pb.posteriors.FullGaussian.from_gaussian(prior)


def _task_problem() -> dict[str, Any]:
    (problem, start), key = _problem(), jax.random.key(0)
    train, fit = once(lambda: problem.train(start, key=key))
    certify, certificate = once(lambda: problem.certify(fit.params, key=key))
    return {"train": train, "certify": certify, "bound": certificate.bound}


def _task_by_hand() -> dict[str, Any]:
    X, y = workloads.regression()
    seconds, posterior = once(lambda: by_hand.train(X, y, jax.random.key(0)))
    return {"train": seconds, "bound": by_hand.certify(posterior, X, y)}


def _task_edits() -> dict[str, Any]:
    def run(rate: float = 0.01, steps: int = 1000, **options: Any) -> None:
        (problem, start), key = _problem(**options), jax.random.key(0)
        fit = problem.train(start, optax.adam(rate), key=key, steps=steps)
        problem.certify(fit.params, key=key)

    run()
    edits = {"delta": 0.01, "cap": 2, "scale": 1, "rate": 0.02, "steps": 900, "rows": 1900}
    return {name: _compilations(lambda: run(**{name: x})) for name, x in edits.items()}  # noqa: B023


def first_origin(folder: Path | None) -> None:
    """The origin prior on pima, and then on 5% fewer rows."""
    before, now = both = _measured("origin", *[folder.resolve()] if folder else [], repeats=3)
    _compare("first fit", both, "first", 4)
    at_most(f"the next: {before['next']:.0f} compilations before, and now", now["next"], 0)
    at_most(f"bound {now['bound']:.4f}, over the release's", now["bound"] / before["bound"], 1.001)


def _task_origin(*folder: str) -> dict[str, Any]:
    X, y = datasets.load("pima", Path(*folder) if folder else None)
    model, rows = (
        pb.estimators.PACBayesClassifier(prior="origin", random_state=0),
        len(y) * 19 // 20,
    )
    first, bound = once(lambda: model.fit(X, y).certificate_.bound)
    return {
        "first": first,
        "bound": bound,
        "next": _compilations(lambda: model.fit(X[:rows], y[:rows])),
    }


def readme(_: Path | None) -> None:
    """The example in the release's README, without its imports."""
    before, now = both = _measured("readme", repeats=3)
    _compare("first run", both, "first", 2)
    at_most(f"bound {now['bound']:.4f}, over the release's", now["bound"] / before["bound"], 1.001)


def _task_readme() -> dict[str, Any]:
    show = ["git", "show", f"{RELEASE}:README.md"]
    text = subprocess.check_output(show, cwd=_ROOT, encoding="utf-8")
    imports, code = re.findall(r"```python\n(.*?)```", text, re.S)[0].split("\n\n", 1)
    exec(imports, names := dict[str, Any](print=str))
    return {"first": once(lambda: exec(code, names))[0], "bound": names["certificate"].bound}


def network(_: Path | None) -> None:
    """A Gaussian 784-600-600-10 network: a step on 250 rows, and a draw for a certificate."""
    both = _measured("network")
    _compare("a step", both, "step", 1.2)
    _compare("a draw", both, "draw", 1.5)


def _task_network() -> dict[str, Any]:
    rng, key = np.random.default_rng(0), jax.random.key(0)
    X, y = rng.normal(size=(5000, 28, 28)).astype(np.float32), rng.integers(10, size=5000)
    start = networks.layers(key, [(784, 600), (600, 600), (600, 10)])
    prior = pb.posteriors.Gaussian.diagonal(start, scale=0.01)
    problem = pb.models.neural.NetworkProblem(networks.fcn, X, y, prior)

    def each(work: Callable[[int], Any], few: int, many: int) -> float:
        """The difference between two warm calls leaves out what each takes at its ends."""
        short, long = (_timed(functools.partial(work, count), 2)["warm"] for count in (few, many))
        return (long - short) / (many - few)

    return {
        "step": each(lambda steps: problem.train(prior, key=key, steps=steps).value, 20, 140),
        "draw": each(lambda n: problem.certify(prior, key=key, draws=n).bound, 30_000, 90_000),
    }


def screening(_: Path | None) -> None:
    """The best of 10⁴ μ × 1000 priors × 10 δ that return their risk, KL and n, in float64."""
    before, now = both = _measured("screening")
    _compare("warm", both, "warm", _KEPT)
    difference = abs(np.subtract(before["result"], now["result"])).max()
    at_most("largest difference in a winner's value or place", difference, 1e-14)


def _task_screening() -> dict[str, Any]:
    def work() -> list[np.ndarray]:
        grid = workloads.figures_sweep(10**4, 1000, keep=1)
        return [grid.values, grid.index["mu"], grid.index["eta"]]

    with jax.enable_x64(True):
        return _timed(work, 3)


def small_sweep(_: Path | None) -> None:
    """16 such cells, in float32."""
    _compare("warm", _measured("small_sweep"), "warm", _KEPT)


def _task_small_sweep() -> dict[str, Any]:
    return _timed(lambda: workloads.figures_sweep(4, 2, 2).values, 201)


def first_trainings(_: Path | None) -> None:
    """The first call of 256 trainings."""
    before, now = both = _measured("trainings", repeats=3)
    _compare("first call", both, "first", 1.7)
    _compare("warm", both, "warm", _KEPT)
    at_most("largest difference in a bound", abs(now["result"] - before["result"]).max(), 1e-5)
    hand = _measured("trainings_by_hand")[1]
    print(f"by hand with optax.lbfgs: {hand['first']:.3g} s, and {hand['warm']:.3g} s when warm")
    at_most("largest difference from its bounds", abs(now["result"] - hand["result"]).max(), 1e-4)


def _task_trainings_by_hand() -> dict[str, Any]:
    own = workloads.Trainings.simulated()
    return _timed(
        lambda: by_hand.linear_bounds(own.X, own.y, own.direction, own.etas, own.deltas), 3
    )


def _task_trainings() -> dict[str, Any]:
    trainings = workloads.Trainings.simulated()
    return _timed(lambda: trainings.sweep().values, 5)


def inverse(_: Path | None) -> None:
    """`kl_inverse` of 10⁶ values with its gradient."""
    _compare("warm", _measured("inverse"), "warm", _KEPT)


def _task_inverse() -> dict[str, Any]:
    with jax.enable_x64(True):
        arguments = jax.device_put(workloads.inverse_arguments(10**6))
        both = jax.jit(jax.value_and_grad(lambda q, c: pb.kl_inverse(q, c).sum(), (0, 1)))
        return _timed(lambda: both(*arguments)[0], 31)


def default_fit(_: Path | None) -> None:
    """The default classifier on 4,000 rows."""
    both = _measured("default_fit")
    _compare("first fit", both, "first", _KEPT)
    _compare("warm", both, "warm", _KEPT)


def _task_default_fit() -> dict[str, Any]:
    return _timed(lambda: workloads.classify(4000).bound, 3)


def table(_: Path | None) -> None:
    """A CSV of 10⁶ rows × 50 floats at full precision."""
    with _both() as pythons, tempfile.TemporaryDirectory() as scratch:
        rows = np.random.default_rng(0).normal(size=(10**4, 50)).tolist()
        block = "".join(",".join(map(repr, row)) + "\n" for row in rows)
        with (path := Path(scratch, "large.csv")).open("w") as file:
            file.writelines([block] * 100)
        before, now = (json.loads(python("-m", __name__, "table", path)) for python in pythons)
    seconds, memory = (f"{before[k]:.3g} to {now[k]:.3g}" for k in ("seconds", "gb"))
    at_least(f"{seconds} s: times faster", before["seconds"] / now["seconds"], 0.5)
    at_most(f"{memory} GB: times the memory", now["gb"] / before["gb"], 1.05)
    at_most("difference between the tables' sums", abs(now["sum"] - before["sum"]), 0)


def _task_table(path: str) -> dict[str, Any]:
    read = pb.data.read_table
    seconds, frame = once(lambda: read(path).frame)
    return {"seconds": seconds, "gb": peak_gb(), "sum": frame.sum().sum()}


def start_up(_: Path | None) -> None:
    """Whole commands, from their second run on."""
    with _both() as pythons, tempfile.TemporaryDirectory() as scratch:
        table, certificate = Path(scratch, "table.csv"), Path(scratch, "certificate.json")
        np.savetxt(table, np.column_stack(workloads.two_classes(300, 8)), "%.4g", ",")
        certificate.write_text(
            pythons[0]("-c", "import pbjax; print(pbjax.certify(0.1, 5, 999, 0.05).to_json())")
        )
        lines = {("--help",): _KEPT, ("verify", certificate): _KEPT, ("certify", table): 1.5}
        for line, target in lines.items():
            before, now = (_seconds(python, "-m", "pbjax", *line) for python in pythons)
            at_least(
                f"{line[0]}, {before:.3g} s to {now:.3g} s: times faster", before / now, target
            )


def _seconds(python: Callable[..., str], *words: Any) -> float:
    times = []
    for _ in range(4):
        began = time.perf_counter()
        python(*words)
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


if __name__ == "__main__":
    print(json.dumps(globals()[f"_task_{sys.argv[1]}"](*sys.argv[2:])))
