"""Checkpoints, the sweep file and tables."""

import collections
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pbjax import sweep
from pbjax.posteriors import Gaussian
from pbjax.sweeps import Sweep

MUS = np.arange(12.0)


def product(folder, *, data=(1.0, 2.0), op=jnp.multiply, mus=MUS, delta=0.05, **options):
    def fn(mu, delta):
        return op(mu, np.array(data, np.float32)).sum()

    return sweep(fn, posteriors={"mu": mus}, delta=delta, checkpoint=folder, **options)


@pytest.mark.parametrize("keep", [None, 2])
def test_a_resumed_sweep_does_only_what_is_missing(tmp_path, keep):
    seen = []

    def fn(mu, delta):
        return jax.pure_callback(note, mu, mu, vmap_method="expand_dims") % 5

    def note(mu):
        seen.extend(mu.tolist())
        return mu

    def run():
        seen.clear()
        axes = {"posteriors": {"mu": MUS}, "delta": 0.05}
        return sweep(fn, **axes, batch_size=3, keep=keep, checkpoint=tmp_path)

    first = run()
    (tmp_path / "chunk-3.zip").unlink()
    (tmp_path / "chunk-9.zip").write_bytes(b"PK")
    with pytest.warns(RuntimeWarning, match="chunk-9.zip.*done again"):
        second = run()
    assert seen == [3, 4, 5, 9, 10, 11] and second.counts == {"ok": 12}
    np.testing.assert_equal((second.values, second.index), (first.values, first.index))


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"mus": MUS + 1}, "its axes"),
        ({"delta": 0.1}, "its delta"),
        ({"keep": 1}, "its keep"),
        ({"data": (1.0, 2.5)}, "its data"),
        ({"op": jnp.add}, "its function"),
        ({"batch_size": 2}, "allow that batch_size"),
    ],
)
def test_the_checkpoint_of_another_sweep_is_refused_and_kept(tmp_path, change, part):
    product(tmp_path, batch_size=6)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=part):
        product(tmp_path, **change)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_released_checkpoint_resumes_if_the_function_still_agrees(tmp_path, frozen, monkeypatch):
    monkeypatch.setattr("pbjax.__version__", "99")
    shutil.copy(frozen / "checkpoint-v1.zip", tmp_path / "chunk-0.zip")
    with pytest.raises(ValueError, match="gave other values"):
        product(tmp_path, data=(1.0, 2.5))
    np.testing.assert_array_equal(product(tmp_path).values, 3 * MUS)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["chunk-0.zip", "chunk-6.zip"]


Pair = collections.namedtuple("Pair", ["left", "right"])


def rich(keep=None):
    def fn(mu, prior, seed, delta):
        posterior = Gaussian({"w": mu * jnp.ones(2)})
        extra = (Pair(mu.astype(jnp.bfloat16), None), [mu > 1], {3: jax.random.bits(seed)})
        found = {"risk": 0.5 / (1 + mu), "kl": posterior.kl(prior), "n": 100}
        return found | {"params": posterior, "extra": extra}

    return sweep(
        fn,
        posteriors={"mu": [0.0, 1, 2], "seed": jax.random.split(jax.random.key(0), 1)},
        priors={"prior": [Gaussian({"w": np.full(2, eta)}) for eta in (0.0, 2.0)]},
        weights={"prior": [0.75, 0.25]},
        delta=[0.01, 0.1],
        keep=keep,
    )


@pytest.mark.parametrize("keep", [None, 2])
def test_a_saved_sweep_comes_back_whole(tmp_path, keep):
    grid = rich(keep)
    grid.save(tmp_path / "first")
    Sweep.load(tmp_path / "first").save(tmp_path / "second")
    loaded = Sweep.load(tmp_path / "second")
    assert repr(loaded) == repr(grid) and loaded.to_xarray().identical(grid.to_xarray())
    assert loaded.best().certificate.tolist() == grid.best().certificate.tolist()
    np.testing.assert_array_equal(loaded.best().params.mean["w"], [[2, 2], [2, 2]])
    assert isinstance(loaded.axes["prior"], Gaussian) and loaded.axes["seed"] == grid.axes["seed"]
    assert loaded.outputs["extra"][0]["left"].dtype == jnp.bfloat16


def test_an_example_brings_back_the_containers_of_winners_and_outputs(tmp_path):
    def fn(mu, delta):
        posterior = Gaussian(Pair(mu * jnp.ones(2), mu))
        return {"risk": 0.5 / (1 + mu), "kl": mu, "n": 100, "params": posterior}

    sweep(fn, posteriors={"mu": [0.0, 1, 2]}, delta=[0.01, 0.1]).save(path := tmp_path / "file")
    assert Sweep.load(path).best().params.mean.keys() == {"left", "right"}
    for like in (Pair(np.zeros(2), 0.0), Gaussian(Pair(np.zeros(2), 0.0))):
        loaded = Sweep.load(path, like=like)
        np.testing.assert_array_equal(loaded.best().params.mean.left, [[2, 2], [2, 2]])
        np.testing.assert_array_equal(loaded.outputs["params"].mean.right[:, 0], [0, 1, 2])
    with pytest.raises(ValueError, match=r"mean/left' it has shape \(2, 2\), and like has \(3,\)"):
        Sweep.load(path, like=Pair(np.zeros(3), 0.0))


def test_tables_name_every_axis_and_output():
    grid = rich()
    dataset, frame = grid.to_xarray(), grid.to_pandas()
    cell = dataset.sel(mu=2, prior=1, delta=0.1, seed=0)
    assert cell["value"] == grid.values[2, 0, 1, 1] and cell["params.mean.w"].values.tolist() == [
        2,
        2,
    ]
    assert frame.query("mu == 1 and prior == 0").kl.tolist() == [1, 1]


def test_a_sweep_that_cannot_be_certified_is_still_saved(tmp_path):
    grid = sweep(lambda delta: {"risk": 0.1, "kl": 1.0, "n": 10.5}, delta=0.05)
    with pytest.warns(RuntimeWarning, match="without certificates: n must be a whole"):
        grid.save(tmp_path / "file")
    assert Sweep.load(tmp_path / "file").values == grid.values


def test_after_an_upgrade_the_best_chunk_must_agree_too(tmp_path, monkeypatch):
    product(tmp_path, data=[-1.0], batch_size=1)
    monkeypatch.setattr("pbjax.__version__", "99")
    with pytest.raises(ValueError, match="gave other values"):
        product(tmp_path, data=[1.0])


def test_the_released_format_opens(frozen):
    grid = Sweep.load(frozen / "sweep-v1.zip")
    best = grid.best()
    assert grid.dims == ("delta", "rank") and grid.counts == {"converged": 6}
    assert best.at["eta"].tolist() == [1, 1] and best.output["fit"].converged.all()
    assert [c.bound for c in best.certificate] == pytest.approx(best.value, rel=1e-4)
    assert all(c.verify() and c.ledger.weights == {"eta": 0.5} for c in best.certificate)
