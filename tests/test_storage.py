"""The mixin that gives a dataclass its file, a user's own containers, and atomic writing."""

import dataclasses
import math
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pbjax as pb
from pbjax.posteriors import Adapter, Dirichlet, Gaussian, Laplace, Mixture, Product
from pbjax.storage import Stored, replacing, restored


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result(Stored, format="pbjax test result"):
    tree: Any
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    bound: float | None = None
    _predict: Any = dataclasses.field(default=None, metadata={"stored": False})


class Line(NamedTuple):
    slope: Any
    offset: Any


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result"


def reloaded(tree, path, like=None):
    Result(tree=tree).save(path)
    return pb.load(path).tree if like is None else restored(pb.load(path).tree, like)


def test_code_is_left_out(path):
    settings = {"kernel": "rbf", "depth": 3, "width": 0.1, "flags": (True, None)}
    Result(tree=None, settings=settings, bound=math.inf, _predict=print).save(path)
    assert pb.load(path) == Result(tree=None, settings=settings, bound=math.inf)
    with pytest.raises(TypeError, match="takes no kernel"):
        pb.load(path, kernel=len)


def test_families_and_leaves_come_back_as_themselves(path):
    mixture = Mixture([Gaussian(jnp.ones(2)), Laplace(jnp.zeros(2, jnp.bfloat16))], [3, 1])
    tree = [Product({"a": mixture, "b": Dirichlet.uniform(3)}), {1: math.nan, 2: "text"}]
    found, key = reloaded((tree, jax.random.key(5)), path)
    assert jax.tree.structure(found) == jax.tree.structure(tree) and key == jax.random.key(5)
    np.testing.assert_equal(jax.tree.leaves(found), jax.device_get(jax.tree.leaves(tree)))
    assert found[0]["a"].components[1].mean.dtype == jnp.bfloat16


def test_an_example_gives_the_container_and_the_file_the_arrays(path):
    posterior, like = Gaussian.diagonal(Line(np.arange(3.0), np.ones(()))), Line(np.zeros(3), 0.0)
    assert reloaded(posterior, path).mean.keys() == {"slope", "offset"}
    for found in (restored(pb.load(path).tree, example) for example in (like, posterior)):
        assert type(found.mean) is type(found.log_scale) is Line and found.kl(posterior) == 0


@pytest.mark.parametrize(
    ("like", "cause"),
    [
        (Line(np.zeros(3), 0.0), r"slope' it has shape \(2, 3\), and like has \(3,\)"),
        ({"slope": np.zeros((2, 3)), "bias": 0.0}, r"'offset', 'slope'\], and like has \['bias'"),
        (Laplace(Line(np.zeros((2, 3)), 0.0)), "like does not fit"),
    ],
)
def test_an_example_that_does_not_fit_is_refused(path, like, cause):
    with pytest.raises(ValueError, match=cause):
        reloaded(Gaussian(Line(np.ones((2, 3)), 1.0)), path, like=like)


def test_an_adapter_takes_its_function_from_the_example(path):
    def build(params):
        return Gaussian(params["mean"])

    adapter, like = (Adapter({"mean": np.full(2, x)}, build=build) for x in (3.0, 0.0))
    assert reloaded(adapter, path, like=like).distribution.mean.tolist() == [3, 3]


def test_an_equinox_module_comes_back(path):
    eqx = pytest.importorskip("equinox")
    model, like = (eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(seed)) for seed in (0, 1))
    np.testing.assert_allclose(reloaded(model, path, like=like)(jnp.ones(2)), model(jnp.ones(2)))


def test_a_shared_flax_layer_stays_one_layer(path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model, like = (nnx.Sequential(*[nnx.Linear(2, 2, rngs=nnx.Rngs(k))] * 2) for k in (0, 1))
    found = reloaded(Gaussian(model), path, like=like).mean
    np.testing.assert_allclose(found(jnp.ones(2)), model(jnp.ones(2)), rtol=1e-6)
    assert found.layers[0] is found.layers[1]


def test_a_save_removes_the_old_draft_of_a_killed_writer_and_not_of_a_live_one(path):
    dying = (
        "import os, sys; from pbjax.storage import replacing\n"
        "with replacing(sys.argv[1]): os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", dying, path], check=False)
    (draft,) = path.parent.iterdir()
    assert not path.exists()
    os.utime(draft, (0, draft.stat().st_mtime - 2 * 3600))
    with replacing(path) as slow:
        slow.write(b"slow")
        with replacing(path) as quick:
            quick.write(b"quick")
        assert path.read_bytes() == b"quick"
    assert path.read_bytes() == b"slow" and [*path.parent.iterdir()] == [path]
