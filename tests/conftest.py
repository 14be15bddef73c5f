from pathlib import Path

import jax
import numpy as np
import pytest


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """A command that a test starts must not fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def terminal(monkeypatch):
    """Progress bars are drawn, although standard error is captured."""
    monkeypatch.setattr("pbjax._progress._can_redraw", lambda: True)


@pytest.fixture
def nnx():
    """flax NNX uses JAX's internals, and a new JAX can break it for a while."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not beside the checkout")
    return folder


@pytest.fixture(scope="session")
def frozen():
    """Files written by released versions. They are never regenerated."""
    return Path(__file__).parent / "frozen"


@pytest.fixture
def fixed_split(monkeypatch):
    """Rows are split by position, so that a test can change one side and keep the other."""
    from pbjax._rows import splitting

    monkeypatch.setattr(splitting, "row_hashes", lambda x: np.arange(len(x[0]), dtype=np.uint64))
